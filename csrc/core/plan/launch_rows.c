/* Launches in which a team takes whole rows, or shares them with other blocks. */
#include "core/plan/launch.h"

enum {
  BYTES_PER_MERGE = 512,
  BYTES_PER_WARP_MERGE = 192, /* of the first input; lanes merge without a barrier */
  WIDEST_PAIRED_FLOATS = 64,  /* two lanes would read a longer row in too many pieces */
  ROWS_PER_BLOCK = 4,         /* where blocks share rows, for an even last round */
  CHUNKS_TO_SHARE = 16        /* a shorter row takes less time than it does to set up sharing */
};

static void set_teams_of_rows(gl_plan *plan, int tile, int team_log2, gl_capacity capacity) {
  plan->launch.team_log2 = team_log2;
  plan->launch.chunks = divide_up(plan->width, chunk_length(plan, tile, team_log2));
  set_blocks(plan, plan->rows, resident_blocks(plan, capacity));
}

void gl_launch_by_thread(gl_plan *plan, gl_capacity capacity) {
  set_teams_of_rows(plan, gl_choose_row_tile(plan, capacity), 0, capacity);
}

void gl_launch_by_warp(gl_plan *plan, bool backward, gl_capacity capacity) {
  set_teams_of_rows(plan, gl_choose_tile(plan, backward, capacity), WARP_LOG2, capacity);
}

static int64_t bytes_per_row(const gl_plan *plan) {
  int64_t bytes = 0;
  for (int i = 0; i < plan->input_count; i++) {
    const gl_operand *input = &plan->inputs[i];
    if (i == 0 || input->row_strides[0] != 0) bytes += plan->width * input->bytes;
  }
  return bytes;
}

static bool may_share_rows(const gl_plan *plan) {
  return plan->launch.team_log2 == GL_BLOCK_LOG2 && plan->rows > 0;
}

/* Blocks share rows that are too few to fill the GPU. */
static int64_t parts_per_row(const gl_plan *plan, gl_capacity capacity) {
  const int64_t resident = resident_blocks(plan, capacity), chunks = plan->launch.chunks;
  if (!may_share_rows(plan) || chunks < CHUNKS_TO_SHARE) return 1;
  const int64_t to_fill = smaller(resident / plan->rows, chunks / 2);
  const int64_t to_even =
      smaller(divide_up(ROWS_PER_BLOCK * resident, plan->rows), chunks / CHUNKS_TO_SHARE);
  return smaller(larger(to_fill, to_even), smaller(resident, GL_MAX_ROW_PARTS / plan->rows));
}

static bool has_rows_for(const gl_plan *plan, int team_log2, gl_capacity capacity) {
  return plan->rows >= ROWS_PER_TEAM * (resident_blocks(plan, capacity) * GL_BLOCK >> team_log2);
}

static void set_row_teams(gl_plan *plan, int tile, gl_capacity capacity) {
  const int64_t bytes = bytes_per_row(plan);
  const int64_t enough = plan->inputs[0].bytes == 2 ? 2 * BYTES_PER_MERGE : BYTES_PER_MERGE;
  /* Smaller teams, until a thread reads enough to pay for merging, while there are rows for all. */
  int team_log2 = covering_team_log2(plan, tile, plan->width, GL_BLOCK_LOG2);
  while (team_log2 > WARP_LOG2 && bytes >> team_log2 < enough &&
         has_rows_for(plan, team_log2 - 1, capacity))
    team_log2--;
  set_teams_of_rows(plan, tile, team_log2, capacity);
}

void gl_launch_by_row(gl_plan *plan, gl_capacity capacity) {
  const int tile = gl_choose_row_tile(plan, capacity);
  set_row_teams(plan, tile, capacity);
  const int64_t parts = parts_per_row(plan, capacity);
  if (parts > 1) {
    plan->launch.blocks = (uint32_t)plan->rows;
    plan->launch.parts = plan->launch.summed_parts = (uint32_t)parts;
  }
  int team_log2 = plan->launch.team_log2;
  if (!plan->launch.plain || team_log2 > WARP_LOG2) return;
  /* Rows that are not staged can do with a part of a warp. */
  const int64_t bytes = plan->inputs[0].bytes;
  const int smallest_log2 = bytes > 2 && plan->width > WIDEST_PAIRED_FLOATS ? 2 : 1;
  while (team_log2 > smallest_log2 && plan->width * bytes >> team_log2 < BYTES_PER_WARP_MERGE &&
         has_rows_for(plan, team_log2 - 1, capacity))
    team_log2--;
  set_teams_of_rows(plan, tile, team_log2, capacity);
}

size_t gl_part_workspace_bytes(const gl_plan *plan) {
  return GL_SUM_WORKSPACE_BYTES + (size_t)plan->rows * plan->launch.parts * GL_ROW_PART_BYTES;
}

void gl_launch_merge_of_parts(gl_plan *plan) {
  plan->launch.team_log2 = WARP_LOG2;
  set_blocks(plan, plan->rows, GL_MAX_PARTIAL_SUMS);
}

const char *gl_end_of(const gl_plan *plan, const gl_operand *operand) {
  int64_t last = larger(0, (plan->width - 1) * operand->column_stride);
  for (int axis = 0; axis < plan->row_dims; axis++)
    last += larger(0, (plan->row_sizes[axis] - 1) * operand->row_strides[axis]);
  return (const char *)operand->data + (last + 1) * operand->bytes;
}

void gl_find_ends(gl_plan *plan) {
  for (int i = 0; i < plan->input_count; i++)
    plan->launch.ends[i] = gl_end_of(plan, &plan->inputs[i]);
}

void gl_set_pass(gl_plan *plan, gl_pass pass, bool notes) {
  int gradients = 0;
  for (int i = 0; i < plan->input_count; i++) {
    if (plan->gradients[i].dtype != GPULOSS_ABSENT) plan->launch.noted_input = i, gradients++;
  }
  plan->launch.pass = pass;
  plan->launch.notes = notes && pass == GL_STEP && gradients == 1;
}

/* From the aligned address before a row. */
static int64_t staged_width(const gl_plan *plan) {
  return plan->width + (plan->launch.ragged ? (GL_PACKET << plan->launch.eights) - 1 : 0);
}

bool gl_launch_by_register_row(gl_plan *plan, int multiprocessors, int shared_bytes) {
  gl_launch *launch = &plan->launch;
  for (int i = 0; i < plan->input_count; i++) {
    if (!moves_along_rows(&plan->inputs[i])) return false;
  }
  if (plan->width <= GL_TILE || !gl_choose_row_packets(plan, GL_IN_PHASE, 0)) return false;
  launch->team_log2 = covering_team_log2(plan, GL_ROW_TILE, staged_width(plan), GL_MAX_TEAM_LOG2);
  if (chunk_length(plan, GL_ROW_TILE, launch->team_log2) < staged_width(plan)) return false;
  const int blocks_each = launch->team_log2 > GL_BLOCK_LOG2 ? 1 : GL_MAX_TEAM / GL_BLOCK;
  set_blocks(plan, plan->rows,
             smaller((int64_t)multiprocessors * blocks_each, GL_MAX_PARTIAL_SUMS));
  for (int i = 0; i < plan->input_count; i++) {
    launch->tile_offsets[i] = launch->staged_bytes;
    launch->staged_bytes += (uint32_t)launch->threads * GL_ROW_TILE * plan->inputs[i].bytes;
  }
  gl_find_ends(plan);
  launch->most_shared_bytes = (uint32_t)shared_bytes;
  return launch->staged_bytes <= launch->most_shared_bytes;
}
