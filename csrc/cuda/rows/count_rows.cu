/* Counts the kept rows, or adds their classes' weights, before a step: a mean's gradients are
 * divided by that. A thread takes a row, and reads only its mask and its class. */
#include <algorithm>

#include "cuda/rows/rows.cuh"

template <gl_label_kind KIND>
struct Labelled {
  static constexpr gl_label_kind LABEL = KIND;
};

enum { ROWS_IN_FLIGHT = 4, ROWS_PER_TURN = ROWS_IN_FLIGHT * GL_BLOCK };

template <class Formula>
static __global__ __launch_bounds__(GL_BLOCK) void count_rows(const __grid_constant__ gl_plan plan,
                                                              gl_sum_slot *slot) {
  double count = 0;
  for (int64_t first = (int64_t)blockIdx.x * ROWS_PER_TURN + threadIdx.x; first < plan.rows;
       first += gridDim.x * ROWS_PER_TURN) {
    gl_row places[ROWS_IN_FLIGHT];
    int64_t classes[ROWS_IN_FLIGHT];
#pragma unroll
    for (int i = 0; i < ROWS_IN_FLIGHT; i++) {
      places[i] = gl_split_row(&plan, min(first + i * GL_BLOCK, plan.rows - 1));
      classes[i] = class_at<Formula>(plan, gl_row_offset(&plan, &plan.label, places[i]));
    }
#pragma unroll
    for (int i = 0; i < ROWS_IN_FLIGHT; i++) {
      const int64_t index = first + i * GL_BLOCK;
      if (index >= plan.rows) break;
      const auto row = open_row<Formula, float>(plan, classes[i], is_kept<false>(plan, places[i]));
      count += count_of(plan, row);
      if (plan.reduction == GPULOSS_NONE)
        gl_store(plan.output.data, plan.output.dtype, index, row.kept);
    }
  }
  if (plan.reduction != GPULOSS_NONE) finish_count(plan, slot, count);
}

static bool follows_on(const gl_plan &plan, const gl_operand &operand) {
  return operand.row_strides[1] == operand.row_strides[0] * plan.row_sizes[0];
}

gpuloss_status gl_count_rows(const gl_plan *plan, gl_sum_slot *slot, const gl_context *context) {
  /* Of all labels, only a class that may be ignored affects the count. */
  const void *kernel = plan->ignores ? (const void *)count_rows<Labelled<GL_CLASS_OR_IGNORED>>
                                     : (const void *)count_rows<Labelled<GL_NO_LABEL>>;
  /* The classes of an image part its row axes, but not those of its labels. */
  gl_plan own = *plan;
  if (own.row_dims == 2 && follows_on(own, own.label) && follows_on(own, own.mask))
    own.row_dims = 1;
  const int64_t most = slot || plan->reduction == GPULOSS_NONE ? GL_MAX_SUMMING_BLOCKS : 1;
  const auto blocks = (unsigned)std::min<int64_t>(plan->rows / ROWS_PER_TURN + 1, most);
  void *arguments[] = {&own, &slot};
  return gl_launch_kernel(kernel, blocks, GL_BLOCK, arguments, 0, context);
}

gpuloss_status gl_cuda_count_rows(gl_plan *plan, const gl_context *context) {
  gl_gpu gpu;
  GL_TRY(gl_current_gpu(context, &gpu));
  plan->launch.blocks = plan->rows < ROWS_PER_TURN ? 1 : GL_MAX_SUMMING_BLOCKS; /* for the slot */
  gl_sum_slot *slot;
  GL_TRY(gl_find_sum_slot(plan, gpu, context, &slot));
  return gl_count_rows(plan, slot, context);
}
