/* The rowwise engine. Forward gives each row to a team of threads, which keeps it in registers if
 * it fits and otherwise reads it twice. Backward needs only the row's saved statistics. */
#include "cuda/row_statistics.cuh"
#include "cuda/staging.cuh"

template <bool PLAIN>
GL_INLINE double load_per_row(const gl_plan &plan, const gl_operand &operand, gl_row row) {
  return gl_load(operand.data, operand.dtype, offset_of<PLAIN>(plan, operand, row));
}

template <bool PLAIN>
GL_INLINE bool is_kept(const gl_plan &plan, gl_row row) {
  return plan.mask.dtype == GPULOSS_ABSENT || load_per_row<PLAIN>(plan, plan.mask, row) != 0;
}

struct Total {
  double sum, kept;
};

template <bool PLAIN, class Formula, class real>
GL_INLINE void record_row(const gl_plan &plan, int64_t index, bool kept,
                          Statistics<Formula, real> &statistics, Total &total) {
  if (team_lane(plan) != 0 || index >= plan.rows) return;
  const double term =
      kept ? (double)Formula::template term<real>(statistics.sums, Parameters<real>(plan).at) : 0;
  total.sum += term;
  total.kept += kept;
  if (plan.reduction == GPULOSS_NONE)
    gl_store(plan.output.data, plan.output.dtype,
             offset_of<PLAIN>(plan, plan.output, row_at<PLAIN>(plan, index)), term);
  if (!plan.row_statistics) return;
#pragma unroll
  for (int i = 0; i < statistics.COUNT; i++)
    ((real *)plan.row_statistics)[index * statistics.COUNT + i] = kept ? statistics.at(i) : 0;
}

/* A block takes as many rows at a time as it has teams. All its threads loop alike, so that they
 * meet every barrier; a team past the last row idles. */
GL_INLINE int64_t first_row_of_block(const gl_plan &plan) {
  return (int64_t)blockIdx.x * (blockDim.x >> plan.launch.team_log2);
}
GL_INLINE int team_in_block(const gl_plan &plan) {
  return (int)threadIdx.x >> plan.launch.team_log2;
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
  for (int64_t first = first_row_of_block(plan); first < plan.rows; first += step, index += step) {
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
  if (plan.reduction != GPULOSS_NONE) finish_sum(plan, slot, total.sum, total.kept);
}

template <class Formula, class real, bool PLAIN>
static __global__ __launch_bounds__(GL_MAX_TEAM) void rowwise_streamed(
    const __grid_constant__ gl_plan plan, gl_sum_slot *slot) {
  __shared__ Exchange<Formula, real> exchange;
  Total total = {0, 0};
  for (int64_t first = first_row_of_block(plan); first < plan.rows; first += team_count(plan)) {
    const int64_t index = first + team_in_block(plan);
    const bool kept = exists_and_is_kept<PLAIN>(plan, index);
    Statistics<Formula, real> statistics;
    measure_streamed_row<PLAIN>(plan, row_at<PLAIN>(plan, index), kept, statistics, exchange);
    record_row<PLAIN>(plan, index, kept, statistics, total);
  }
  if (plan.reduction != GPULOSS_NONE) finish_sum(plan, slot, total.sum, total.kept);
}

template <class Formula, class real, bool PLAIN>
static __global__ __launch_bounds__(GL_BLOCK, PLAIN ? 4 : 2) void rowwise_backward(
    const __grid_constant__ gl_plan plan) {
  const Parameters<real> parameters(plan);
  const bool reduced = plan.reduction != GPULOSS_NONE;
  const real reduced_upstream = reduced ? (real)gl_reduced_upstream(&plan) : 0;
  FOR_EACH_UNIT(PLAIN, plan, index) {
    const auto unit = unit_at<PLAIN>(plan, index);
    const gl_row row = row_at<PLAIN>(plan, unit.row);
    const bool kept = is_kept<PLAIN>(plan, row);
    const real upstream =
        reduced ? reduced_upstream : (real)load_per_row<PLAIN>(plan, plan.output, row);
    Statistics<Formula, real> statistics;
#pragma unroll
    for (int i = 0; i < statistics.COUNT; i++)
      statistics.at(i) =
          __ldg((const real *)plan.row_statistics + (int64_t)unit.row * statistics.COUNT + i);
    real tiles[Formula::INPUTS][TILE<real>];
    load_probabilities(plan, span_if<TILE<real>, PLAIN>(kept, plan, row, unit.chunk), statistics,
                       tiles);
#pragma unroll
    for (int input = 0; input < Formula::INPUTS; input++) {
      if (plan.gradients[input].dtype == GPULOSS_ABSENT) continue;
      real gradient[TILE<real>], x[Formula::INPUTS];
#pragma unroll
      for (int e = 0; e < TILE<real>; e++) {
        element_of<Formula::INPUTS>(tiles, e, x);
        const real slope =
            Formula::template derivative<real>(input, x, parameters.at, statistics.sums);
        gradient[e] = upstream * slope;
      }
      fill_except(gradient, kept ? WHOLE<TILE<real>> : 0, (real)0);
      store_tile(plan, plan.gradients[input], span_of<TILE<real>, PLAIN>(plan, row, unit.chunk),
                 gradient);
    }
  }
}

struct Kernels {
  gl_variants resident, streamed, backward;
};

#define KERNELS(name, ...)                                                                       \
  {GL_VARIANTS(rowwise_resident, name##_formula), GL_VARIANTS(rowwise_streamed, name##_formula), \
   GL_VARIANTS(rowwise_backward, name##_formula)},
static const Kernels kernels[] = {GL_ROWWISE_LOSSES(KERNELS)};

gpuloss_status gl_cuda_rowwise(gl_plan *plan, bool backward, const gl_context *context) {
  const Kernels *choice = &kernels[plan->formula];
  gl_gpu gpu;
  gl_sum_slot *slot = nullptr;
  GL_TRY(gl_current_gpu(context, &gpu));
  if (backward) {
    gl_launch_by_chunk(plan, true, gpu.multiprocessors);
    return gl_launch_plan(&choice->backward, plan, slot, 0, context);
  }
  gl_launch_by_row(plan, gpu.multiprocessors);
  GL_TRY(gl_find_sum_slot(plan, gpu, context, &slot));
  if (plan->launch.chunks > 1) return gl_launch_plan(&choice->streamed, plan, slot, 0, context);
  size_t staging_bytes = 0;
  GL_TRY(plan_staging(choice->resident.plain, gpu, context, plan, &staging_bytes));
  return gl_launch_plan(&choice->resident, plan, slot, staging_bytes, context);
}
