/* Counts the kept elements, or adds their weights, before a step: a mean's gradients are divided by
 * that. It walks the step's own tiles, and reads only the mask and the weight. */
#include "cuda/pointwise/pointwise.cuh"

static __global__ __launch_bounds__(GL_BLOCK) void count_elements(const
                                                                  __grid_constant__ gl_plan plan,
                                                                  gl_sum_slot *slot) {
  double count = 0;
  FOR_EACH_UNIT(true, plan, unit) {
    const auto span = span_of_unit<GL_TILE, true>(plan, unit);
    const unsigned kept = kept_bits<float>(plan, span);
    float weights[GL_TILE];
    if (plan.counts_weights) {
      load_tiles<1>(plan, &plan.inputs[plan.input_count - 1], span, &weights);
      fill_except(weights, kept, 0.0f);
    }
    count += plan.counts_weights ? wide_sum_of(weights) : (double)__popc(kept);
  }
  finish_count(plan, slot, count);
}

gpuloss_status gl_count_elements(const gl_plan *plan, gl_sum_slot *slot,
                                 const gl_context *context) {
  void *arguments[] = {(void *)plan, &slot};
  return gl_launch_kernel((const void *)count_elements, plan->launch.blocks, GL_BLOCK, arguments, 0,
                          context);
}
