/* FastAP's kernels: a warp normalises each row, and a block ranks each anchor. */
#include "cuda/sums.cuh"
#include "losses/prelude.h"

template <class real>
struct Formula {
#include "losses/fast_ap.h"
};

enum {
  ROWS_PER_BLOCK = GL_BLOCK / WARP,
  SHARED_BYTES = 48 * 1024, /* what every GPU grants without being asked */
  PAIRS_IN_FLIGHT = 8
};

GL_INLINE int64_t row_of_warp() {
  return (int64_t)blockIdx.x * ROWS_PER_BLOCK + threadIdx.x / WARP;
}

GL_INLINE double length_of(const gl_fast_ap &loss, int64_t row) {
  const int lane = threadIdx.x % WARP;
  double largest = 0, sum = 0;
  if (loss.embeddings.dtype == GPULOSS_FLOAT64) {
    for (int64_t column = lane; column < loss.depth; column += WARP)
      largest = fmax(largest, fabs(gl_load_view(&loss.embeddings, row, column)));
    combine_lanes<LARGEST, 1>(&largest, WARP_LOG2);
  }
  const double scale = gl_length_scale(largest);
  for (int64_t column = lane; column < loss.depth; column += WARP) {
    const double value = gl_load_view(&loss.embeddings, row, column) * scale;
    sum += value * value;
  }
  combine_lanes<ADD, 1>(&sum, WARP_LOG2);
  return isinf(sum) ? (double)NAN : sqrt(sum) / scale;
}

static __global__ void normalize_forward(const __grid_constant__ gl_fast_ap loss) {
  const gl_strips &strips = loss.strips;
  const int64_t row = row_of_warp();
  const int lane = threadIdx.x % WARP;
  if (row >= strips.left.rows) return;
  const double length = row < loss.rows ? length_of(loss, row) : 0;
  if (row < loss.rows && lane == 0) gl_record_row(&loss, row, length);
  for (int64_t column = lane; column < strips.depth; column += WARP)
    gl_store_factor(&strips, &strips.left, row, column, gl_normalized(&loss, row, column, length));
}

static __global__ void normalize_backward(const __grid_constant__ gl_fast_ap loss) {
  const int64_t row = row_of_warp();
  const int lane = threadIdx.x % WARP;
  if (row >= loss.rows) return;
  const double length = loss.lengths[row];
  double along = 0;
  for (int64_t column = lane; column < loss.depth; column += WARP)
    along += gl_normalized(&loss, row, column, length) * gl_normalized_gradient(&loss, row, column);
  combine_lanes<ADD, 1>(&along, WARP_LOG2);
  for (int64_t column = lane; column < loss.depth; column += WARP)
    gl_store_embedding_gradient(&loss, row, column, along);
}

gpuloss_status gl_cuda_normalize(const gl_fast_ap *loss, bool backward, const gl_context *context) {
  const unsigned blocks =
      (unsigned)((loss->strips.left.rows + ROWS_PER_BLOCK - 1) / ROWS_PER_BLOCK);
  void *arguments[] = {(void *)loss};
  return gl_launch_kernel((const void *)(backward ? normalize_backward : normalize_forward), blocks,
                          GL_BLOCK, arguments, 0, context);
}

/* One anchor's row of scores. Indices fit an int: the core limits the batch to 2^28. */
template <class real>
struct Anchor {
  real *scores;
  int64_t key;
  real squared_length;
  int index;
};

template <class real>
struct Pairs {
  int entry[PAIRS_IN_FLIGHT]; /* negative where the column is the anchor or padding */
  real upper[PAIRS_IN_FLIGHT];
};

template <class real>
GL_INLINE Pairs<real> locate_pairs(const gl_fast_ap &loss, const gl_strip &strip,
                                   const Anchor<real> &anchor, int first, int step) {
  Pairs<real> pairs;
#pragma unroll
  for (int i = 0; i < PAIRS_IN_FLIGHT; i++) {
    const int other = first + i * step, safe = min(other, (int)loss.rows - 1);
    const real distance = anchor.squared_length + __ldg((const real *)loss.squared_lengths + safe) -
                          2 * (real)strip.score_scale * anchor.scores[safe];
    const int entry = Formula<real>::fast_ap_locate(distance, __ldg(loss.keys + safe) == anchor.key,
                                                    loss.bins, loss.centers, &pairs.upper[i]);
    pairs.entry[i] = other == safe && other != anchor.index ? entry : -1;
  }
  return pairs;
}

/* Each of `copies` threads fills a histogram of its own, which needs no atomics and so is
 * repeatable. They are interleaved, [entry][copy], to keep a warp's lanes in different banks. */
template <class real>
GL_INLINE void fill_histogram(const gl_fast_ap &loss, const gl_strip &strip,
                              const Anchor<real> &anchor, int copies, real *own, double *table) {
  const int entries = 2 * (loss.bins + 2), thread = (int)threadIdx.x;
  if (thread < copies) {
    for (int entry = 0; entry < entries; entry++) own[entry * copies + thread] = 0;
    for (int first = thread; first < loss.rows; first += copies * PAIRS_IN_FLIGHT) {
      const Pairs<real> pairs = locate_pairs(loss, strip, anchor, first, copies);
#pragma unroll
      for (int i = 0; i < PAIRS_IN_FLIGHT; i++) {
        if (pairs.entry[i] < 0) continue;
        real *lower = own + pairs.entry[i] * copies + thread;
        const real below = lower[0], above = lower[2 * copies];
        lower[0] = below + (1 - pairs.upper[i]);
        lower[2 * copies] = above + pairs.upper[i];
      }
    }
  }
  __syncthreads(); /* all copies are complete before they are added */
  for (int entry = thread / WARP; entry < entries; entry += GL_BLOCK / WARP) {
    double sum = 0;
    for (int copy = thread % WARP; copy < copies; copy += WARP)
      sum += (double)own[entry * copies + copy];
    combine_lanes<ADD, 1>(&sum, WARP_LOG2);
    if (thread % WARP == 0) table[entry] = sum;
  }
  __syncthreads(); /* the table is complete, and the copies may be overwritten */
}

template <class real>
GL_INLINE void write_gradient(const gl_fast_ap &loss, const gl_strip &strip,
                              const Anchor<real> &anchor, bool kept, const real *slope) {
  for (int first = (int)threadIdx.x; first < strip.columns; first += GL_BLOCK * PAIRS_IN_FLIGHT) {
    const Pairs<real> pairs = locate_pairs(loss, strip, anchor, first, GL_BLOCK);
#pragma unroll
    for (int i = 0; i < PAIRS_IN_FLIGHT; i++) {
      const int other = first + i * GL_BLOCK;
      if (other >= strip.columns) break;
      const real gradient = kept && pairs.entry[i] >= 0 ? slope[pairs.entry[i]] : 0;
      if (!strip.gradient_halves) {
        anchor.scores[other] = gradient;
        continue;
      }
      __nv_bfloat16 *halves = (__nv_bfloat16 *)strip.gradient_halves + blockIdx.x * strip.columns;
      const __nv_bfloat16 high = __float2bfloat16((float)gradient);
      halves[other] = high;
      halves[strip.rows * strip.columns + other] =
          __float2bfloat16((float)gradient - __bfloat162float(high));
    }
  }
}

template <class real>
static __global__ void __launch_bounds__(GL_BLOCK, 4)
    rank_anchors(const __grid_constant__ gl_fast_ap loss, const __grid_constant__ gl_strip strip,
                 int copies) {
  extern __shared__ double table[];
  real *scratch = (real *)(table + 2 * (loss.bins + 2)); /* the histograms, then the slopes */
  const int index = (int)(strip.first + blockIdx.x), safe = min(index, (int)loss.rows - 1);
  const Anchor<real> anchor = {(real *)strip.scores + blockIdx.x * strip.columns, loss.keys[safe],
                               ((const real *)loss.squared_lengths)[safe], index};
  const bool kept = gl_anchor_is_kept(&loss, index);
  if (kept) fill_histogram(loss, strip, anchor, copies, scratch, table);
  if (threadIdx.x == 0) {
    int counted = 0;
    const double term = kept ? Formula<real>::fast_ap_term(
                                   table, loss.bins, loss.centers, gl_anchor_upstream(&loss, index),
                                   strip.wants_gradient ? scratch : nullptr, &counted)
                             : 0;
    gl_record_term(&loss, index, term, counted);
  }
  if (!strip.wants_gradient) return;
  __syncthreads(); /* the slopes are written before they are looked up */
  write_gradient(loss, strip, anchor, kept, scratch);
}

static __global__ void sum_short_rows(const __grid_constant__ gl_fast_ap loss,
                                      const __grid_constant__ gl_strip strip) {
  const int64_t row = (int64_t)blockIdx.x * GL_BLOCK + threadIdx.x;
  if (row < loss.rows) gl_sum_short_row(&loss, &strip, row);
}

gpuloss_status gl_cuda_rank(const gl_fast_ap *loss, const gl_strip *strip,
                            const gl_context *context) {
  const bool wide = strip->dtype == GPULOSS_FLOAT64;
  const int entries = 2 * (loss->bins + 2), table_bytes = entries * (int)sizeof(double);
  const int copy_bytes = entries * (int)(wide ? sizeof(double) : sizeof(float));
  int copies = min((int)GL_BLOCK, (SHARED_BYTES - table_bytes) / copy_bytes);
  if (copies > WARP) copies -= copies % WARP;
  void *arguments[] = {(void *)loss, (void *)strip, &copies};
  GL_TRY(gl_launch_kernel((const void *)(wide ? rank_anchors<double> : rank_anchors<float>),
                          (unsigned)strip->rows, GL_BLOCK, arguments,
                          table_bytes + copies * copy_bytes, context));
  if (!strip->wants_gradient) return GPULOSS_OK;
  return gl_launch_kernel((const void *)sum_short_rows,
                          (unsigned)((loss->rows + GL_BLOCK - 1) / GL_BLOCK), GL_BLOCK, arguments,
                          0, context);
}
