/* Rowwise losses of softmaxes, which need two passes. A team of threads keeps a row in registers if
 * it fits, and otherwise reads it twice. */
#ifndef GL_CUDA_SOFTMAX_ROWS_CUH
#define GL_CUDA_SOFTMAX_ROWS_CUH

#include "cuda/row_gradients.cuh"
#include "cuda/staging.cuh"

template <bool PLAIN, class Formula, class real>
GL_INLINE void record_row(const gl_plan &plan, int64_t index, bool kept,
                          const Statistics<Formula, real> &statistics, Total &total) {
  if (team_lane(plan) != 0 || index >= plan.rows) return;
  constexpr int COUNT = 2 * Formula::SOFTMAXES + Formula::SAVED;
  RowState<real> state = blank_state<real>(plan);
  real numbers[COUNT];
#pragma unroll
  for (int i = 0; i < Formula::SUMS; i++) state.sum[i] = statistics.sums[i];
#pragma unroll
  for (int i = 0; i < Formula::SOFTMAXES; i++)
    numbers[2 * i] = statistics.largest[i], numbers[2 * i + 1] = statistics.inverse[i];
  const double term = Formula::template term<real>(&state, numbers + 2 * Formula::SOFTMAXES);
  record_term<PLAIN>(plan, row_at<PLAIN>(plan, index), kept ? term : 0, kept, total);
#pragma unroll
  for (int i = 0; i < COUNT; i++) numbers[i] = kept ? numbers[i] : 0;
  write_saved<COUNT>(plan, index, numbers);
}

template <bool PLAIN>
GL_INLINE bool exists_and_is_kept(const gl_plan &plan, int64_t index) {
  return index < plan.rows && is_kept<PLAIN>(plan, row_at<PLAIN>(plan, index));
}

template <bool PLAIN, class Formula, class real>
GL_INLINE void collect_and_record_row(const gl_plan &plan, int64_t index, bool kept,
                                      Statistics<Formula, real> &statistics,
                                      const Exchange<Formula, real> &exchange, Total &total) {
  if (index < 0 || team_lane(plan) >= WARP) return;
  collect_from_team<ADD, Formula::SUMS>(statistics.sums, plan.launch.team_log2, exchange.sums);
  record_row<PLAIN>(plan, index, kept, statistics, total);
}

/* Registers hold one row. The PLAIN kernel copies the next into shared memory meanwhile, or the
 * memory would idle while the team computes. A row's sums are collected between the next row's two
 * barriers, which saves a third. */
template <class Formula, class real, bool PLAIN>
static __global__ __launch_bounds__(GL_MAX_TEAM) void rowwise_resident(
    const __grid_constant__ gl_plan plan, gl_sum_slot *slot) {
  __shared__ Exchange<Formula, real> exchange;
  Total total = {0, 0};
  const int64_t step = team_count(plan);
  int64_t index = team_index(plan);
  bool kept = exists_and_is_kept<PLAIN>(plan, index), previous_kept = false;
  Statistics<Formula, real> previous = {};
  auto span = span_of<ROW_TILE<real>, PLAIN>(plan, row_at<PLAIN>(plan, index), 0);
  if constexpr (PLAIN) {
    if (kept) stage_tiles<Formula::INPUTS>(plan, span);
  }
  for (; block_has_rows(plan, index); index += step) {
    const bool next_kept = exists_and_is_kept<PLAIN>(plan, index + step);
    Statistics<Formula, real> statistics;
    real tiles[Formula::INPUTS][ROW_TILE<real>];
    if constexpr (PLAIN) {
      load_staged_tiles<Formula::INPUTS>(plan, tiles);
    } else {
      load_tiles<Formula::INPUTS>(
          plan, plan.inputs,
          span_if<ROW_TILE<real>, PLAIN>(kept, plan, row_at<PLAIN>(plan, index), 0), tiles);
    }
#pragma unroll
    for (int i = 0; i < Formula::SOFTMAXES; i++)
      statistics.largest[i] = largest_inside(tiles[i], span.inside);
    combine_team<LARGEST, Formula::SOFTMAXES>(statistics.largest, plan.launch.team_log2,
                                              exchange.largest);
    if constexpr (PLAIN) {
      span.row = row_at<PLAIN>(plan, index + step);
      if (next_kept) stage_tiles<Formula::INPUTS>(plan, span);
    }
    collect_and_record_row<PLAIN>(plan, index - step, previous_kept, previous, exchange, total);
    measure_resident_row(plan, tiles, span.inside, statistics, exchange);
    previous = statistics, previous_kept = kept, kept = next_kept;
  }
  __syncthreads(); /* the last row's sums are written */
  collect_and_record_row<PLAIN>(plan, index - step, previous_kept, previous, exchange, total);
  finish_rows(plan, slot, total);
}

template <class Formula, class real, bool PLAIN>
static __global__ __launch_bounds__(GL_MAX_TEAM) void rowwise_streamed(
    const __grid_constant__ gl_plan plan, gl_sum_slot *slot) {
  __shared__ Exchange<Formula, real> exchange;
  Total total = {0, 0};
  FOR_EACH_ROW_OF_TEAM(plan, index) {
    const bool kept = exists_and_is_kept<PLAIN>(plan, index);
    Statistics<Formula, real> statistics;
    measure_streamed_row<PLAIN>(plan, row_at<PLAIN>(plan, index), kept, statistics, exchange);
    record_row<PLAIN>(plan, index, kept, statistics, total);
  }
  finish_rows(plan, slot, total);
}

template <class Formula>
static gpuloss_status launch(OfSoftmaxes, gl_plan *plan, bool backward, gl_gpu gpu,
                             const gl_context *context) {
  static const gl_variants resident = GL_VARIANTS(rowwise_resident, Formula),
                           streamed = GL_VARIANTS(rowwise_streamed, Formula);
  if (backward) return launch_row_gradients<Formula>(plan, gpu, context);
  gl_launch_by_resident_row(plan, gpu.multiprocessors);
  if (plan->launch.chunks > 1) return gl_launch_forward(&streamed, plan, gpu, 0, context);
  size_t staging_bytes = 0;
  GL_TRY(plan_staging(resident.plain, gpu, context, plan, &staging_bytes));
  return gl_launch_forward(&resident, plan, gpu, staging_bytes, context);
}

#endif
