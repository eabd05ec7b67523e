/* Launches for many short rows, such as the pixels of images. */
#include "core/plan/launch.h"

enum {
  FEW_CLASSES = 64,
  MOST_CLASSES_ACROSS = 512, /* those kernels do not compensate their sums */
  NARROW_WAVES = 8,          /* of blocks, between the cost of setting up and writes out of order */
  CONFLICTING_WIDTH = 16     /* its multiples put most lanes' rows in one bank of shared memory */
};

static bool is_packable_across(const gl_plan *plan, const gl_operand *operand) {
  if (operand->row_strides[0] != 1 || !gl_is_floating(operand->dtype)) return false;
  for (int axis = 1; axis < plan->row_dims; axis++) {
    if (operand->row_strides[axis] % GL_PACKET != 0) return false;
  }
  return operand->column_stride % GL_PACKET == 0 && operand->column_stride > 0 &&
         operand->column_stride <= INT32_MAX / 2 && starts_on_a_packet(operand);
}

bool gl_launch_across_rows(gl_plan *plan, gl_pass pass, gl_capacity capacity) {
  if (plan->wide || plan->width > MOST_CLASSES_ACROSS || plan->row_sizes[0] % GL_PACKET != 0 ||
      !is_packable_across(plan, &plan->inputs[0]))
    return false;
  /* A thread takes its rows' classes in turn, so many classes need many rows to fill the GPU. */
  if (plan->width > FEW_CLASSES && plan->rows < (int64_t)MANY_ROWS * GL_PACKET) return false;
  for (int i = 0; i < plan->input_count; i++) {
    const gl_operand *input = &plan->inputs[i], *gradient = &plan->gradients[i];
    if (input->row_strides[0] != 0 && !is_packable_across(plan, input)) return false;
    if (gradient->dtype != GPULOSS_ABSENT && !is_packable_across(plan, gradient)) return false;
  }
  plan->launch = (gl_launch){.plain = true};
  set_blocks(plan, plan->rows / GL_PACKET,
             pass == GL_BACKWARD ? INT32_MAX : resident_blocks(plan, capacity));
  return true;
}

bool gl_hold_classes(gl_plan *plan, gl_pass pass) {
  const gl_operand *input = &plan->inputs[0];
  if (input->bytes != 2 || plan->width == 0 || plan->width > GL_MOST_HELD_CLASSES ||
      plan->row_dims > 2 || plan->rows > PLAIN_UNITS ||
      (pass != GL_FORWARD && plan->gradients[0].dtype != input->dtype))
    return false;
  gl_prepare_row_division(plan);
  return true;
}

static bool is_one_run(const gl_plan *plan, const gl_operand *operand) {
  return operand->column_stride == 1 && operand->row_strides[0] == plan->width &&
         gl_is_floating(operand->dtype) && starts_on_a_packet(operand);
}

bool gl_launch_narrow_rows(gl_plan *plan, gl_pass pass, gl_capacity capacity) {
  if (plan->wide || plan->row_dims != 1 || plan->rows < MANY_ROWS || plan->rows > PLAIN_UNITS ||
      plan->width > GL_ROW_TILE || plan->width % CONFLICTING_WIDTH == 0 ||
      !is_one_run(plan, &plan->inputs[0]) ||
      (pass != GL_FORWARD && !is_one_run(plan, &plan->gradients[0])))
    return false;
  const int64_t chunks = GL_ROW_TILE / plan->width;
  plan->launch = (gl_launch){.chunks = chunks, .team_log2 = WARP_LOG2, .plain = true};
  set_blocks(plan, divide_up(plan->rows, chunks << WARP_LOG2),
             resident_blocks(plan, capacity) * (pass == GL_BACKWARD ? NARROW_WAVES : 1));
  return true;
}
