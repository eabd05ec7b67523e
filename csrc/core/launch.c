/* Chooses how CUDA threads cover a plan. The choice fixes the order of summation, so it depends on
 * the layout and the GPU's size alone. */
#include "core/backend.h"

enum {
  BLOCK_LOG2 = 8,
  SMALLEST_ROW_BLOCK_LOG2 = 7,
  SECTOR_TEAM_LOG2 = 3, /* the smallest team that still reads whole 32-byte sectors */
  MANY_ROWS = 8192,
  UNITS_PER_TEAM = 2,
  WARP_LOG2 = 5,
  BYTES_PER_MERGE = 512,
  ROWS_PER_TEAM = 3, /* so that an uneven last round costs little */
  FEW_CLASSES = 64,
  MOST_CLASSES_ACROSS = 512, /* those kernels do not compensate their sums */
  NARROW_WAVES = 8,          /* of blocks, between the cost of setting up and writes out of order */
  ROW_THREADS = 512          /* resident on a multiprocessor, at 128 registers each */
};
_Static_assert(1 << BLOCK_LOG2 == GL_BLOCK, "stale logarithm");

/* PLAIN kernels count in 32 bits, and step a little past the end. */
static const int64_t PLAIN_WIDTH = 0xffff0000, PLAIN_UNITS = 0x7fff0000;

static int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }

static int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }

static bool starts_on_a_packet(const gl_operand *operand) {
  return (uintptr_t)operand->data % ((uintptr_t)operand->bytes * GL_PACKET) == 0;
}

static bool is_packable(const gl_plan *plan, const gl_operand *operand) {
  if (operand->column_stride != 1 || operand->bytes > 4) return false;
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

static int64_t resident_blocks(const gl_plan *plan, gl_capacity capacity) {
  const int64_t each = plan->launch.plain ? capacity.plain_blocks : capacity.general_blocks;
  return smaller(each * capacity.multiprocessors, GL_MAX_PARTIAL_SUMS);
}

/* Chooses the kernel, and returns the size of its tile. */
static int choose_tile(gl_plan *plan, bool backward, gl_capacity capacity) {
  choose_packets(plan, backward);
  plan->launch.plain &=
      plan->rows * divide_up(plan->width, GL_TILE) <= PLAIN_UNITS && plan->rows <= PLAIN_UNITS;
  plan->launch.threads = GL_BLOCK;
  return plan->launch.plain ? capacity.plain_tile : GL_TILE;
}

void gl_launch_by_chunk(gl_plan *plan, bool backward, gl_capacity capacity) {
  gl_launch *launch = &plan->launch;
  const int tile = choose_tile(plan, backward, capacity);
  /* Smaller teams until the last chunk of each row leaves at most an eighth of the threads idle. */
  for (launch->team_log2 = covering_team_log2(plan, tile, BLOCK_LOG2);; launch->team_log2--) {
    const int64_t chunk = chunk_length(plan, tile, launch->team_log2);
    launch->chunks = divide_up(plan->width, chunk);
    if (plan->rows <= 1 || launch->team_log2 <= SECTOR_TEAM_LOG2 ||
        launch->chunks * chunk - plan->width <= plan->width / 8)
      break;
  }
  const int64_t units = plan->rows * launch->chunks, resident = resident_blocks(plan, capacity);
  if (!backward && plan->reduction != GPULOSS_NONE) {
    set_blocks(plan, units, resident);
    return;
  }
  set_blocks(plan, units, INT32_MAX);
  /* Short-lived blocks keep the writes in order, but each pays to set up. */
  const uint32_t units_per_team = (uint32_t)(tile / GL_TILE * UNITS_PER_TEAM);
  if (launch->blocks >= resident * 4 * units_per_team) launch->blocks /= units_per_team;
}

static void set_teams_of_rows(gl_plan *plan, int tile, int team_log2, gl_capacity capacity) {
  plan->launch.team_log2 = team_log2;
  plan->launch.chunks = divide_up(plan->width, chunk_length(plan, tile, team_log2));
  set_blocks(plan, plan->rows, resident_blocks(plan, capacity));
}

void gl_launch_by_row(gl_plan *plan, gl_capacity capacity) {
  const int tile = choose_tile(plan, false, capacity);
  const int64_t threads = resident_blocks(plan, capacity) * GL_BLOCK;
  int64_t row_bytes = 0;
  for (int i = 0; i < plan->input_count; i++) {
    const gl_operand *input = &plan->inputs[i];
    if (i == 0 || input->row_strides[0] != 0) row_bytes += plan->width * input->bytes;
  }
  const int64_t enough_bytes = plan->inputs[0].bytes == 2 ? 2 * BYTES_PER_MERGE : BYTES_PER_MERGE;
  /* Smaller teams, until a thread reads enough to pay for merging, while there are rows for all. */
  int team_log2 = covering_team_log2(plan, tile, BLOCK_LOG2);
  while (team_log2 > WARP_LOG2 && row_bytes >> team_log2 < enough_bytes &&
         plan->rows >= ROWS_PER_TEAM * (threads >> (team_log2 - 1)))
    team_log2--;
  set_teams_of_rows(plan, tile, team_log2, capacity);
}

void gl_launch_by_thread(gl_plan *plan, gl_capacity capacity) {
  set_teams_of_rows(plan, choose_tile(plan, false, capacity), 0, capacity);
}

void gl_launch_by_warp(gl_plan *plan, bool backward, gl_capacity capacity) {
  set_teams_of_rows(plan, choose_tile(plan, backward, capacity), WARP_LOG2, capacity);
}

static bool is_packable_across(const gl_plan *plan, const gl_operand *operand) {
  if (operand->row_strides[0] != 1 || !gl_is_floating(operand->dtype)) return false;
  for (int axis = 1; axis < plan->row_dims; axis++) {
    if (operand->row_strides[axis] % GL_PACKET != 0) return false;
  }
  return operand->column_stride % GL_PACKET == 0 && operand->column_stride > 0 &&
         operand->column_stride <= INT32_MAX / 2 && starts_on_a_packet(operand);
}

bool gl_launch_across_rows(gl_plan *plan, bool backward, gl_capacity capacity) {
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
  plan->launch = (gl_launch){.threads = GL_BLOCK, .plain = true};
  set_blocks(plan, plan->rows / GL_PACKET, backward ? INT32_MAX : resident_blocks(plan, capacity));
  return true;
}

static bool is_one_run(const gl_plan *plan, const gl_operand *operand) {
  return operand->column_stride == 1 && operand->row_strides[0] == plan->width &&
         gl_is_floating(operand->dtype) && starts_on_a_packet(operand);
}

bool gl_launch_narrow_rows(gl_plan *plan, bool backward, gl_capacity capacity) {
  if (plan->wide || plan->row_dims != 1 || plan->rows < MANY_ROWS || plan->rows > PLAIN_UNITS ||
      plan->width > GL_ROW_TILE || plan->width % GL_PACKET == 0 ||
      plan->rows * plan->width % GL_PACKET != 0 || !is_one_run(plan, &plan->inputs[0]) ||
      (backward && !is_one_run(plan, &plan->gradients[0])))
    return false;
  const int64_t chunks = GL_ROW_TILE / plan->width;
  plan->launch =
      (gl_launch){.chunks = chunks, .team_log2 = WARP_LOG2, .threads = GL_BLOCK, .plain = true};
  set_blocks(plan, divide_up(plan->rows, chunks << WARP_LOG2),
             resident_blocks(plan, capacity) * (backward ? NARROW_WAVES : 1));
  return true;
}

void gl_launch_by_resident_row(gl_plan *plan, int multiprocessors) {
  gl_launch *launch = &plan->launch;
  choose_packets(plan, false);
  launch->plain &= plan->rows <= PLAIN_UNITS;
  launch->team_log2 = covering_team_log2(plan, GL_ROW_TILE, GL_MAX_TEAM_LOG2);
  launch->chunks = divide_up(plan->width, chunk_length(plan, GL_ROW_TILE, launch->team_log2));
  launch->threads = 1 << (launch->team_log2 > SMALLEST_ROW_BLOCK_LOG2 ? launch->team_log2
                                                                      : SMALLEST_ROW_BLOCK_LOG2);
  set_blocks(plan, plan->rows,
             smaller(multiprocessors * ROW_THREADS / launch->threads, GL_MAX_PARTIAL_SUMS));
}
