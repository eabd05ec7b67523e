/* A divergence's forward kernel for rows that fit a team's registers. The next row is copied into
 * shared memory meanwhile, or the memory would idle while the team computes. */
#ifndef GL_CUDA_ROWS_REGISTER_ROWS_CUH
#define GL_CUDA_ROWS_REGISTER_ROWS_CUH

#include "cuda/rows/staging.cuh"

/* One buffer per team-wide step: each step's barrier then frees the previous step's buffer. */
template <class Formula>
struct Exchange {
  float peaks[Formula::INPUTS][WARP], totals[Formula::INPUTS][WARP], sums[Formula::SUMS][WARP];
};

/* A row whose last sums are on offer to its team. */
template <class Formula>
struct PendingRow {
  float peaks[Formula::INPUTS], totals[Formula::INPUTS], sums[Formula::SUMS];
  bool kept;

  /* With what the first pass saves. */
  __device__ __forceinline__ RowState<float> state(const gl_plan &plan) const {
    RowState<float> first = blank_state<float>(plan), second = first;
#pragma unroll
    for (int i = 0; i < Formula::INPUTS; i++) first.peak[i] = peaks[i], first.sum[i] = totals[i];
    Formula::FirstPass::template term<float>(&first, second.saved);
    return second;
  }

  __device__ __forceinline__ void record(const gl_plan &plan, uint32_t index,
                                         const Exchange<Formula> &exchange, Total &total) {
    if (team_lane(plan) >= WARP || index == UINT32_MAX) return;
    collect_from_team<ADD, Formula::SUMS>(sums, plan.launch.team_log2, exchange.sums);
    RowState<float> summed = state(plan);
#pragma unroll
    for (int i = 0; i < Formula::SUMS; i++) summed.sum[i] = sums[i];
    OpenRow<float> row = open_row<Formula, float>(plan, -1, kept);
    const double term = kept ? Formula::template term<float>(&summed, row.state.saved) : 0;
    record_row<Formula, true>(plan, index, row_at<true>(plan, index), row, term, total);
  }
};

template <class Pass, int COUNT>
GL_INLINE void sum_tiles(const float (*tiles)[COUNT], Span<COUNT, true> span,
                         const RowState<float> &state, float *sums) {
  float x[Pass::INPUTS];
#pragma unroll
  for (int i = 0; i < Pass::SUMS; i++) sums[i] = 0;
#pragma unroll
  for (int e = 0; e < COUNT; e++) {
    element_of<Pass::INPUTS>(tiles, e, x);
    Pass::template accumulate<float>(x, places_in(span, 0)(e), &state, sums);
  }
}

/* A row's last sums are collected between the next row's two barriers, which saves a third. */
template <class Formula>
static __global__ __launch_bounds__(GL_MAX_TEAM) void rowwise_in_registers(
    const __grid_constant__ gl_plan plan, gl_sum_slot *slot) {
  constexpr int INPUTS = Formula::INPUTS, COUNT = GL_ROW_TILE;
  __shared__ Exchange<Formula> exchange;
  const int team_log2 = plan.launch.team_log2;
  const auto stage = [&](uint32_t index) {
    const Line<true> line(plan, index);
    const bool kept = index < plan.rows && is_kept<true>(plan, line.row);
    if (kept) stage_row<INPUTS, COUNT>(plan, line);
    end_copies();
    return kept;
  };
  Total total = {0, 0};
  PendingRow<Formula> previous = {};
  uint32_t previous_index = UINT32_MAX;
  bool kept = stage(team_index(plan));
  FOR_EACH_ROW_OF_TEAM(true, plan, index) {
    PendingRow<Formula> row;
    row.kept = kept;
    const Line<true> line(plan, index);
    const auto span = Cursor<COUNT>(plan, line).span(plan, line.row);
    float tiles[INPUTS][COUNT];
    await_copies<0>();
    read_tiles<INPUTS>(plan, tiles);
    pad_with_nothing<INPUTS>(tiles, span.inside);
#pragma unroll
    for (int i = 0; i < INPUTS; i++) {
      row.peaks[i] = -FLT_MAX;
#pragma unroll
      for (int e = 0; e < COUNT; e++) row.peaks[i] = fmaxf(row.peaks[i], tiles[i][e]);
    }
    kept = stage(index + team_count(plan));
    combine_team<LARGEST, INPUTS>(row.peaks, team_log2, exchange.peaks);
    previous.record(plan, previous_index, exchange, total);

    RowState<float> first = blank_state<float>(plan);
#pragma unroll
    for (int i = 0; i < INPUTS; i++) first.peak[i] = row.peaks[i];
    sum_tiles<typename Formula::FirstPass>(tiles, span, first, row.totals);
    combine_team<ADD, INPUTS>(row.totals, team_log2, exchange.totals);
    /* The compiler keeps the exponentials for the second pass, which must replace the logits. */
#pragma unroll
    for (int i = 0; Formula::TAKES_LOGS && i < INPUTS; i++) asm volatile("" : "+f"(row.peaks[i]));
    sum_tiles<Formula>(tiles, span, row.state(plan), row.sums);
    offer_to_team<ADD, Formula::SUMS>(row.sums, team_log2, exchange.sums);
    previous = row, previous_index = index;
  }
  __syncthreads(); /* the last row's sums are written */
  previous.record(plan, previous_index, exchange, total);
  finish_rows<GL_MAX_TEAM>(plan, slot, total);
}

/* Returns GPULOSS_UNSUPPORTED if the layout or the GPU does not allow it. */
template <class Formula>
static gpuloss_status launch_register_rows(gl_plan plan, gl_gpu gpu, const gl_context *context) {
  const void *kernel = (const void *)rowwise_in_registers<Formula>;
  static gl_kernel_record record;
  int most_bytes;
  GL_TRY(gl_most_staged_bytes(kernel, &record, gpu, context, &most_bytes));
  if (!gl_launch_by_register_row(&plan, gpu.multiprocessors, most_bytes))
    return GPULOSS_UNSUPPORTED;
  return launch_plain_rows<Formula>(kernel, &plan, GL_FORWARD, gpu, context);
}

#endif
