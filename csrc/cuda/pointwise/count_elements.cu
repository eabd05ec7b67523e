/* Counts the kept elements, or adds their weights, before a step: a mean's gradients are divided by
 * that. It walks the step's own tiles, and reads only the mask and the weight. */
#include "cuda/device/sums.cuh"
#include "cuda/pointwise/count_elements.cuh"
#include "cuda/pointwise/operands.cuh"

template <class real, int COUNT, bool PLAIN>
static __global__ __launch_bounds__(GL_BLOCK) void count_elements(const
                                                                  __grid_constant__ gl_plan plan,
                                                                  gl_sum_slot *slot) {
  double count = 0;
  FOR_EACH_UNIT(PLAIN, plan, unit) {
    const auto span = span_at<COUNT, PLAIN>(plan, unit);
    const unsigned kept = kept_elements<real>(plan, span);
    real weights[COUNT];
    if (plan.counts_weights) {
      load_operands<1>(plan, &plan.inputs[plan.input_count - 1], span, &weights);
      fill_except(weights, kept, (real)0);
    }
    count += plan.counts_weights ? wide_sum_of(weights) : (double)__popc(kept);
  }
  finish_count(plan, slot, count);
}

template <int FLOATS>
gpuloss_status gl_count_elements(const gl_plan *plan, gl_sum_slot *slot,
                                 const gl_context *context) {
  const auto narrow = plan->launch.plain ? count_elements<float, FLOATS, true>
                                         : count_elements<float, FLOATS, false>;
  const auto kernel = plan->wide ? count_elements<double, GL_PACKET, false> : narrow;
  void *arguments[] = {(void *)plan, &slot};
  return gl_launch_kernel((const void *)kernel, plan->launch.blocks, GL_BLOCK, arguments, 0,
                          context);
}

template gpuloss_status gl_count_elements<GL_TILE>(const gl_plan *, gl_sum_slot *,
                                                   const gl_context *);
template gpuloss_status gl_count_elements<GL_TILE / 2>(const gl_plan *, gl_sum_slot *,
                                                       const gl_context *);
