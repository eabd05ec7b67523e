/* The softmax down each column, for a symmetric loss. A thread takes a packet's columns in one part
 * of a strip's rows. */
#include "cuda/products/contrastive.cuh"

enum { COLUMN_THREADS = 128, ROWS_IN_FLIGHT = 8 };

template <class stored>
static __global__ void __launch_bounds__(COLUMN_THREADS, 6)
    sum_columns(const __grid_constant__ gl_pairs pairs, gl_rows rows, bool fresh) {
  using Strip = Scores<stored>;
  using real = typename Strip::real;
  using Packet = typename Strip::Packet;
  constexpr int WIDTH = Strip::WIDTH;
  const int64_t columns = pairs.sides[GL_RIGHT].padded_rows;
  const int anchors = (int)pairs.sides[GL_LEFT].rows, parts = (int)pairs.columns.parts;
  const int part = blockIdx.y, first = (blockIdx.x * COLUMN_THREADS + threadIdx.x) * WIDTH;
  if (first >= anchors) return; /* later keys have no query */
  const real scale = (real)(gl_logit_scale(&pairs) * gl_score_unit(&pairs));
  const int start = (int)rows.first, end = min(anchors, start + (int)rows.count);

  static_assert(GL_PAIR_ALIGNMENT % ROWS_IN_FLIGHT == 0, "a strip holds whole batches");
  RunningSoftmax<real> softmaxes[WIDTH];
  for (int row = start + part * ROWS_IN_FLIGHT; row < end; row += parts * ROWS_IN_FLIGHT) {
    const stored *scores = (const stored *)pairs.scores + (row - start) * columns + first;
    uint4 bits[ROWS_IN_FLIGHT];
#pragma unroll
    for (int i = 0; i < ROWS_IN_FLIGHT; i++) bits[i] = Strip::load(scores + i * columns);
    Group<float, ROWS_IN_FLIGHT> row_units = {};
    Group<float, WIDTH> column_units = {};
    if (has_units<stored>(pairs)) {
      row_units = load_group<ROWS_IN_FLIGHT>(pairs.sides[GL_LEFT].units + row);
      column_units = load_group<WIDTH>(pairs.sides[GL_RIGHT].units + first);
    }
    const bool plain =
        row + ROWS_IN_FLIGHT <= end && (first >= row + ROWS_IN_FLIGHT || first + WIDTH <= row);
#pragma unroll
    for (int column = 0; column < WIDTH; column++) {
      real logits[ROWS_IN_FLIGHT];
#pragma unroll
      for (int i = 0; i < ROWS_IN_FLIGHT; i++) {
        real score = Strip::widen(bits[i]).at[column];
        if (has_units<stored>(pairs))
          score = unmagnified(score, row_units.at[i], column_units.at[column]);
        logits[i] = rounded_product(score, scale);
      }
      if (!plain) {
#pragma unroll
        for (int i = 0; i < ROWS_IN_FLIGHT; i++) {
          const bool positive = row + i == first + column;
          if (positive) ((real *)pairs.columns.diagonal)[first + column] = logits[i];
          if (positive || row + i >= end) logits[i] = -(real)INFINITY;
        }
      }
      softmaxes[column].add(logits);
    }
  }

  real *stored_peaks = (real *)pairs.columns.partial_sums + 2 * part * columns + first;
  Packet peaks, sums;
  if (!fresh) {
    peaks = load_group<WIDTH>(stored_peaks);
    sums = load_group<WIDTH>(stored_peaks + columns);
  }
#pragma unroll
  for (int i = 0; i < WIDTH; i++) {
    RunningSoftmax<real> &own = softmaxes[i];
    if (!fresh) Contrastive<real>::merge_softmax(&own.peak, &own.sum, peaks.at[i], sums.at[i]);
    peaks.at[i] = own.peak;
    sums.at[i] = own.sum;
  }
  *(Packet *)stored_peaks = peaks;
  *(Packet *)(stored_peaks + columns) = sums;
}

gpuloss_status gl_cuda_sum_columns(const gl_pairs *pairs, gl_rows rows, bool fresh,
                                   const gl_context *context) {
  const int64_t packets = packets_in(pairs, pairs->sides[GL_LEFT].padded_rows);
  const dim3 blocks(blocks_for(packets, COLUMN_THREADS), (unsigned)pairs->columns.parts);
  void *arguments[] = {(void *)pairs, &rows, &fresh};
  return gl_launch_kernel(GL_FOR_STRIP(pairs, sum_columns), blocks, COLUMN_THREADS, arguments, 0,
                          context);
}

template <class real>
static __global__ void merge_columns(const __grid_constant__ gl_pairs pairs) {
  const int64_t columns = pairs.sides[GL_RIGHT].padded_rows;
  const int64_t column = (int64_t)blockIdx.x * COLUMN_THREADS + threadIdx.x;
  if (column >= columns) return;
  real term = 0, logsumexp = (real)INFINITY, pull = 0;
  if (gl_anchor_is_kept(&pairs, column)) {
    RunningSoftmax<real> all;
#pragma unroll 8
    for (int part = 0; part < (int)pairs.columns.parts; part++) {
      const real *peak = (const real *)pairs.columns.partial_sums + 2 * part * columns + column;
      Contrastive<real>::merge_softmax(&all.peak, &all.sum, peak[0], peak[columns]);
    }
    term = Contrastive<real>::column_term(
        all.peak, all.sum, ((const real *)pairs.columns.diagonal)[column], &logsumexp, &pull);
  }
  gl_store_column(&pairs, column, term, logsumexp, pull);
}

gpuloss_status gl_cuda_merge_columns(const gl_pairs *pairs, const gl_context *context) {
  const bool wide = pairs->real_dtype == GPULOSS_FLOAT64;
  void *arguments[] = {(void *)pairs};
  return gl_launch_kernel((const void *)(wide ? merge_columns<double> : merge_columns<float>),
                          blocks_for(pairs->sides[GL_RIGHT].padded_rows, COLUMN_THREADS),
                          COLUMN_THREADS, arguments, 0, context);
}
