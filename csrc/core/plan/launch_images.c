/* The launch for images whose classes lie far apart. See across_rows.cuh. */
#include "core/plan/launch.h"

enum {
  FEW_CLASSES = 64,
  MOST_CLASSES_ACROSS = 512 /* those kernels do not compensate their sums */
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
  /* Float32 would be read twice, and has the bytes to pay for a sheet. */
  if (pass == GL_STEP && plan->inputs[0].bytes > 2) return false;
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
  prepare_row_division(plan);
  return true;
}
