/* The divergence of one head's softmax from a constant one's, KL(p || q), in one pass.
 *
 * Both products store float32 logits, and sum their exponentials by tile. A block merges a row's
 * tiles, and so knows both softmaxes before it reads the row. Each class then gives its slope, and
 * its excess p log(p / q) - (p - q). The excesses are never negative, and add up to the loss.
 *
 * That pass is the step's whole cost beyond its products, and cannot join one, since it needs both
 * sides' sums. */
#include "cuda/device/eights.cuh"
#include "cuda/hopper/exponentials.cuh"
#include "cuda/hopper/products.cuh"

enum { THREADS_LOG2 = 9, THREADS = 1 << THREADS_LOG2 };

struct LogitsAndSums : Exponentials {
  float *logits;

#ifdef GL_HAS_WGMMA
  GL_INLINE int fetch(int, int) { return 0; }

  template <class T>
  __device__ __forceinline__ void finish(const typename T::Order &order, const Slab &slab, int,
                                         float (&scores)[T::WIDTH / 2]) const {
    if (bias) add_bias(slab, bias, order.columns, scores);
    const Lines<float, T::WIDTH> lines(slab, logits, stride, rows, order.columns);
    store_floats(slab, lines, false, scores);
    drop_past(slab, order.columns, scores);
    float peak[2], totals[2] = {};
    find_peaks(scores, peak);
    const float base[] = {fmaxf(peak[0], -FLT_MAX), fmaxf(peak[1], -FLT_MAX)};
    exponentiate<false, false>(base, scores, totals);
    combine_lanes<ADD, 2, 2>(totals, 2);
    for (int h = 0; h < 2; h++) record(slab, sums, h, TileSum{peak[h], totals[h]});
  }
#endif
};

struct Sides {
  gl_divergence divergence;
  LogitsAndSums tiles[2];
};

/* Of p, then q. */
struct Softmaxes {
  float peaks[2], log2_sums[2];
  float offset; /* log(q's sum / p's sum) */
};

GL_INLINE Softmaxes merge_tiles(const LogitsAndSums *sides) {
  Softmaxes row = {{-FLT_MAX, -FLT_MAX}};
  float sums[2] = {};
  const int64_t first = (int64_t)blockIdx.x * sides->tiles;
  for (int tile = threadIdx.x; tile < sides->tiles; tile += THREADS) {
    for (int i = 0; i < 2; i++)
      row.peaks[i] = fmaxf(row.peaks[i], sides[i].sums[first + tile].peak);
  }
  combine_block<LARGEST, 2, THREADS_LOG2>(row.peaks);
  for (int tile = threadIdx.x; tile < sides->tiles; tile += THREADS) {
    for (int i = 0; i < 2; i++) {
      const TileSum own = sides[i].sums[first + tile];
      sums[i] += own.sum * Exponentials::power_of_two((own.peak - row.peaks[i]) * sides->unit);
    }
  }
  combine_block<ADD, 2, THREADS_LOG2>(sums);
  for (int i = 0; i < 2; i++) row.log2_sums[i] = log2f(sums[i]);
  row.offset = logf(sums[1] / sums[0]);
  return row;
}

/* Returns the class's excess. Where p and q nearly agree, Taylor's series keeps the digits of that
 * and of their `difference`. */
GL_INLINE float compare(const Softmaxes &row, float scale, float unit, float of_p, float of_q,
                        float *difference) {
  of_p -= row.peaks[0], of_q -= row.peaks[1];
  const float p = Exponentials::power_of_two(of_p * unit - row.log2_sums[0]);
  const float q = Exponentials::power_of_two(of_q * unit - row.log2_sums[1]);
  const float x = (of_p - of_q) * scale + row.offset; /* log(p / q) */
  const float bend =
      q * x * (1 / 2.f + x * (1 / 6.f + x * (1 / 24.f + x * (1 / 120.f + x * (1 / 720.f)))));
  const bool is_close = fabsf(x) < 0.25f;
  *difference = is_close ? x * (q + bend) : p - q;
  return is_close ? x * (*difference - bend) : (p == 0 ? 0 : p * x) - *difference;
}

/* Whether the weight's product may read this dropped token's slopes, in its last stage. */
GL_INLINE bool is_near_the_kept(gl_kept_tokens kept) {
  return kept.first + blockIdx.x < *kept.count + GL_STAGE_DEPTH;
}

static __global__ __launch_bounds__(THREADS,
                                    4) void close_divergence(const __grid_constant__ Sides sides) {
  const gl_divergence &own = sides.divergence;
  const gl_matrix &slopes = own.slopes;
  const int64_t width = own.scores->out.sizes[1], first = blockIdx.x * sides.tiles->stride;
  const bool kept = own.terms.order[blockIdx.x] >= 0;
  float loss = 0;
  if (kept) {
    const Softmaxes row = merge_tiles(sides.tiles);
    const float pull =
        slopes.data ? (float)(-gl_upstream_of(&own.terms, blockIdx.x) * own.scale) : 0;
    for (int column = threadIdx.x * EIGHT; column < width; column += THREADS * EIGHT) {
      float logits[2][EIGHT], values[EIGHT], excess = 0;
      for (int i = 0; i < 2; i++)
        load_eight(sides.tiles[i].logits, GPULOSS_FLOAT32, first + column, logits[i]);
#pragma unroll
      for (int e = 0; e < EIGHT; e++) {
        const float part =
            compare(row, own.scale, sides.tiles->unit, logits[0][e], logits[1][e], values + e);
        if (column + e < width) excess += part;
        values[e] *= pull;
      }
      loss += excess;
      if (slopes.data) store_eight(slopes.data, slopes.dtype, first + column, values);
    }
    combine_block<ADD, 1, THREADS_LOG2>(&loss);
  } else if (slopes.data && is_near_the_kept(own.scores->kept)) {
    const float zeros[EIGHT] = {};
    for (int column = threadIdx.x * EIGHT; column < width; column += THREADS * EIGHT)
      store_eight(slopes.data, slopes.dtype, first + column, zeros);
  }
  if (threadIdx.x == 0 && own.terms.losses)
    own.terms.losses[blockIdx.x] = (float)(loss / own.terms.unit);
}

gpuloss_status gl_hopper_divergence(const gl_divergence *divergence, const gl_context *context) {
  Sides sides = {*divergence};
  const int rows = (int)divergence->scores->a.sizes[0], tiles = tiles_across(divergence->scores[0]);
  for (int i = 0; i < 2; i++) {
    const gl_product &scores = divergence->scores[i];
    LogitsAndSums &own = sides.tiles[i];
    own.logits = (float *)scores.out.data, own.stride = scores.out.strides[0];
    own.rows = rows, own.tiles = tiles;
    own.bias = (const float *)scores.bias.data;
    own.unit = divergence->scale * LOG2_E;
    own.sums = (TileSum *)scores.scratch + (int64_t)i * rows * tiles;
    GL_TRY(launch_scores(scores, own, context));
  }
  void *arguments[] = {&sides};
  return gl_launch_kernel((const void *)close_divergence, rows, THREADS, arguments, 0, context);
}
