/* The rowwise kernel for several passes: those of a divergence, and a step's. A row is copied into
 * shared memory once, that of a cluster of blocks if need be. Each pass sums over it there, and the
 * team merges those sums for the next. A step's last pass writes the gradient. */
#ifndef GL_CUDA_ROWS_RESIDENT_ROWS_CUH
#define GL_CUDA_ROWS_RESIDENT_ROWS_CUH

#include "cuda/rows/clusters.cuh"
#include "cuda/rows/row_gradients.cuh"

enum { RESIDENT_BLOCKS = 2 };

struct Upcoming {
  Line<true> line;
  bool kept;
};

/* Calls visit(tiles, span, whole) for each of this thread's tiles. If the pass `refills`, the next
 * row takes their place. */
template <class Formula, class Visit>
GL_INLINE void pass_over_row(const gl_plan &plan, const Line<true> &line, bool visits, bool refills,
                             const Upcoming &next, Visit visit) {
  constexpr int INPUTS = Formula::INPUTS, COUNT = PLAIN_TILE<Formula>;
  if (!visits && !refills) return;
  Cursor<COUNT> cursor(plan, line);
  Filler<INPUTS, COUNT> filler(plan, next.line, next.kept);
  FOR_EACH_SLOT(plan, slot) {
    float tiles[INPUTS][COUNT];
    await_copies<1>();
    /* By now a pass that refills has sent a group of its own, for which it must not wait. */
    if (slot > plan.launch.middle_slot && !refills) await_copies<0>();
    read_slot<INPUTS>(plan, slot, tiles);
    if (refills) filler.copy(plan, slot);
    const bool whole = cursor.is_whole();
    const Span<COUNT, true> span = cursor.span(plan, line.row);
    if (visits && span.inside) visit(tiles, span, whole);
    if (refills) filler.finish(plan, slot);
    cursor.position += plan.launch.leap;
  }
  if (refills) end_copies();
}

/* One pass of sums. Returns the term, which only the first warp has, and its saved numbers. */
template <class Formula, class Pass>
GL_INLINE double sum_resident_row(const gl_plan &plan, unsigned &merges, const Line<true> &line,
                                  OpenRow<float> &row, bool is_last, const Upcoming &next) {
  constexpr int COUNT = PLAIN_TILE<Formula>;
  RunningSums<Pass, float, Pass::CANCELS> sums; /* a few tiles do not drift */
  sums.start(row);
  constexpr bool EARLY = Pass::LABEL == GL_CLASS;
  const int64_t offset = offset_of<true>(plan, plan.inputs[0], line.row);
  if (EARLY) pick<Pass>(plan, offset, sums.row);
  pass_over_row<Formula>(plan, line, row.kept, is_last, next,
                         [&](float(*tiles)[COUNT], Span<COUNT, true> span, bool whole) {
                           if (Formula::PASSES > 1)
                             pad_with_nothing<Pass::INPUTS>(tiles, span.inside);
                           sums.add_tile(tiles, span, whole || Formula::PASSES > 1,
                                         label_bit<Pass>(plan, row.label, span, 0));
                         });
  if (HAS_CLASS<Pass> && !EARLY && in_first_warp(plan)) {
    pick<Pass>(plan, offset, sums.row);
    /* This waits for the load: after the merge, another block may put a gradient in its place. */
    sums.row.state.picked = __shfl_sync(~0u, sums.row.state.picked, 0, 1 << lanes_log2(plan));
  }
  merge_team(plan, merges, sums);
  if (gridDim.y > 1 && row.kept && in_first_warp(plan))
    merge_cluster(plan, merges - 1, !is_last, sums);
  return finish_row(plan, sums, row);
}

/* Tiles cover the whole packets, and the edges are read again. */
template <class Formula>
GL_INLINE void differentiate_resident_row(const gl_plan &plan, const Line<true> &line, bool exists,
                                          const OpenRow<float> &row, float upstream,
                                          const Upcoming &next) {
  constexpr int COUNT = PLAIN_TILE<Formula>;
  pass_over_row<Formula>(
      plan, line, exists, true, next,
      [&](const float(*tiles)[COUNT], Span<COUNT, true> span, bool) {
        const unsigned at_label = label_bit<Formula>(plan, row.label, span, 0);
        span.inside &= span.inside >> within_packet(plan); /* a store tests a packet's first bit */
        const int64_t column = (int64_t)(span.column + 8) - 8; /* it may lie before the row */
        differentiate<Formula>(
            plan, row, upstream, tiles, span, at_label,
            [&](const gl_operand &target, const float *tile) {
              const int64_t index = offset_of<true>(plan, target, span.row) + column;
              store_tile_at((char *)target.data + index * target.bytes, target, span, tile);
            });
      });
  if (exists && records_rows()) write_edge_gradients<Formula>(plan, line, row, upstream);
}

GL_INLINE void prefetch(const gl_operand &operand, int64_t index) {
  asm volatile(
      "prefetch.global.L1 [%0];" ::"l"((const char *)operand.data + index * operand.bytes));
}

/* With few warps, nothing would cover the wait for this row's element or a later row's class. */
template <class Formula>
GL_INLINE void prefetch_classes(const gl_plan &plan, const Line<true> &line,
                                const OpenRow<float> &row, uint32_t later) {
  if (!HAS_CLASS<Formula> || team_lane(plan) != 0) return;
  const gl_operand &scores = plan.inputs[0];
  if (row.kept) prefetch(scores, offset_of<true>(plan, scores, line.row) + row.label);
  if (later < plan.rows)
    prefetch(plan.label, offset_of<true>(plan, plan.label, row_at<true>(plan, later)));
}

/* In float32 forward has little to compute, and memory would idle until the last pass refills. More
 * than each warp's first run crowds the L2 cache. */
template <class Formula>
GL_INLINE void prefetch_first_run(const gl_plan &plan, const Upcoming &next) {
#if __CUDA_ARCH__ >= 900
  const Cursor<PLAIN_TILE<Formula>> cursor(plan, next.line);
  if (plan.launch.alike != GPULOSS_FLOAT32 || threadIdx.x % WARP != 0 || !next.kept ||
      !cursor.ends_inside())
    return;
#pragma unroll
  for (int i = 0; i < Formula::INPUTS; i++) {
    const gl_operand &input = plan.inputs[i];
    const int64_t index =
        offset_of<true>(plan, input, next.line.row) + cursor.position - cursor.lead;
    asm volatile(
        "cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"((const float *)input.data + index),
        "r"(cursor.RUN * 4));
  }
#endif
}

template <class Formula>
static __global__ __launch_bounds__(GL_BLOCK, RESIDENT_BLOCKS) void rowwise_resident(
    const __grid_constant__ gl_plan plan, gl_sum_slot *slot) {
  const bool is_step = Formula::PASSES == 1 || plan.launch.is_step;
  const Upstream<Formula, float> upstream(plan, is_step);
  Total total = {0, 0};
  unsigned merges = 0;
  Line<true> next_line(plan, team_index(plan));
  auto next_row = open_row<Formula, float, true>(plan, next_line.row, team_index(plan) < plan.rows);
  stage_row<Formula::INPUTS, PLAIN_TILE<Formula>>(plan, next_line, next_row.kept);
  open_inbox(plan);
  FOR_EACH_ROW_OF_TEAM(true, plan, index) {
    const Line<true> line = next_line;
    OpenRow<float> row = next_row;
    const uint32_t following = index + (uint32_t)team_count(plan);
    next_line = Line<true>(plan, following);
    next_row = open_row<Formula, float, true>(plan, next_line.row, following < plan.rows);
    const Upcoming next = {next_line, next_row.kept};
    prefetch_classes<Formula>(plan, line, row, following + (uint32_t)team_count(plan));
    if (!is_step) prefetch_first_run<Formula>(plan, next);
    if constexpr (Formula::PASSES > 1) {
      sum_resident_row<Formula, typename Formula::FirstPass>(plan, merges, line, row, false, next);
      share_saved<typename Formula::FirstPass>(plan, row.kept, row.state.saved);
    }
    const double term = sum_resident_row<Formula, Formula>(plan, merges, line, row, !is_step, next);
    record_row<Formula, true>(plan, index, line.row, row, term, total);
    if (!is_step) continue;
    share_saved<Formula>(plan, row.kept, row.state.saved);
    upstream.balance(row.state);
    differentiate_resident_row<Formula>(plan, line, index < plan.rows, row, upstream.factor, next);
  }
  finish_rows(plan, slot, total);
}

/* Returns GPULOSS_UNSUPPORTED if the layout or the GPU does not allow it. */
template <class Formula>
static gpuloss_status launch_resident_rows(gl_plan plan, gl_pass pass, gl_gpu gpu,
                                           const gl_context *context) {
  const void *kernel = (const void *)rowwise_resident<Formula>;
  static gl_kernel_record record;
  int most_bytes;
  GL_TRY(gl_most_staged_bytes(kernel, &record, RESIDENT_BLOCKS, gpu, context, &most_bytes));
  gl_capacity capacity = {gpu.multiprocessors, RESIDENT_BLOCKS, 0, PLAIN_TILE<Formula>};
  GL_TRY(gl_count_clusters(kernel, &record, most_bytes, gpu, context, capacity.clusters));
  if (!gl_launch_by_resident_row(&plan, capacity, most_bytes)) return GPULOSS_UNSUPPORTED;
  plan.launch.is_step = pass == GL_STEP;
  if (plan.launch.is_step && !gl_resident_step_pays(&plan, Formula::PASSES, Formula::TRANSFORMS))
    return GPULOSS_UNSUPPORTED;
  return launch_plain_rows<Formula>(kernel, &plan, pass, gpu, context);
}

#endif
