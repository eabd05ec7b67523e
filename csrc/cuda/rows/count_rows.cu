/* Counts the kept rows, or adds their classes' weights, before a step: a mean's gradients are
 * divided by that. A thread takes a row, and reads only its mask and its class. */
#include <algorithm>

#include "cuda/rows/rows.cuh"

template <gl_label_kind KIND>
struct Labelled {
  static constexpr gl_label_kind LABEL = KIND;
};

template <class Formula>
static __global__ __launch_bounds__(GL_BLOCK) void count_rows(const __grid_constant__ gl_plan plan,
                                                              gl_sum_slot *slot) {
  double count = 0;
  for (int64_t index = (int64_t)blockIdx.x * GL_BLOCK + threadIdx.x; index < plan.rows;
       index += gridDim.x * GL_BLOCK) {
    const auto row = open_row<Formula, float, false>(plan, gl_split_row(&plan, index), true);
    count += count_of(plan, row);
    if (plan.reduction == GPULOSS_NONE)
      gl_store(plan.output.data, plan.output.dtype, index, row.kept);
  }
  if (plan.reduction != GPULOSS_NONE) finish_count(plan, slot, count);
}

gpuloss_status gl_count_rows(const gl_plan *plan, gl_sum_slot *slot, const gl_context *context) {
  /* Of all labels, only a class that may be ignored affects the count. */
  const void *kernel = plan->ignores ? (const void *)count_rows<Labelled<GL_CLASS_OR_IGNORED>>
                                     : (const void *)count_rows<Labelled<GL_NO_LABEL>>;
  /* No more blocks than the step has, since a lone one gets no slot. */
  const auto blocks = (unsigned)std::min<int64_t>(plan->rows / GL_BLOCK + 1, plan->launch.blocks);
  void *arguments[] = {(void *)plan, &slot};
  return gl_launch_kernel(kernel, blocks, GL_BLOCK, arguments, 0, context);
}

gpuloss_status gl_cuda_count_rows(gl_plan *plan, const gl_context *context) {
  gl_gpu gpu;
  GL_TRY(gl_current_gpu(context, &gpu));
  plan->launch.blocks = (uint32_t)std::min<int64_t>(plan->rows / GL_BLOCK + 1, GL_MAX_PARTIAL_SUMS);
  gl_sum_slot *slot;
  GL_TRY(gl_find_sum_slot(plan, gpu, context, &slot));
  return gl_count_rows(plan, slot, context);
}
