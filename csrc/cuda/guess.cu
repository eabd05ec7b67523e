/* What comes before a forward pass that writes gradients: the expected upstream gradient is saved,
 * and the terms are counted, since a mean's gradients are divided by their count. */
#include <algorithm>

#include "cuda/rows.cuh"

static __global__ void save_guess(const __grid_constant__ gl_plan plan) { gl_save_guess(&plan); }

GL_INLINE void finish_count(const gl_plan &plan, gl_sum_slot *slot, double count) {
  if (blockIdx.x == 0 && threadIdx.x == 0) gl_save_guess(&plan);
  finish_sum(plan, slot, 0, count); /* the loss that this writes is replaced later */
}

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

/* Of all labels, only a class that may be ignored affects the count. */
struct Unlabelled {
  static constexpr gl_label_kind LABEL = GL_NO_LABEL;
};

template <class Formula>
static __global__ __launch_bounds__(GL_BLOCK) void count_rows(const __grid_constant__ gl_plan plan,
                                                              gl_sum_slot *slot) {
  double count = 0;
  for (int64_t index = (int64_t)blockIdx.x * GL_BLOCK + threadIdx.x; index < plan.rows;
       index += gridDim.x * GL_BLOCK) {
    const auto row = open_row<Formula, float, false>(plan, gl_split_row(&plan, index), true);
    count += count_of(plan, row);
  }
  finish_count(plan, slot, count);
}

gpuloss_status gl_cuda_save_guess(const gl_plan *plan, const gl_context *context) {
  void *arguments[] = {(void *)plan};
  return gl_launch_kernel((const void *)save_guess, 1, 1, arguments, 0, context);
}

gpuloss_status gl_prepare_step(const gl_plan *plan, gl_counted counted, gl_sum_slot *slot,
                               const gl_context *context) {
  if (!plan->counts_terms && !plan->divides_by_count) return gl_cuda_save_guess(plan, context);
  const void *kernels[] = {(const void *)count_elements, (const void *)count_rows<Unlabelled>,
                           (const void *)count_rows<nll_formula>};
  /* No more blocks than the step has, since a lone one gets no slot. */
  const int64_t needed = counted == GL_ELEMENTS ? INT32_MAX : plan->rows / GL_BLOCK + 1;
  const unsigned blocks = (unsigned)std::min<int64_t>(needed, plan->launch.blocks);
  void *arguments[] = {(void *)plan, &slot};
  return gl_launch_kernel(kernels[counted], blocks, GL_BLOCK, arguments, 0, context);
}
