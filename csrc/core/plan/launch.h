/* What the files that choose a launch share. The choice fixes the order of summation, so it depends
 * on the layout and the GPU's size alone. */
#ifndef GL_CORE_PLAN_LAUNCH_H
#define GL_CORE_PLAN_LAUNCH_H

#include "core/plan/backend.h"

enum {
  WARP_LOG2 = 5,
  MANY_ROWS = 8192,
  ROWS_PER_TEAM = 3, /* so that an uneven last round costs little */
  LONE_ROW_BYTES = 64,
  CHECKING_BLOCKS = 2048 /* at most, in a backward pass that will probably have nothing to do */
};

/* PLAIN kernels count in 32 bits, and step past the end. */
static const int64_t PLAIN_WIDTH = 0xf0000000, PLAIN_UNITS = 0x7fff0000;

/* Each chooses a pointwise or a rowwise kernel, and returns the size of its tile. */
int gl_choose_tile(gl_plan *plan, bool backward, gl_capacity capacity);
int gl_choose_row_tile(gl_plan *plan, gl_capacity capacity);

/* Lays a pointwise plan's rows end to end, if they are too short or odd to fill aligned tiles. */
void gl_flatten_if_faster(gl_plan *plan, gl_pass pass);

/* How the inputs of a plain rowwise kernel may lie. */
typedef enum gl_leeway { GL_IN_PHASE, GL_ANY_PHASE, GL_ANY_STRIDE } gl_leeway;

/* Chooses such a kernel if it can. Rows are cut for the first contiguous operand, gradients first.
 * Stores are aligned, so all gradients must be in phase with it. */
bool gl_choose_row_packets(gl_plan *plan, gl_leeway leeway, int64_t shortest_ragged);

/* A step `notes` only if the formula can, and one input alone has a gradient. */
void gl_set_pass(gl_plan *plan, gl_pass pass, bool notes);

/* Past the operand's highest element. */
const char *gl_end_of(const gl_plan *plan, const gl_operand *operand);
void gl_find_ends(gl_plan *plan); /* of the inputs, for the launch */

static inline int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }

static inline int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }

static inline int64_t larger(int64_t a, int64_t b) { return a > b ? a : b; }

/* Exact for numbers below 2^31. */
static inline void prepare_division(gl_launch *launch, uint64_t size) {
  while (UINT64_C(1) << launch->row_log2 < size) launch->row_log2++;
  launch->row_inverse = (uint32_t)(((UINT64_C(1) << (31 + launch->row_log2)) + size - 1) / size);
}

/* A plain kernel divides by the size of the first row axis. */
static inline void prepare_row_division(gl_plan *plan) {
  if (plan->row_dims > 1) prepare_division(&plan->launch, (uint64_t)plan->row_sizes[0]);
}

static inline bool starts_on_a_packet(const gl_operand *operand) {
  return (uintptr_t)operand->data % ((uintptr_t)operand->bytes * GL_PACKET) == 0;
}

static inline bool moves_along_rows(const gl_operand *operand) {
  return operand->column_stride != 0;
}

static inline bool counts_in_32_bits(const gl_plan *plan) {
  return plan->width <= PLAIN_WIDTH && plan->rows <= PLAIN_UNITS &&
         plan->rows * divide_up(plan->width, GL_TILE) <= PLAIN_UNITS;
}

static inline int64_t chunk_length(const gl_plan *plan, int tile, int team_log2) {
  return (int64_t)(plan->wide ? GL_PACKET : tile) << team_log2;
}

/* Where neighbours in memory are rows, not columns, a warp should span rows. */
static inline bool has_adjacent_rows(const gl_plan *plan) {
  return plan->inputs[0].column_stride > 1 && plan->inputs[0].row_strides[0] == 1;
}

static inline int covering_team_log2(const gl_plan *plan, int tile, int64_t width, int largest) {
  if (has_adjacent_rows(plan) && plan->rows >= MANY_ROWS) largest = 2;
  int team_log2 = 0;
  while (team_log2 < largest && chunk_length(plan, tile, team_log2) < width) team_log2++;
  /* A lone thread's packets would write a long row half a sector at a time. */
  const bool pairs = plan->launch.plain && plan->width * plan->gradients[0].bytes > LONE_ROW_BYTES;
  return team_log2 == 0 && pairs ? 1 : team_log2;
}

static inline void set_blocks(gl_plan *plan, int64_t teams, int64_t most) {
  plan->launch.threads = (int32_t)larger(GL_BLOCK, 1 << plan->launch.team_log2);
  const int64_t needed = divide_up(teams, plan->launch.threads >> plan->launch.team_log2);
  if (plan->checks_guess) most = smaller(most, CHECKING_BLOCKS);
  plan->launch.blocks = (uint32_t)(needed == 0 ? 1 : smaller(needed, most));
  plan->launch.parts = 1;
}

static inline int64_t resident_blocks(const gl_plan *plan, gl_capacity capacity) {
  const int64_t each = plan->launch.plain ? capacity.plain_blocks : capacity.general_blocks;
  return smaller(each * capacity.multiprocessors, GL_MAX_PARTIAL_SUMS);
}

#endif
