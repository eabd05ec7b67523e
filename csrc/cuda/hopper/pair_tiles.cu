/* A strip of pairs, with pair_epilogues.cuh in the product of its scores.
 *
 * After each product, a block takes one anchor. It merges the row's tiles, adds the positive, and
 * puts that one's gradient in its place. A softmax's tiles have stored their exponentials, each
 * from its own level, and the block also turns those into the gradient. Where the levels agree, it
 * leaves them, and gives their factor to the anchor's row of the left factor and of the sums.
 *
 * A symmetric loss needs the columns' sums before any gradient. Short of holding all scores, that
 * costs a fourth product. */
#include "cuda/hopper/pair_epilogues.cuh"
#include "cuda/hopper/products.cuh"

using Formula = Contrastive<float>;

enum { COLUMN_THREADS = 128 };

/* bfloat16 and the sums of unit rows hold exponentials of such logits, and factors of such sizes.
 */
constexpr float NEAR_ZERO = 44, LARGEST_FACTOR = 0x1p100f;

static __global__ void open_anchors(const __grid_constant__ gl_pairs pairs) {
  const int64_t row = (int64_t)blockIdx.x * GL_BLOCK + threadIdx.x;
  if (row >= pairs.sides[GL_LEFT].padded_rows) return;
  const gl_anchor anchor = gl_open_anchor(&pairs, row);
  const bool is_ranked = pairs.symmetric ? row < pairs.sides[GL_LEFT].rows : anchor.kept;
  const float scale = fabs(anchor.scale) < SMALLEST_SCALE ? SMALLEST_SCALE : (float)anchor.scale;
  ((TiledAnchor *)pairs.tiles.anchors)[row] = {
      {is_ranked ? anchor.special : NO_PAIRS, scale, (float)anchor.upstream, (float)anchor.bias}};
}

struct Strip {
  gl_pairs pairs;
  PairTiles tiles;
  int64_t first;
};

/* A block's anchor. */
struct TiledRow {
  const gl_pairs &pairs;
  const PairTiles &tiles;
  const gl_anchor anchor;
  const TiledAnchor given;
  const TileShare *const shares;
  const float scale, sign;

  __device__ explicit TiledRow(const Strip &strip)
      : pairs(strip.pairs),
        tiles(strip.tiles),
        anchor(gl_open_anchor(&pairs, strip.first + blockIdx.x)),
        given(tiles.anchors[blockIdx.x]),
        shares(tiles.shares + (int64_t)blockIdx.x * tiles.tiles),
        scale(fabsf(given.traits.scale)),
        sign(copysignf(1, given.traits.scale)) {}

  __device__ __forceinline__ TileShare add_shares() const {
    float sums[3] = {};
    for (int tile = threadIdx.x; tile < tiles.tiles; tile += blockDim.x)
      sums[0] += shares[tile].level, sums[1] += shares[tile].sum, sums[2] += shares[tile].moment;
    return combined<ADD>(sums);
  }

  __device__ __forceinline__ TileShare merge_softmaxes() const {
    float peak[3] = {LOWEST_PEAK}, sums[3] = {};
    for (int tile = threadIdx.x; tile < tiles.tiles; tile += blockDim.x)
      peak[0] = fmaxf(peak[0], shares[tile].level);
    const float top = combined<LARGEST>(peak).level;
    for (int tile = threadIdx.x; tile < tiles.tiles; tile += blockDim.x) {
      const float part = softmax_exp(shares[tile].level - top, scale);
      sums[1] += shares[tile].sum * part, sums[2] += shares[tile].moment * part;
    }
    const TileShare all = combined<ADD>(sums);
    return {top, all.sum, all.moment};
  }

  template <Combine HOW>
  GL_INLINE TileShare combined(float (&values)[3]) {
    __shared__ float exchange[3][GL_BLOCK / WARP];
    combine_team<HOW, 3>(values, block_log2(), exchange);
    return {values[0], values[1], values[2]};
  }

  __device__ __forceinline__ void write_positive(double slope) const {
    const int dtype = pairs.strip_dtype, column = given.traits.positive;
    if (!tiles.gradient || column < 0) return;
    gl_store(tiles.gradient, dtype, (int64_t)blockIdx.x * tiles.padded_columns + column,
             dtype == GPULOSS_FLOAT16 ? slope * GL_FLOAT16_GAIN : slope);
  }

  __device__ __forceinline__ bool has_only_level_zero() const {
    bool is_zero = true;
    for (int tile = threadIdx.x; tile < tiles.tiles; tile += blockDim.x)
      is_zero &= shares[tile].level == 0;
    return __syncthreads_and(is_zero);
  }

  __device__ __forceinline__ void multiply_left_factor(float factor) const {
    __nv_bfloat16 *row =
        (__nv_bfloat16 *)pairs.sides[GL_LEFT].values + anchor.index * pairs.padded_depth;
    for (int column = threadIdx.x; column < pairs.padded_depth; column += blockDim.x)
      row[column] = (float)row[column] * factor;
  }

  /* Multiplies each tile's exponentials by `weight` times those of its peak. */
  template <class Half>
  __device__ __forceinline__ void rescale(float top, float weight) const {
    constexpr int WIDTH = Scores<Half>::WIDTH;
    Half *row = (Half *)tiles.gradient + (int64_t)blockIdx.x * tiles.padded_columns;
    if (std::is_same_v<Half, __half>) weight /= GL_FLOAT16_GAIN; /* which storing applies again */
    const int step = (int)blockDim.x * WIDTH;
    for (int first = threadIdx.x * WIDTH; first < tiles.padded_columns;
         first += PACKETS_IN_FLIGHT * step) {
      uint4 bits[PACKETS_IN_FLIGHT];
      float peaks[PACKETS_IN_FLIGHT];
#pragma unroll
      for (int i = 0; i < PACKETS_IN_FLIGHT; i++) {
        const int column = first + i * step < tiles.padded_columns ? first + i * step : first;
        bits[i] = Scores<Half>::load(row + column),
        peaks[i] = shares[column / GL_TURNS_WIDTH].level;
      }
#pragma unroll
      for (int i = 0; i < PACKETS_IN_FLIGHT; i++) {
        const float factor = softmax_exp(peaks[i] - top, scale) * weight;
        auto packet = Scores<Half>::widen(bits[i]);
        for (float &value : packet.at) value *= factor;
        if (first + i * step < tiles.padded_columns)
          Scores<Half>::store(row + first + i * step, packet);
      }
    }
  }
};

static __global__ void __launch_bounds__(GL_BLOCK)
    close_sigmoids(const __grid_constant__ Strip strip) {
  const TiledRow row(strip);
  const TileShare negatives = row.add_shares();
  if (threadIdx.x != 0) return;
  const float logit = fmaf(row.given.picked, row.scale, row.given.traits.offset);
  float slope = 0;
  const float share =
      row.given.traits.positive < 0 ? 0 : Formula::sigmoid_share(logit, true, &slope);
  const double upstream = row.anchor.upstream, moment = negatives.moment + slope * row.given.picked;
  row.write_positive(slope * upstream);
  gl_record_anchor(&strip.pairs, &row.anchor, row.anchor.kept ? negatives.level + share : 0,
                   row.anchor.kept, row.anchor.kept ? moment * row.sign * upstream : 0,
                   row.anchor.kept ? (negatives.sum + slope) * upstream : 0);
}

/* Of one row, whose logits count from the negatives' largest. */
struct RowSoftmax {
  float weight, pull;
};

/* The first warp calls it. */
GL_INLINE RowSoftmax record_softmax(const TiledRow &row, TileShare negatives) {
  const gl_pairs &pairs = row.pairs;
  const gl_anchor &anchor = row.anchor;
  const bool has_partner = pairs.partners.per_anchor > 0;
  const float peak = rounded_product(negatives.level, row.scale);
  Formula::anchor_softmax softmax = {false, pairs.shard ? peak : 0, negatives.sum,
                                     logf(negatives.sum)};
  double term = 0, count = 0, by_cosine = 0;
  float slope = 0;
  if (anchor.kept && pairs.shard) {
    term = Formula::negatives_term(&softmax, anchor.upstream, &count);
  } else if (anchor.kept) {
    const double own =
        !has_partner ? row.given.picked
                     : gl_cosine_with_margin(&pairs, anchor.index, anchor.special,
                                             measure_chords(pairs, anchor.index, anchor.special),
                                             &by_cosine);
    const float share =
        Formula::positive_share(&softmax, (float)((own - negatives.level) * row.scale), &slope);
    term = Formula::softmax_term(&softmax, 1, share, slope, true, anchor.upstream, &count);
  }
  const float pull = slope * softmax.pull;
  if (threadIdx.x == 0) {
    const double moment =
        (double)negatives.moment * softmax.weight - (double)row.given.picked * pull;
    gl_record_anchor(&pairs, &anchor, term, count, anchor.kept ? moment * row.sign : 0, 0);
    if (has_partner) gl_record_partner(&pairs, blockIdx.x, anchor.special, pull * by_cosine);
  }
  return {softmax.weight, has_partner ? 0 : pull};
}

static __global__ void __launch_bounds__(GL_BLOCK)
    close_softmaxes(const __grid_constant__ Strip strip) {
  __shared__ RowSoftmax softmax;
  const TiledRow row(strip);
  const gl_pairs &pairs = strip.pairs;
  const TileShare negatives = row.merge_softmaxes();
  if (threadIdx.x < WARP) {
    const RowSoftmax own = record_softmax(row, negatives);
    if (threadIdx.x == 0) softmax = own;
  }
  __syncthreads(); /* also, every thread has read the anchor */
  if (pairs.symmetric && threadIdx.x == 0) {
    TiledAnchor &anchor = strip.tiles.anchors[blockIdx.x];
    anchor.traits.weight = softmax.weight, anchor.traits.offset = negatives.level,
    anchor.pull = softmax.pull;
    if (anchor.traits.positive >= 0)
      ((float *)pairs.columns.diagonal)[row.anchor.index] =
          rounded_product(anchor.picked, row.scale);
  }
  if (float *factors = pairs.sides[GL_LEFT].sum_factors) {
    const float size = fabsf(softmax.weight);
    const bool defers =
        row.has_only_level_zero() && size < LARGEST_FACTOR && size > 1 / LARGEST_FACTOR;
    if (threadIdx.x == 0) factors[row.anchor.index] = defers ? softmax.weight : 1;
    if (defers) return row.multiply_left_factor(softmax.weight);
  }
  if (!strip.tiles.gradient || !row.anchor.kept) return;
  if (pairs.strip_dtype == GPULOSS_FLOAT16) {
    row.rescale<__half>(negatives.level, softmax.weight);
  } else {
    row.rescale<__nv_bfloat16>(negatives.level, softmax.weight);
  }
  __syncthreads(); /* another thread has just written a 0 there */
  if (threadIdx.x == 0) row.write_positive(-softmax.pull);
}

static __global__ void __launch_bounds__(GL_BLOCK)
    close_both_slopes(const __grid_constant__ Strip strip) {
  const TiledRow row(strip);
  const TileShare negatives = row.add_shares();
  if (threadIdx.x != 0 || row.given.traits.positive < 0) return;
  const double slope =
      -(double)row.given.pull - ((const float *)strip.pairs.columns.pulls)[row.anchor.index];
  row.write_positive(slope);
  strip.pairs.anchor_totals[row.anchor.index].by_scale =
      (negatives.moment + slope * row.given.picked) * row.sign;
}

/* Adds a strip's bands to the columns' partial sums. A thread takes a column in some of them. */
static __global__ void add_bands(const __grid_constant__ gl_pairs pairs, gl_rows rows) {
  const int64_t columns = pairs.sides[GL_RIGHT].padded_rows;
  const int column = blockIdx.x * COLUMN_THREADS + threadIdx.x;
  if (column >= pairs.sides[GL_LEFT].rows) return; /* later keys have no query */
  float *partial = (float *)pairs.columns.partial_sums + 2 * blockIdx.y * columns + column;
  RunningSoftmax<float> softmax;
  if (rows.first > 0) softmax.peak = partial[0], softmax.sum = partial[columns];
  for (int first = blockIdx.y; first_row_of_band(first) < rows.count;
       first += PACKETS_IN_FLIGHT * gridDim.y) {
    float bands[PACKETS_IN_FLIGHT];
#pragma unroll
    for (int i = 0; i < PACKETS_IN_FLIGHT; i++) {
      const int band = first + i * gridDim.y;
      bands[i] = first_row_of_band(band) < rows.count
                     ? ((const float *)pairs.scores)[band * columns + column]
                     : -INFINITY;
    }
    softmax.add(bands);
  }
  partial[0] = softmax.peak, partial[columns] = softmax.sum;
}

static Strip strip_of(const gl_pairs *pairs, const gl_product *scores, gl_rows rows, bool stores) {
  const gl_side &right = pairs->sides[GL_RIGHT];
  return {*pairs,
          {(TiledAnchor *)pairs->tiles.anchors + rows.first, (TileShare *)pairs->tiles.shares,
           stores ? pairs->scores : nullptr, (int)rows.count, (int)right.padded_rows,
           (int)right.rows, tiles_across(*scores)},
          rows.first};
}

/* The product, and then a block per anchor. */
template <class Epilogue>
static gpuloss_status launch_tiles(const Strip &strip, const gl_product *scores,
                                   const Epilogue &epilogue, void (*close)(Strip),
                                   const gl_context *context) {
  void *arguments[] = {(void *)&strip};
  const bool is_second_pass = std::is_same_v<Epilogue, BothSlopesTiles>;
  if (strip.first == 0 && !is_second_pass) {
    const unsigned blocks = blocks_for(strip.pairs.sides[GL_LEFT].padded_rows, GL_BLOCK);
    void *pairs[] = {(void *)&strip.pairs};
    GL_TRY(gl_launch_kernel((const void *)open_anchors, blocks, GL_BLOCK, pairs, 0, context));
  }
  GL_TRY(launch_scores(*scores, epilogue, context));
  const bool rescales = std::is_same_v<Epilogue, SoftmaxTiles> && strip.tiles.gradient;
  const int items =
      rescales ? strip.tiles.padded_columns / Scores<__half>::WIDTH : strip.tiles.tiles;
  int threads = WARP;
  while (threads < GL_BLOCK && threads * 2 * PACKETS_IN_FLIGHT < items) threads *= 2;
  return gl_launch_kernel((const void *)close, strip.tiles.rows, threads, arguments, 0, context);
}

gpuloss_status gl_hopper_sum_tiles(const gl_pairs *pairs, const gl_product *scores, gl_rows rows,
                                   const gl_context *context) {
  const Strip strip = strip_of(pairs, scores, rows, false);
  GL_TRY(launch_tiles(strip, scores, BothSumsTiles{strip.tiles, (float *)pairs->scores},
                      close_softmaxes, context));
  const dim3 blocks(blocks_for(pairs->sides[GL_LEFT].padded_rows, COLUMN_THREADS),
                    (unsigned)pairs->columns.parts);
  void *arguments[] = {(void *)pairs, &rows};
  return gl_launch_kernel((const void *)add_bands, blocks, COLUMN_THREADS, arguments, 0, context);
}

gpuloss_status gl_hopper_rank_tiles(const gl_pairs *pairs, const gl_product *scores, gl_rows rows,
                                    const gl_context *context) {
  const Strip strip = strip_of(pairs, scores, rows, pairs->wants_gradient);
  if (pairs->ranking == GL_SIGMOIDS)
    return launch_tiles(strip, scores, SigmoidTiles{strip.tiles}, close_sigmoids, context);
  if (!pairs->symmetric)
    return launch_tiles(
        strip, scores, SoftmaxTiles{strip.tiles, pairs->sides[GL_LEFT].sum_factors ? NEAR_ZERO : 0},
        close_softmaxes, context);
  const BothSlopesTiles slopes = {strip.tiles, (const float *)pairs->columns.logsumexp};
  return launch_tiles(strip, scores, slopes, close_both_slopes, context);
}
