/* Chooses how CUDA threads cover a plan. The choice fixes the order of summation, so it depends on
 * the layout and the GPU's size alone. */
#include "core/backend.h"

enum {
  BLOCK_LOG2 = 8,
  SMALLEST_ROW_BLOCK_LOG2 = 7,
  SECTOR_TEAM_LOG2 = 3, /* the smallest team that still reads whole 32-byte sectors */
  MANY_ROWS = 8192,
  UNITS_PER_TEAM = 2,
  CHUNK_THREADS = 1024, /* resident on a multiprocessor, at 64 registers each */
  ROW_THREADS = 512     /* at 128 */
};
_Static_assert(1 << BLOCK_LOG2 == GL_BLOCK, "stale logarithm");

/* PLAIN kernels count in 32 bits, and step a little past the end. */
static const int64_t PLAIN_WIDTH = 0xffff0000, PLAIN_UNITS = 0x7fff0000;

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
  bool plain = plan->width % GL_PACKET == 0 && plan->row_dims <= 1 && plan->width <= PLAIN_WIDTH;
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

static int64_t chunk_length(const gl_plan *plan, int tile, int team_log2) {
  return (int64_t)(plan->wide ? GL_PACKET : tile) << team_log2;
}

static int covering_team_log2(const gl_plan *plan, int tile, int largest) {
  /* Where neighbours in memory are rows, not columns, a warp should span rows. */
  const gl_operand *first = &plan->inputs[0];
  if (first->column_stride > 1 && first->row_strides[0] == 1 && plan->rows >= MANY_ROWS)
    largest = 2;
  int team_log2 = 0;
  while (team_log2 < largest && chunk_length(plan, tile, team_log2) < plan->width) team_log2++;
  return team_log2;
}

static void set_blocks(gl_plan *plan, int64_t teams, int64_t most) {
  const int64_t needed = divide_up(teams, plan->launch.threads >> plan->launch.team_log2);
  plan->launch.blocks = (uint32_t)(needed == 0 ? 1 : smaller(needed, most));
}

static int64_t resident_blocks(const gl_plan *plan, int threads) {
  return smaller(threads / plan->launch.threads, GL_MAX_PARTIAL_SUMS);
}

void gl_launch_by_chunk(gl_plan *plan, bool backward, int multiprocessors) {
  gl_launch *launch = &plan->launch;
  choose_packets(plan, backward);
  /* Smaller teams until the last chunk of each row leaves at most an eighth of the threads idle. */
  for (launch->team_log2 = covering_team_log2(plan, GL_TILE, BLOCK_LOG2);; launch->team_log2--) {
    const int64_t chunk = chunk_length(plan, GL_TILE, launch->team_log2);
    launch->chunks = divide_up(plan->width, chunk);
    if (plan->rows <= 1 || launch->team_log2 <= SECTOR_TEAM_LOG2 ||
        launch->chunks * chunk - plan->width <= plan->width / 8)
      break;
  }
  launch->threads = GL_BLOCK;
  const int64_t units = plan->rows * launch->chunks;
  launch->plain &= units <= PLAIN_UNITS;
  const int64_t resident = resident_blocks(plan, multiprocessors * CHUNK_THREADS);
  if (!backward && plan->reduction != GPULOSS_NONE) {
    set_blocks(plan, units, resident);
    return;
  }
  set_blocks(plan, units, INT32_MAX);
  /* Short-lived blocks keep the writes in order, but each pays to set up. */
  if (launch->blocks >= resident * 4 * UNITS_PER_TEAM) launch->blocks /= UNITS_PER_TEAM;
}

void gl_launch_by_row(gl_plan *plan, int multiprocessors) {
  gl_launch *launch = &plan->launch;
  choose_packets(plan, false);
  launch->plain &= plan->rows <= PLAIN_UNITS;
  launch->team_log2 = covering_team_log2(plan, GL_ROW_TILE, GL_MAX_TEAM_LOG2);
  launch->chunks = divide_up(plan->width, chunk_length(plan, GL_ROW_TILE, launch->team_log2));
  launch->threads = 1 << (launch->team_log2 > SMALLEST_ROW_BLOCK_LOG2 ? launch->team_log2
                                                                      : SMALLEST_ROW_BLOCK_LOG2);
  set_blocks(plan, plan->rows, resident_blocks(plan, multiprocessors * ROW_THREADS));
}
