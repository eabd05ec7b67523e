/* The rowwise engine's usual forward kernel. A team of threads reads a row a chunk at a time, and
 * merges its sums at the end.
 *
 * Where rows are too few to fill the GPU, several blocks take a part of each. No block waits for
 * another: each pass is a launch that leaves the parts' sums in the workspace, and in a last one a
 * warp merges them. */
#ifndef GL_CUDA_ROWS_SUMMED_ROWS_CUH
#define GL_CUDA_ROWS_SUMMED_ROWS_CUH

#include "cuda/rows/lines.cuh"
#include "cuda/rows/merging.cuh"

template <int COUNT, bool PLAIN, class Formula, class real>
GL_INLINE void sum_own_share(const gl_plan &plan, const Line<PLAIN> &line,
                             RunningSums<Formula, real> &sums) {
  for (Index<PLAIN> chunk = own_part(); chunk < (Index<PLAIN>)plan.launch.chunks;
       chunk += gridDim.y) {
    const auto span = line.template span<COUNT>(plan, chunk);
    const unsigned at_label = label_bit<Formula>(plan, sums.row.label, span, chunk);
    real tiles[Formula::INPUTS][COUNT];
    load_tiles<Formula::INPUTS, SHIFTS<Formula> ? 1 : Formula::INPUTS>(plan, plan.inputs, span,
                                                                       tiles);
    sums.add_tile(tiles, span, PLAIN && line.template is_whole<COUNT>(plan, chunk), at_label);
  }
  if (!records_rows()) return;
  line.for_each_edge(plan, [&](uint32_t column) {
    real edge[Formula::INPUTS][1];
    load_edge<Formula>(plan, line.row, column, edge);
    sums.add_tile(edge, Span<1, PLAIN>{line.row, column, 1, 1, 1}, true, column == sums.row.label);
  });
}

GL_INLINE bool leaves_parts() { return gridDim.y > 1; }

/* Pass number `pass`. Returns the term, which only the first warp has, and its saved numbers. */
template <class Formula, bool PLAIN, int COUNT, class real>
GL_INLINE double sum_row(const gl_plan &plan, char *all_parts, unsigned pass, unsigned &merges,
                         Index<PLAIN> index, OpenRow<real> &row) {
  using Part = Partial<Formula, real>;
  static_assert(Formula::PASSES * sizeof(Part) <= GL_ROW_PART_BYTES, "a part has too little room");
  RunningSums<Formula, real> sums;
  sums.start(row);
  /* Where only the term needs the class's element, it waits until the cache has it. */
  constexpr bool EARLY = Formula::LABEL == GL_CLASS;
  const Line<PLAIN> line(plan, index);
  if (EARLY) pick<Formula>(plan, offset_of<PLAIN>(plan, plan.inputs[0], line.row), sums.row);
  const bool was_summed = pass < plan.launch.summed_passes;
  if constexpr (Formula::SUMS > 0) {
    if (row.kept && !was_summed) sum_own_share<COUNT>(plan, line, sums);
  }
  if (!EARLY) pick<Formula>(plan, offset_of<PLAIN>(plan, plan.inputs[0], line.row), sums.row);
  if constexpr (Formula::SUMS > 0) {
    const auto parts_of_row = [&](uint32_t count) {
      const uint32_t before = (uint32_t)index * count * GL_ROW_PART_BYTES;
      return (Part *)(all_parts + before + pass * count * (GL_ROW_PART_BYTES / 2));
    };
    if (!was_summed) {
      merge_team(plan, merges, sums);
      if (leaves_parts() && threadIdx.x == 0) parts_of_row(gridDim.y)[own_part()].take(sums);
    } else if (row.kept && in_first_warp(plan)) {
      merge_parts(parts_of_row(plan.launch.summed_parts), plan.launch.summed_parts, sums);
    }
  }
  return finish_row(plan, sums, row);
}

/* A divergence that cannot stay resident is read twice. */
template <class Formula, class real, bool PLAIN>
static __global__ __launch_bounds__(GL_BLOCK, (ROW_BLOCKS<Formula, PLAIN>)) void rowwise_summed(
    const __grid_constant__ gl_plan plan, gl_sum_slot *slot, char *parts) {
  constexpr int COUNT = TILE_OF<Formula, real, PLAIN>;
  Total total = {0, 0};
  unsigned merges = 0;
  FOR_EACH_ROW_OF_TEAM(PLAIN, plan, index) {
    auto row = open_row<Formula, real, PLAIN>(plan, row_at<PLAIN>(plan, index), index < plan.rows);
    if constexpr (Formula::PASSES > 1) {
      sum_row<typename Formula::FirstPass, PLAIN, COUNT>(plan, parts, 0, merges, index, row);
      if (leaves_parts() && plan.launch.summed_passes == 0) continue;
      share_saved<typename Formula::FirstPass>(plan, row.kept, row.state.saved);
    }
    const double term =
        sum_row<Formula, PLAIN, COUNT>(plan, parts, Formula::PASSES - 1, merges, index, row);
    if (leaves_parts()) continue;
    record_row<Formula, PLAIN>(plan, index, row_at<PLAIN>(plan, opaque(index)), row, term, total);
  }
  if (!leaves_parts()) finish_rows(plan, slot, total);
}

template <class Formula>
static gpuloss_status launch_summed_rows(gl_plan *plan, gl_gpu gpu, const gl_context *context) {
  static const gl_variants kernels =
      GL_VARIANTS(rowwise_summed, Formula, typename General<Formula>::Type);
  const gl_capacity capacity = {gpu.multiprocessors, ROW_BLOCKS<Formula, true>,
                                ROW_BLOCKS<Formula, false>, PLAIN_TILE<Formula>, SHIFTS<Formula>};
  if (Formula::SUMS > 0) {
    gl_launch_by_row(plan, capacity);
  } else {
    gl_launch_by_thread(plan, capacity);
  }
  if (plan->launch.parts > 1) GL_TRY(gl_launch_parts(&kernels, plan, Formula::PASSES, context));
  return gl_launch_summing(&kernels, plan, gpu, context);
}

#endif
