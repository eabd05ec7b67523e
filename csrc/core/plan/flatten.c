/* Lays a pointwise plan's rows end to end. Operands whose rows follow each other then move in
 * aligned packets whatever the width, and the others are read an element at a time. */
#include "core/plan/launch.h"

/* Shorter rows leave too much of their tiles empty: of whole packets, and others. */
enum { SHORTEST_WHOLE_ROW = 32, SHORTEST_ODD_ROW = 256 };

static int64_t jump_of(const gl_plan *plan, const gl_operand *operand) {
  return operand->row_strides[0] - plan->width * operand->column_stride;
}

/* The kernels count an operand that jumps in 32 bits, and hold its raw bits in a float. */
static bool can_be_read(const gl_plan *plan, const gl_operand *operand) {
  if (jump_of(plan, operand) == 0) return true;
  const int64_t stride = operand->row_strides[0];
  return operand->bytes <= 4 && (operand->column_stride == 0 || operand->column_stride == 1) &&
         stride >= 0 && stride <= INT32_MAX / plan->rows;
}

static bool can_flatten(const gl_plan *plan, gl_pass pass) {
  if (plan->row_dims != 1 || plan->wide || plan->column_sums ||
      plan->rows * plan->width > INT32_MAX)
    return false;
  for (int i = 0; i < plan->input_count; i++) {
    if (!can_be_read(plan, &plan->inputs[i]) || jump_of(plan, &plan->gradients[i]) != 0)
      return false;
  }
  if (jump_of(plan, &plan->mask) != 0 && plan->mask.dtype != GPULOSS_UINT8) return false;
  if (jump_of(plan, &plan->output) != 0 && pass != GL_BACKWARD) return false;
  return can_be_read(plan, &plan->mask) && can_be_read(plan, &plan->output);
}

static bool is_faster_flat(const gl_plan *plan) {
  if (plan->width % GL_PACKET == 0) return plan->width < SHORTEST_WHOLE_ROW;
  const gl_operand *first = &plan->inputs[0];
  return plan->width < SHORTEST_ODD_ROW || (jump_of(plan, first) == 0 && starts_on_a_packet(first));
}

static void keep_jump(const gl_plan *plan, gl_operand *operand) {
  operand->row_strides[0] = jump_of(plan, operand);
}

void gl_flatten_if_faster(gl_plan *plan, gl_pass pass) {
  if (!can_flatten(plan, pass) || !is_faster_flat(plan)) return;
  for (int i = 0; i < plan->input_count; i++) {
    keep_jump(plan, &plan->inputs[i]);
    keep_jump(plan, &plan->gradients[i]);
  }
  keep_jump(plan, &plan->mask);
  keep_jump(plan, &plan->output);
  prepare_division(&plan->launch, (uint64_t)plan->width);
  plan->launch.flat = true;
  plan->width *= plan->rows;
  plan->rows = 1;
  plan->row_dims = 0;
}
