/* The epilogues of the losses on pairs whose anchors have one positive. They see a tile's float32
 * scores, and take only its negatives. pair_tiles.cu merges the tiles, and adds the positives.
 *
 * Scores change sign if the scale is negative, so that the largest is the largest logit. One that
 * is left out becomes GONE, whose exponential is 0 at any scale, and whose product with that is
 * too. */
#ifndef GL_CUDA_HOPPER_PAIR_EPILOGUES_CUH
#define GL_CUDA_HOPPER_PAIR_EPILOGUES_CUH

#include "cuda/hopper/scores.cuh"
#include "cuda/products/contrastive.cuh"

constexpr float GONE = -FLT_MAX / 2, LOWEST_PEAK = -FLT_MAX / 4, SMALLEST_SCALE = 1e-30f;
enum { NO_POSITIVE = -1, NO_PAIRS = -2 };

/* What an epilogue reads of an anchor. */
struct RowTraits {
  int positive;
  float scale;
  float weight, offset; /* a sigmoid's upstream gradient and bias, or a softmax's weight and peak */
};

struct alignas(8) TiledAnchor {
  RowTraits traits;
  float picked; /* the positive's score */
  float pull;   /* minus the slope of the row's own term by the positive's logit */
};

/* Of one row in one tile. */
struct TileShare {
  float level;  /* the score that exponentials count from, or the sum of a sigmoid's terms */
  float sum;    /* of what the tile stores */
  float moment; /* the same, times the scores */
};

static_assert(sizeof(TiledAnchor) == GL_TILED_ANCHOR_FLOATS * sizeof(float) &&
              sizeof(TileShare) == GL_TILE_SHARE_FLOATS * sizeof(float));

struct PairTiles {
  TiledAnchor *anchors; /* from the strip's first */
  TileShare *shares;
  void *gradient; /* or NULL */
  int rows, padded_columns, columns, tiles;

#ifdef GL_HAS_WGMMA
  using Formula = Contrastive<float>;

  __device__ __forceinline__ void announce(int, int64_t) const {}

  /* Each lane takes one row of the warp's two slabs. */
  __device__ __forceinline__ RowTraits fetch(int first_row, int) const {
    const int lane = threadIdx.x % WARP,
              row = first_row + lane / WARP_ROWS * CREW_ROWS + lane % WARP_ROWS;
    RowTraits traits = anchors[min(row, rows - 1)].traits;
    if (row >= rows) traits.positive = NO_PAIRS;
    return traits;
  }

  template <class Value>
  GL_INLINE Value of_row(const Slab &slab, int h, Value fetched) {
    return __shfl_sync(~0u, fetched, slab.index * WARP_ROWS + own_row(slab, h) - slab.row);
  }

  /* Leaves only the negatives. Returns the size of the scale. */
  template <int COUNT>
  __device__ __forceinline__ float open(const Slab &slab, const RowTraits &fetched,
                                        float (&scores)[COUNT]) const {
    if (fetched.scale < 0) {
#pragma unroll
      for (float &score : scores) score = -score;
    }
    int positive[2], end[2];
    bool is_mixed = false;
    for (int h = 0; h < 2; h++) {
      const int column = of_row(slab, h, fetched.positive);
      positive[h] = column - own_column(slab);
      end[h] = column == NO_PAIRS ? 0 : columns - own_column(slab);
      is_mixed |= ((unsigned)positive[h] < 2 * COUNT) | (end[h] < 2 * COUNT);
    }
    if (!__any_sync(~0u, is_mixed)) return fabsf(fetched.scale);
    float picked[2] = {};
#pragma unroll
    for (int i = 0; i < COUNT; i++) {
      /* As assembly, since the compiler would make a branch of each. */
      asm("{ .reg .pred out; setp.eq.s32 out, %2, %3; selp.f32 %0, %1, %0, out;\n"
          "setp.le.or.s32 out, %4, %3, out; selp.f32 %1, %5, %1, out; }"
          : "+f"(picked[row_of_sum(i)]), "+f"(scores[i])
          : "r"(positive[row_of_sum(i)]), "r"(offset_of_sum(i)), "r"(end[row_of_sum(i)]),
            "f"(GONE));
    }
    for (int h = 0; h < 2; h++) {
      if ((unsigned)positive[h] < 2 * COUNT && positive[h] % 8 < 2)
        anchors[own_row(slab, h)].picked = picked[h];
    }
    return fabsf(fetched.scale);
  }

  template <int COUNT>
  GL_INLINE void find_peaks(const float (&scores)[COUNT], float *peak) {
    float chains[4] = {LOWEST_PEAK, LOWEST_PEAK, LOWEST_PEAK,
                       LOWEST_PEAK}; /* two a row, to overlap */
#pragma unroll
    for (int i = 0; i < COUNT; i++) chains[i % 4] = fmaxf(chains[i % 4], scores[i]);
    for (int h = 0; h < 2; h++) peak[h] = fmaxf(chains[2 * h], chains[2 * h + 1]);
    combine_lanes<LARGEST, 2, 2>(peak, 2);
  }

  /* The levels are those of the quad. The rest are this lane's, two rows of each. */
  __device__ __forceinline__ void record(const Slab &slab, const float *level, float *sum,
                                         float *moment) const {
    combine_lanes<ADD, 2, 2>(sum, 2);
    combine_lanes<ADD, 2, 2>(moment, 2);
    for (int h = 0; h < 2; h++) {
      if (threadIdx.x % QUAD == 0 && own_row(slab, h) < rows)
        shares[(int64_t)own_row(slab, h) * tiles + slab.column / GL_TURNS_WIDTH] = {
            level[h], sum[h], moment[h]};
    }
  }

  /* Stores slope_at(i) in place of each score. A box leaves before the next is begun, which frees
   * the registers that let exponentials overlap. */
  template <class T, int COUNT, class Slope>
  __device__ __forceinline__ void store(const Slab &slab, float (&scores)[COUNT],
                                        Slope slope_at) const {
    using Half = typename T::Half;
    using Target = Lines<Half, T::WIDTH>;
    constexpr int PER_BOX = COUNT / Target::BOXES;
    constexpr float GAIN = std::is_same_v<Half, __half> ? GL_FLOAT16_GAIN : 1;
#pragma unroll
    for (int box = 0; box < Target::BOXES; box++) {
#pragma unroll
      for (int i = box * PER_BOX; i < (box + 1) * PER_BOX; i++) scores[i] = slope_at(i) * GAIN;
      uint4 pieces[LANE_ROWS];
      to_pieces<Half>(slab, box, scores, pieces);
      store_pieces(Target(slab, gradient, padded_columns, gradient ? rows : 0, padded_columns), box,
                   pieces);
    }
  }
#endif
};

/* Stores the gradient itself. */
struct SigmoidTiles : PairTiles {
#ifdef GL_HAS_WGMMA
  template <class T>
  __device__ __forceinline__ void finish(const typename T::Order &, const Slab &slab,
                                         const RowTraits &fetched,
                                         float (&scores)[T::WIDTH / 2]) const {
    const float scale = open(slab, fetched, scores);
    const float upstream[] = {of_row(slab, 0, fetched.weight), of_row(slab, 1, fetched.weight)};
    float term[2] = {}, sum[2] = {}, moment[2] = {};
    store<T>(slab, scores, [&](int i) {
      const int h = row_of_sum(i);
      float slope;
      term[h] += Formula::softplus(fmaf(scores[i], scale, fetched.offset), &slope);
      sum[h] += slope, moment[h] += slope * scores[i];
      return slope * upstream[h];
    });
    combine_lanes<ADD, 2, 2>(term, 2);
    record(slab, term, sum, moment);
  }
#endif
};

/* Stores exp(logit - level). The level is the row's largest logit in the tile, or 0 if that is so
 * near. A row whose levels are all 0 is already its gradient, up to a factor. */
struct SoftmaxTiles : PairTiles {
  float near_zero;

#ifdef GL_HAS_WGMMA
  template <class T>
  __device__ __forceinline__ void finish(const typename T::Order &, const Slab &slab,
                                         const RowTraits &fetched,
                                         float (&scores)[T::WIDTH / 2]) const {
    const float scale = open(slab, fetched, scores);
    float peak[2], sum[2] = {}, moment[2] = {};
    find_peaks(scores, peak);
    for (float &level : peak) level = fabsf(level) * scale <= near_zero ? 0 : level;
    store<T>(slab, scores, [&](int i) {
      const int h = row_of_sum(i);
      const float power = softmax_exp(scores[i] - peak[h], scale);
      sum[h] += power, moment[h] += power * scores[i];
      return power;
    });
    record(slab, peak, sum, moment);
  }
#endif
};

/* A warp's rows of a tile: 16 from each slab. */
enum { BANDS_PER_TILE = CREW / WARP };

GL_INLINE int first_row_of_band(int band) {
  return band / BANDS_PER_TILE * GL_TILE_ROWS + band % BANDS_PER_TILE * WARP_ROWS;
}

/* A symmetric loss's first pass. It stores each column's logsumexp over each band. */
struct BothSumsTiles : PairTiles {
  float *logsumexps; /* [bands][padded columns] */

#ifdef GL_HAS_WGMMA
  template <class T>
  __device__ __forceinline__ void finish(const typename T::Order &, const Slab &slab,
                                         const RowTraits &fetched,
                                         float (&scores)[T::WIDTH / 2]) const {
    const float scale = open(slab, fetched, scores);
    float peak[2], sum[2] = {}, moment[2] = {};
    find_peaks(scores, peak);
#pragma unroll
    for (int i = 0; i < T::WIDTH / 2; i++)
      sum[row_of_sum(i)] += softmax_exp(scores[i] - peak[row_of_sum(i)], scale);
    record(slab, peak, sum, moment);
  }

  /* Eight lanes share a column. They take eight at a time, and each is left with one's sum. */
  template <int COUNT>
  __device__ __forceinline__ void finish_columns(const Slab &slab, const RowTraits &fetched,
                                                 const float (&scores)[2][COUNT]) const {
    constexpr int SHARERS = WARP / QUAD;
    if (slab.row >= rows) return;
    const int own = threadIdx.x % WARP / QUAD, column = own_column(slab) + own / 2 * 8 + own % 2;
    const int band = slab.row / GL_TILE_ROWS * BANDS_PER_TILE + slab.row % CREW_ROWS / WARP_ROWS;
    float *results = logsumexps + (int64_t)band * padded_columns + column;
    const float scale = fabsf(fetched.scale);
#pragma unroll
    for (int group = 0; group < COUNT / 2 / SHARERS; group++) {
      float sums[SHARERS], own_peak = 0;
#pragma unroll
      for (int k = 0; k < SHARERS; k++) {
        const int i = 2 * SHARERS * group + k / 2 * 4 + k % 2;
        const float four[] = {scores[0][i], scores[0][i + 2], scores[1][i], scores[1][i + 2]};
        float peak = LOWEST_PEAK;
        for (const float score : four) peak = fmaxf(peak, score);
        for (int step = QUAD; step < WARP; step *= 2)
          peak = fmaxf(peak, __shfl_xor_sync(~0u, peak, step));
        sums[k] = softmax_exp(four[0] - peak, scale);
        for (int other = 1; other < 4; other++) sums[k] += softmax_exp(four[other] - peak, scale);
        own_peak = k == own ? peak : own_peak;
      }
#pragma unroll
      for (int half = SHARERS / 2; half > 0; half /= 2) {
#pragma unroll
        for (int k = 0; k < half; k++) {
          const bool is_upper = own & half;
          const float kept = is_upper ? sums[k + half] : sums[k],
                      sent = is_upper ? sums[k] : sums[k + half];
          sums[k] = kept + __shfl_xor_sync(~0u, sent, half * QUAD);
        }
      }
      const float logsumexp = rounded_product(own_peak, scale) + normal_log(sums[0]);
      if (column + WARP * group < padded_columns) results[WARP * group] = logsumexp;
    }
  }
#endif
};

template <>
constexpr bool SUMS_COLUMNS<BothSumsTiles> = true;

/* Its second pass, which stores the gradient of both directions. */
struct BothSlopesTiles : PairTiles {
  const float *logsumexps; /* of the whole columns */

#ifdef GL_HAS_WGMMA
  enum { PAIRS_PER_LANE = GL_TURNS_WIDTH / 2 / WARP };

  struct Fetched {
    RowTraits row;
    float2 columns[PAIRS_PER_LANE];
  };

  __device__ __forceinline__ Fetched fetch(int first_row, int first_column) const {
    Fetched fetched = {PairTiles::fetch(first_row, first_column)};
#pragma unroll
    for (int i = 0; i < PAIRS_PER_LANE; i++) {
      const int column = first_column + 2 * (i * WARP + threadIdx.x % WARP);
      fetched.columns[i] = __ldg((const float2 *)(logsumexps + min(column, padded_columns - 2)));
    }
    return fetched;
  }

  template <class T>
  __device__ __forceinline__ void finish(const typename T::Order &, const Slab &slab,
                                         const Fetched &fetched,
                                         float (&scores)[T::WIDTH / 2]) const {
    const float scale = open(slab, fetched.row, scores);
    const float weight[] = {of_row(slab, 0, fetched.row.weight),
                            of_row(slab, 1, fetched.row.weight)};
    const float peak[] = {of_row(slab, 0, fetched.row.offset), of_row(slab, 1, fetched.row.offset)};
    float unused[2] = {}, moment[2] = {}, columns[2];
    store<T>(slab, scores, [&](int i) {
      const int h = row_of_sum(i);
      if (h == 0) {
        const float2 held = fetched.columns[i / WARP];
        columns[i % 2] =
            __shfl_sync(~0u, i % 2 ? held.y : held.x, i % WARP / 4 * 4 + threadIdx.x % QUAD);
      }
      const float of_column = softmax_exp(rounded_product(scores[i], scale) - columns[i % 2], 1.0f);
      const float slope = fmaf(softmax_exp(scores[i] - peak[h], scale), weight[h], of_column);
      moment[h] += slope * scores[i];
      return slope;
    });
    record(slab, unused, unused, moment);
  }
#endif
};

#endif
