/* Chooses the instance of a kernel, by whether the operands can move in packets. */
#include "core/plan/launch.h"

/* Rows whose head and tail would be too much of the work, with packets of four and of eight. */
enum { SHORTEST_RAGGED = 16, SHORTEST_RAGGED_EIGHTS = 1024 };

/* Of an input whose elements are gathered, with offsets of 32 bits. */
enum { WIDEST_STRIDE = 64 };

static bool is_packable(const gl_plan *plan, const gl_operand *operand) {
  if (operand->column_stride != 1 || operand->bytes > 4) return false;
  if (plan->launch.flat && operand->row_strides[0] != 0) return false;
  for (int axis = 0; axis < plan->row_dims; axis++) {
    if (operand->row_strides[axis] % GL_PACKET != 0) return false;
  }
  return starts_on_a_packet(operand);
}

/* Absent operands count too: their strides are zero. */
static bool is_plain(const gl_operand *operand) {
  return operand->column_stride == 0 || (operand->packed && gl_is_floating(operand->dtype));
}

/* Scalar loads of a packet are served by the cache, but scalar stores would each write a part of a
 * sector. So packets need every written operand to allow them, and one input to gain. */
static void choose_packets(gl_plan *plan, bool backward) {
  bool gains = false, writable = true;
  for (int i = 0; i < plan->input_count; i++) {
    gains |= is_packable(plan, &plan->inputs[i]);
    if (plan->gradients[i].column_stride != 0) writable &= is_packable(plan, &plan->gradients[i]);
  }
  if (!backward && plan->output.column_stride != 0) writable &= is_packable(plan, &plan->output);
  plan->launch.packets = plan->launch.flat || (gains && writable && !plan->wide);
  if (!plan->launch.packets) return;
  bool plain = plan->width % GL_PACKET == 0 && plan->row_dims <= 1 && !plan->launch.flat;
  for (int i = 0; i < plan->input_count; i++) {
    plan->inputs[i].packed = is_packable(plan, &plan->inputs[i]);
    plan->gradients[i].packed = is_packable(plan, &plan->gradients[i]);
    plain &= is_plain(&plan->inputs[i]);
  }
  plan->mask.packed = is_packable(plan, &plan->mask);
  plan->output.packed = is_packable(plan, &plan->output);
  const bool byte_mask = plan->mask.packed && plan->mask.bytes == 1;
  plan->launch.plain = plain && is_plain(&plan->output) && (byte_mask || is_plain(&plan->mask));
}

int gl_choose_tile(gl_plan *plan, bool backward, gl_capacity capacity) {
  choose_packets(plan, backward);
  plan->launch.plain &= counts_in_32_bits(plan);
  return plan->launch.plain ? capacity.plain_tile : GL_TILE;
}

/* The operands that are contiguous along a row, gradients first. Returns how many there are. */
static int list_moving_operands(gl_plan *plan, gl_operand **moving) {
  int count = 0;
  for (int i = 0; i < 2 * plan->input_count; i++) {
    gl_operand *operand =
        i < plan->input_count ? &plan->gradients[i] : &plan->inputs[i - plan->input_count];
    if (operand->column_stride == 1) moving[count++] = operand;
  }
  return count;
}

static uint32_t phase_of(const gl_operand *operand) {
  return (uint32_t)((uintptr_t)operand->data / operand->bytes);
}

/* Whether each row of `a` starts as far past a packet as that of `b`. */
static bool in_phase(const gl_operand *a, const gl_operand *b, int packet) {
  const int64_t apart = (int64_t)(phase_of(a) - phase_of(b)) |
                        (a->row_strides[0] - b->row_strides[0]) |
                        (a->row_strides[1] - b->row_strides[1]);
  return apart % packet == 0;
}

static bool are_whole_packets(const gl_plan *plan, gl_operand **moving, int count, int packet) {
  static const gl_operand aligned = {.bytes = 1};
  for (int i = 0; i < count; i++) {
    if (!in_phase(moving[i], &aligned, packet)) return false;
  }
  return plan->width % packet == 0;
}

/* The inputs' dtype if they have only one, all move along the rows, and all are in phase. */
static int32_t alike_dtype(const gl_plan *plan, const gl_operand *lead) {
  const gl_operand *first = &plan->inputs[0];
  for (int i = 0; i < plan->input_count; i++) {
    const gl_operand *input = &plan->inputs[i];
    if (input->dtype != first->dtype || input->column_stride != 1 ||
        !in_phase(input, lead, 16 / (int)input->bytes))
      return GPULOSS_ABSENT;
  }
  return first->dtype;
}

static bool suits_packets(const gl_plan *plan, int index, gl_leeway leeway) {
  const gl_operand *input = &plan->inputs[index];
  const int64_t stride = input->column_stride, written = plan->gradients[index].column_stride;
  return gl_is_floating(input->dtype) && (written == 0 || written == 1) && stride >= 0 &&
         stride <= (leeway == GL_ANY_STRIDE ? WIDEST_STRIDE : 1);
}

bool gl_choose_row_packets(gl_plan *plan, gl_leeway leeway, int64_t shortest_ragged) {
  gl_operand *moving[2 * GL_MAX_INPUTS];
  const int count = list_moving_operands(plan, moving);
  if (count == 0 || plan->wide || plan->row_dims > 2 || !counts_in_32_bits(plan)) return false;
  const gl_operand *lead = moving[0];
  const int32_t alike = alike_dtype(plan, lead);
  bool eights =
      leeway == GL_ANY_STRIDE || /* that kernel has a lane for each edge */
      (alike != GPULOSS_ABSENT && (plan->width >= SHORTEST_RAGGED_EIGHTS ||
                                   are_whole_packets(plan, moving, count, 2 * GL_PACKET)));
  for (int i = 0; i < plan->input_count; i++) {
    if (!suits_packets(plan, i, leeway)) return false;
    eights &= plan->inputs[i].bytes == 2 && plan->gradients[i].bytes <= 2;
  }
  const int packet = GL_PACKET << eights;
  const bool ragged = !are_whole_packets(plan, moving, count, packet);
  if (ragged && plan->width < shortest_ragged) return false;
  uint32_t gathered = 0;
  for (int i = 0; i < plan->input_count; i++) {
    const gl_operand *input = &plan->inputs[i], *gradient = &plan->gradients[i];
    if (moves_along_rows(gradient) && !in_phase(gradient, lead, packet)) return false;
    const bool is_shifted = input->column_stride == 1 && !in_phase(input, lead, packet);
    if (is_shifted && leeway == GL_IN_PHASE) return false;
    if (is_shifted || input->column_stride != 1) gathered |= 1U << i;
  }
  for (int i = 0; i < count; i++) moving[i]->packed = true;
  plan->launch =
      (gl_launch){.packets = true,
                  .plain = true,
                  .eights = eights,
                  .ragged = ragged,
                  .alike = alike,
                  .phase = phase_of(lead),
                  .phase_steps = {(uint32_t)lead->row_strides[0], (uint32_t)lead->row_strides[1]},
                  .gathered = gathered};
  prepare_row_division(plan);
  return true;
}

int gl_choose_row_tile(gl_plan *plan, gl_capacity capacity) {
  const gl_leeway leeway = capacity.shifts ? GL_ANY_PHASE : GL_IN_PHASE;
  if (gl_choose_row_packets(plan, leeway, SHORTEST_RAGGED)) return capacity.plain_tile;
  choose_packets(plan, true);
  plan->launch.plain = false;
  return GL_TILE;
}
