/* Hands each plan to the kernels of its loss. */
#include <algorithm>

#include "cuda/hopper/products.cuh"
#include "cuda/lattice/lattice.cuh"
#include "cuda/overlaps/overlaps.cuh"
#include "cuda/products/pairs.cuh"
#include "cuda/rows/rows.cuh"

#ifndef __CUDA_ARCH__
#define DECLARE_LAUNCHER(name) \
  gpuloss_status gl_cuda_##name(gl_plan *, gl_pass, const gl_context *);
GL_LOSSES(DECLARE_LAUNCHER)

static gpuloss_status launch_formula(gl_plan *plan, gl_pass pass, const gl_context *context) {
#define NAME_LAUNCHER(name) gl_cuda_##name,
  static constexpr decltype(&launch_formula) launchers[] = {GL_LOSSES(NAME_LAUNCHER)};
  return launchers[plan->formula](plan, pass, context);
}

static gpuloss_status engine(gl_plan *plan, bool backward, const gl_context *context) {
  return launch_formula(plan, backward ? GL_BACKWARD : GL_FORWARD, context);
}

static gpuloss_status step(gl_plan *plan, const gl_context *context) {
  /* Asks now, while nothing has run, for all that a later backward pass may need. */
  if (gl_summed_inputs(plan)) {
    const size_t columns = gl_column_workspace_bytes(plan);
    GL_TRY(gl_require_workspace(context, columns > 0 ? columns : GL_SUM_WORKSPACE_BYTES));
  }
  if (plan->group_sums)
    GL_TRY(gl_require_workspace(
        context, std::max<size_t>(gl_group_workspace_bytes(plan), GL_ROW_WORKSPACE_BYTES)));
  return launch_formula(plan, GL_STEP, context);
}

static constexpr gl_pair_steps pair_steps = {gl_cuda_prepare,
                                             gl_cuda_sum_columns,
                                             gl_cuda_merge_columns,
                                             gl_cuda_rank,
                                             gl_cuda_close,
                                             gl_cuda_add_partners,
                                             gl_cuda_write_gradients,
                                             gl_cuda_multiply_small,
                                             gl_cuda_multiplies_halves,
#if GL_WITH_HOPPER
                                             gl_hopper_sum_tiles,
                                             gl_hopper_rank_tiles
#endif
};

static constexpr gl_head_steps head_steps = {
    gl_cuda_list_tokens,   gl_cuda_move_rows,  gl_cuda_pick,
#if GL_WITH_HOPPER
    gl_hopper_count_pairs, gl_hopper_multiply, gl_hopper_softmax,
    gl_hopper_divergence
#endif
};

static constexpr gl_overlap_steps overlap_steps = {gl_cuda_add_up_overlaps,
                                                   gl_cuda_write_overlap_gradients};

static constexpr gl_lattice_steps lattice_steps = {&LATTICE_STEPS<float>, &LATTICE_STEPS<double>};

extern "C" const gl_backend gl_cuda_backend = {
    engine, engine,      gl_cuda_save_guess, gl_cuda_find_history, gl_cuda_count_rows,
    step,   &pair_steps, &head_steps,        &overlap_steps,       &lattice_steps};
#endif
