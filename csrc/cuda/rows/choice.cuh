/* Chooses among the rowwise kernels. One that does not suit the layout or the GPU declines, and the
 * next is tried. */
#ifndef GL_CUDA_ROWS_CHOICE_CUH
#define GL_CUDA_ROWS_CHOICE_CUH

#include "cuda/rows/across_rows.cuh"
#include "cuda/rows/group_sums.cuh"
#include "cuda/rows/register_rows.cuh"
#include "cuda/rows/resident_rows.cuh"
#include "cuda/rows/short_rows.cuh"
#include "cuda/rows/summed_rows.cuh"

/* A formula whose weight is absent, and so needs neither a tile nor arithmetic. */
template <class Formula>
struct WeightOfOne : Formula {
  static constexpr int INPUTS = Formula::INPUTS - 1, GRADIENTS = INPUTS;
  static constexpr bool WEIGHTED = false;
  using Seen = WeightOfOne<typename Formula::Seen>;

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
static gpuloss_status launch_row_kernel(gl_plan *plan, gl_pass pass, gl_gpu gpu,
                                        const gl_context *context) {
  if constexpr (Formula::LABEL == GL_NO_LABEL && Formula::WEIGHTED) {
    if (plan->input_count < Formula::INPUTS)
      return launch_row_kernel<WeightOfOne<Formula>>(plan, pass, gpu, context);
  }
  if constexpr (Formula::TAKES_IMAGES) {
    if (gl_launch_across_rows(plan, pass, {gpu.multiprocessors, ACROSS_BLOCKS}))
      return launch_plain_rows<Formula>(across_kernel<Formula>(plan, pass), plan, pass, gpu,
                                        context);
  }
  gpuloss_status status = launch_short_rows<Formula>(plan, pass, gpu, context);
  if (status != GPULOSS_UNSUPPORTED) return status;
  if (pass == GL_BACKWARD) return launch_row_gradients<Formula>(plan, gpu, context);
  if constexpr (Formula::PASSES > 1) {
    constexpr bool ARE_ALL_SOFTMAXES = Formula::FirstPass::INPUTS == Formula::INPUTS;
    if constexpr (ARE_ALL_SOFTMAXES) {
      if (pass == GL_FORWARD) status = launch_register_rows<Formula>(*plan, gpu, context);
    }
  }
  /* Without sums no row is read twice, several outputs take no step, and a fixed width is short. */
  if constexpr (Formula::SUMS > 0 && Formula::OUTPUTS == 1 && Formula::WIDTH == 0 &&
                !Formula::NEVER_STEPS) {
    if (pass == GL_STEP || (Formula::PASSES > 1 && status == GPULOSS_UNSUPPORTED))
      status = launch_resident_rows<Formula>(*plan, pass, gpu, context);
  }
  if (pass == GL_STEP || status != GPULOSS_UNSUPPORTED) return status;
  return launch_summed_rows<Formula>(plan, gpu, context);
}

template <class Formula>
static gpuloss_status launch_rows(gl_plan *plan, gl_pass pass, gl_gpu gpu,
                                  const gl_context *context) {
  if constexpr (Formula::SUMS_GRADIENTS) {
    if (plan->group_sums) {
      if (pass == GL_STEP) return GPULOSS_UNSUPPORTED;
      GL_TRY(launch_group_sums<Formula>(*plan, context));
      bool is_done = true;
      for (int i = 0; i < Formula::GRADIENTS; i++) {
        if (plan->group_sums >> i & 1) plan->gradients[i] = {};
        is_done &= plan->gradients[i].dtype == GPULOSS_ABSENT;
      }
      if (is_done) return GPULOSS_OK;
    }
  }
  return launch_row_kernel<Formula>(plan, pass, gpu, context);
}

#endif
