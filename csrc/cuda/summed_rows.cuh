/* Rowwise losses that need one pass. A team of threads reads a row a chunk at a time, and merges
 * its sums once at the end. */
#ifndef GL_CUDA_SUMMED_ROWS_CUH
#define GL_CUDA_SUMMED_ROWS_CUH

#include "cuda/across_rows.cuh"
#include "cuda/narrow_rows.cuh"
#include "cuda/row_gradients.cuh"

template <class Formula, bool PLAIN>
constexpr int SUMMING_BLOCKS = !PLAIN                ? 2
                               : Formula::INPUTS < 3 ? 4
                                                     : 3;

template <bool PLAIN, class Formula, class real>
GL_INLINE void sum_own_share(const gl_plan &plan, gl_row place, RunningSums<Formula, real> &sums) {
  constexpr int COUNT = TILE_OF<Formula, real, PLAIN>;
  const Index<PLAIN> whole_chunks = plan.width / COUNT >> plan.launch.team_log2;
  for (Index<PLAIN> chunk = 0; chunk < (Index<PLAIN>)plan.launch.chunks; chunk++) {
    const auto span = span_of<COUNT, PLAIN>(plan, place, chunk);
    const unsigned at_label = label_bit<Formula, COUNT, PLAIN>(plan, sums.row.label, chunk);
    real tiles[Formula::INPUTS][COUNT];
    load_tiles<Formula::INPUTS>(plan, plan.inputs, span, tiles);
    if (PLAIN && chunk < whole_chunks) {
      sums.add(tiles, WHOLE<COUNT>, at_label);
    } else {
      sums.add(tiles, opaque(span.inside), at_label);
    }
  }
}

/* Each of the two steps has a buffer, which the other step's barrier frees for the next row. */
template <class Formula, class real>
GL_INLINE void merge_team(const gl_plan &plan, RunningSums<Formula, real> &sums) {
  __shared__ real peak_exchange[Formula::PEAKS + 1][WARP];
  __shared__ std::conditional_t<Formula::CANCELS, double, real> sum_exchange[Formula::SUMS][WARP];
  const int team_log2 = plan.launch.team_log2;
  if (team_log2 == 0 && !Formula::CANCELS) return;
  real peak[GL_MAX_SUMS] = {};
#pragma unroll
  for (int i = 0; i < Formula::PEAKS; i++) peak[i] = sums.row.state.peak[i];
  combine_team<LARGEST, Formula::PEAKS>(peak, team_log2, peak_exchange);
  sums.raise_peaks(peak);
  RowState<real> &state = sums.row.state;
  if constexpr (Formula::CANCELS) {
#pragma unroll
    for (int i = 0; i < Formula::SUMS; i++)
      state.wide_sum[i] = (double)state.sum[i] - sums.excess[i];
    combine_team<ADD, Formula::SUMS>(state.wide_sum, team_log2, sum_exchange);
  } else {
    combine_team<ADD, Formula::SUMS>(state.sum, team_log2, sum_exchange);
  }
}

template <class Formula, class real, bool PLAIN>
static __global__ __launch_bounds__(GL_BLOCK, (SUMMING_BLOCKS<Formula, PLAIN>)) void rowwise_summed(
    const __grid_constant__ gl_plan plan, gl_sum_slot *slot) {
  Total total = {0, 0};
  FOR_EACH_ROW_OF_TEAM(plan, index) {
    const gl_row place = row_at<PLAIN>(plan, index);
    RunningSums<Formula, real> sums;
    sums.start(open_row<Formula, real, PLAIN>(plan, place, index < plan.rows));
    /* Where only the term needs the class's element, it waits until the cache has it. */
    constexpr bool EARLY = Formula::LABEL == GL_CLASS;
    if (EARLY) pick<Formula>(plan, offset_of<PLAIN>(plan, plan.inputs[0], place), sums.row);
    if constexpr (Formula::SUMS > 0) {
      if (sums.row.kept) sum_own_share<PLAIN>(plan, place, sums);
    }
    if (!EARLY) pick<Formula>(plan, offset_of<PLAIN>(plan, plan.inputs[0], place), sums.row);
    if constexpr (Formula::SUMS > 0) merge_team(plan, sums);
    if (team_lane(plan) != 0 || index >= plan.rows) continue;
    real saved[GL_MAX_SAVED] = {};
    record_term<PLAIN>(plan, place, sums.finish(saved), sums.count(plan), total);
    write_saved<Formula::SAVED>(plan, index, saved);
  }
  finish_rows(plan, slot, total);
}

/* A formula whose weight is absent, and so needs neither a tile nor arithmetic. */
template <class Formula>
struct WeightOfOne : Formula {
  static constexpr int INPUTS = Formula::INPUTS - 1, GRADIENTS = INPUTS;
  static constexpr bool WEIGHTED = false;

  template <class real>
  struct Element {
    real at[INPUTS + 1];

    __device__ __forceinline__ explicit Element(const real *x) {
#pragma unroll
      for (int i = 0; i < INPUTS; i++) at[i] = x[i];
      at[INPUTS] = 1;
    }
  };

  template <class real, class... Rest>
  GL_INLINE void peaks(const real *x, Rest... rest) {
    Formula::template peaks<real>(Element<real>(x).at, rest...);
  }
  template <class real, class... Rest>
  GL_INLINE void accumulate(const real *x, Rest... rest) {
    Formula::template accumulate<real>(Element<real>(x).at, rest...);
  }
  template <class real, class... Rest>
  GL_INLINE real derivative(int input, const real *x, Rest... rest) {
    return Formula::template derivative<real>(input, Element<real>(x).at, rest...);
  }
};

template <class Formula>
static gpuloss_status launch(Summed, gl_plan *plan, bool backward, gl_gpu gpu,
                             const gl_context *context) {
  if constexpr (Formula::LABEL == GL_NO_LABEL && Formula::WEIGHTED) {
    if (plan->input_count < Formula::INPUTS)
      return launch<WeightOfOne<Formula>>(Summed{}, plan, backward, gpu, context);
  }
  if constexpr (TAKES_IMAGES<Formula>) {
    const gl_capacity capacity = {gpu.multiprocessors, ACROSS_BLOCKS};
    if ((backward || Formula::SUMS > 0) && gl_launch_across_rows(plan, backward, capacity))
      return launch_across_rows<Formula>(plan, backward, gpu, context);
  }
  if constexpr (Formula::LABEL == GL_CLASS_OR_IGNORED) {
    const gl_capacity capacity = {gpu.multiprocessors, NARROW_BLOCKS};
    if ((backward || Formula::SUMS > 0) && gl_launch_narrow_rows(plan, backward, capacity))
      return launch_narrow_rows<Formula>(plan, backward, gpu, context);
  }
  if (backward) return launch_row_gradients<Formula>(plan, gpu, context);
  static const gl_variants kernels = GL_VARIANTS(rowwise_summed, Formula);
  const gl_capacity capacity = {gpu.multiprocessors, SUMMING_BLOCKS<Formula, true>,
                                SUMMING_BLOCKS<Formula, false>, PLAIN_TILE<Formula>};
  (Formula::SUMS > 0 ? gl_launch_by_row : gl_launch_by_thread)(plan, capacity);
  return gl_launch_forward(&kernels, plan, gpu, 0, context);
}

#endif
