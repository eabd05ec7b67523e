/* Chooses how CUDA threads cover a plan. The choice fixes the order of summation, so it depends on
 * the layout and the GPU's size alone. */
#include "core/backend.h"

enum {
  BLOCK_LOG2 = 8,
  MAX_TEAM_LOG2 = 10,
  SECTOR_TEAM_LOG2 = 3, /* the smallest team that still reads whole 32-byte sectors */
  MANY_ROWS = 8192,
  THREADS_PER_MULTIPROCESSOR = 1024 /* resident at 64 registers each */
};
_Static_assert(1 << BLOCK_LOG2 == GL_BLOCK && 1 << MAX_TEAM_LOG2 == GL_MAX_TEAM, "stale logarithm");

static int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }

static int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }

static bool is_packable(const gl_plan *plan, const gl_operand *operand) {
  if (operand->column_stride != 1 || operand->bytes > 4) return false;
  for (int axis = 0; axis < plan->row_dims; axis++) {
    if (operand->row_strides[axis] % GL_PACKET != 0) return false;
  }
  return (uintptr_t)operand->data % ((uintptr_t)operand->bytes * GL_PACKET) == 0;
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
  plan->launch.packets = gains && writable && !plan->wide;
  if (!plan->launch.packets) return;
  bool plain = plan->width % GL_PACKET == 0 && plan->row_dims <= 1;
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

static int64_t chunk_length(const gl_plan *plan, int team_log2) {
  return (int64_t)(plan->wide ? GL_PACKET : GL_TILE) << team_log2;
}

static int covering_team_log2(const gl_plan *plan, int largest) {
  /* Where neighbours in memory are rows, not columns, a warp should span rows. */
  const gl_operand *first = &plan->inputs[0];
  if (first->column_stride > 1 && first->row_strides[0] == 1 && plan->rows >= MANY_ROWS)
    largest = 2;
  int team_log2 = 0;
  while (team_log2 < largest && chunk_length(plan, team_log2) < plan->width) team_log2++;
  return team_log2;
}

static void set_blocks(gl_plan *plan, int64_t teams, int64_t most) {
  const int64_t needed = divide_up(teams, plan->launch.threads >> plan->launch.team_log2);
  plan->launch.blocks = (uint32_t)(needed == 0 ? 1 : smaller(needed, most));
}

static int64_t resident_blocks(const gl_plan *plan, int multiprocessors) {
  const int64_t blocks =
      (int64_t)multiprocessors * (THREADS_PER_MULTIPROCESSOR / plan->launch.threads);
  return smaller(blocks, GL_MAX_PARTIAL_SUMS);
}

void gl_launch_by_chunk(gl_plan *plan, bool backward, int multiprocessors) {
  gl_launch *launch = &plan->launch;
  choose_packets(plan, backward);
  /* Smaller teams until the last chunk of each row leaves at most an eighth of the threads idle. */
  for (launch->team_log2 = covering_team_log2(plan, BLOCK_LOG2);; launch->team_log2--) {
    const int64_t chunk = chunk_length(plan, launch->team_log2);
    launch->chunks = divide_up(plan->width, chunk);
    if (plan->rows <= 1 || launch->team_log2 <= SECTOR_TEAM_LOG2 ||
        launch->chunks * chunk - plan->width <= plan->width / 8)
      break;
  }
  launch->threads = GL_BLOCK;
  const bool sums = !backward && plan->reduction != GPULOSS_NONE;
  set_blocks(plan, plan->rows * launch->chunks,
             sums ? resident_blocks(plan, multiprocessors) : INT32_MAX);
}

void gl_launch_by_row(gl_plan *plan, int multiprocessors) {
  gl_launch *launch = &plan->launch;
  choose_packets(plan, false);
  launch->team_log2 = covering_team_log2(plan, MAX_TEAM_LOG2);
  launch->chunks = divide_up(plan->width, chunk_length(plan, launch->team_log2));
  launch->threads = launch->team_log2 > BLOCK_LOG2 ? 1 << launch->team_log2 : GL_BLOCK;
  set_blocks(plan, plan->rows, resident_blocks(plan, multiprocessors));
}
