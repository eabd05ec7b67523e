/* Launches in which a team takes whole rows, or shares them with other blocks. */
#include "core/plan/launch.h"

enum {
  BYTES_PER_MERGE = 512,
  BYTES_PER_WARP_MERGE = 192, /* of the first input; lanes merge without a barrier */
  WIDEST_PAIRED_FLOATS = 64,  /* two lanes would read a longer row in too many pieces */
  ROWS_PER_TEAM = 3,          /* so that an uneven last round costs little */
  ROWS_PER_BLOCK = 4,         /* likewise, where blocks share rows */
  CHUNKS_TO_SHARE = 16,       /* a shorter row takes less time than it does to set up sharing */
  CHUNKS_PER_MERGE = 1        /* what a block could read while its cluster merges */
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

/* `width` is what the chunks must cover, of which a thread can hold `held`. */
static void set_row_teams(gl_plan *plan, int tile, int64_t width, int64_t held,
                          gl_capacity capacity) {
  gl_launch *launch = &plan->launch;
  const int64_t bytes = bytes_per_row(plan);
  const int64_t enough = plan->inputs[0].bytes == 2 ? 2 * BYTES_PER_MERGE : BYTES_PER_MERGE;
  /* Smaller teams, until a thread reads enough to pay for merging, while there are rows for all. */
  int team_log2 = covering_team_log2(plan, tile, width, GL_BLOCK_LOG2);
  while (team_log2 > WARP_LOG2 && bytes >> team_log2 < enough &&
         width <= held * chunk_length(plan, tile, team_log2 - 1) &&
         has_rows_for(plan, team_log2 - 1, capacity))
    team_log2--;
  launch->team_log2 = team_log2;
  launch->chunks = divide_up(width, chunk_length(plan, tile, team_log2));
  set_blocks(plan, plan->rows, resident_blocks(plan, capacity));
}

void gl_launch_by_row(gl_plan *plan, gl_capacity capacity) {
  const int tile = gl_choose_row_tile(plan, capacity);
  set_row_teams(plan, tile, plan->width, INT32_MAX, capacity);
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

static const char *end_of(const gl_plan *plan, const gl_operand *input) {
  int64_t last = (plan->width - 1) * input->column_stride;
  for (int axis = 0; axis < plan->row_dims; axis++)
    last += larger(0, (plan->row_sizes[axis] - 1) * input->row_strides[axis]);
  return (const char *)input->data + (last + 1) * input->bytes;
}

static void lay_out_slot(gl_plan *plan, int elements) {
  for (int i = 0; i < plan->input_count; i++) {
    plan->launch.ends[i] = end_of(plan, &plan->inputs[i]);
    plan->launch.slot_offsets[i] = plan->launch.slot_bytes;
    plan->launch.slot_bytes += (uint32_t)elements * plan->inputs[i].bytes;
  }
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
  if (plan->width <= GL_TILE || !gl_choose_row_packets(plan, plan->input_count, 0)) return false;
  launch->team_log2 = covering_team_log2(plan, GL_ROW_TILE, staged_width(plan), GL_MAX_TEAM_LOG2);
  if (chunk_length(plan, GL_ROW_TILE, launch->team_log2) < staged_width(plan)) return false;
  const int blocks_each = launch->team_log2 > GL_BLOCK_LOG2 ? 1 : GL_MAX_TEAM / GL_BLOCK;
  set_blocks(plan, plan->rows,
             smaller((int64_t)multiprocessors * blocks_each, GL_MAX_PARTIAL_SUMS));
  lay_out_slot(plan, launch->threads * GL_ROW_TILE);
  launch->staged_bytes = launch->slot_bytes;
  launch->most_shared_bytes = (uint32_t)shared_bytes;
  return launch->staged_bytes <= launch->most_shared_bytes;
}

/* How many rows the GPU holds at once in clusters of `parts` blocks; 0 if a row does not fit. */
static int64_t rows_at_once(const gl_plan *plan, int64_t parts, gl_capacity capacity) {
  const gl_launch *launch = &plan->launch;
  const int64_t bytes = divide_up(launch->chunks, parts) * launch->slot_bytes;
  if (bytes + (parts > 1 ? GL_INBOX_BYTES : 0) > launch->most_shared_bytes) return 0;
  const int64_t most = resident_blocks(plan, capacity) / parts;
  return parts > 1 ? smaller(most, capacity.clusters[parts]) : most;
}

/* The size whose busiest block has the least to do, or 0 if none holds a row. A cluster lies within
 * one group of multiprocessors, so some sizes leave more of those idle than others. */
static int64_t best_cluster(const gl_plan *plan, gl_capacity capacity) {
  const int64_t chunks = plan->launch.chunks;
  const bool fits_a_block = rows_at_once(plan, 1, capacity) > 0;
  if (!may_share_rows(plan) || (fits_a_block && chunks < CHUNKS_TO_SHARE)) return fits_a_block;
  int64_t best = 0, least = INT64_MAX;
  for (int64_t parts = 1; parts <= GL_LARGEST_CLUSTER; parts++) {
    const int64_t rows = rows_at_once(plan, parts, capacity);
    if (rows == 0) continue;
    const int64_t work =
        divide_up(plan->rows, rows) * (divide_up(chunks, parts) + CHUNKS_PER_MERGE);
    if (work < least) best = parts, least = work;
  }
  return best;
}

bool gl_launch_by_resident_row(gl_plan *plan, gl_capacity capacity, int shared_bytes) {
  gl_launch *launch = &plan->launch;
  const int tile = capacity.plain_tile;
  if (plan->width == 0 || !moves_along_rows(plan->inputs) || !gl_choose_row_packets(plan, 1, 0))
    return false;
  lay_out_slot(plan, GL_BLOCK * tile);
  launch->most_shared_bytes = (uint32_t)shared_bytes;
  const int64_t held = launch->most_shared_bytes / launch->slot_bytes;
  if (held == 0) return false;
  set_row_teams(plan, tile, staged_width(plan), held, capacity);
  const int64_t parts = best_cluster(plan, capacity);
  if (parts == 0) return false;
  set_blocks(plan, plan->rows, rows_at_once(plan, parts, capacity));
  launch->parts = (uint32_t)parts;
  const int64_t slots = divide_up(launch->chunks, parts);
  launch->staged_bytes = (uint32_t)slots * launch->slot_bytes;
  launch->middle_slot = (uint32_t)(slots - 1) / 2 * launch->slot_bytes;
  launch->leap = (uint32_t)(launch->parts * chunk_length(plan, tile, launch->team_log2));
  for (int i = 0; i < plan->input_count; i++)
    launch->leap_bytes[i] = plan->inputs[i].packed * launch->leap * plan->inputs[i].bytes;
  return true;
}

/* The widths are where the two cross on an H100. Short rows pay most for staging and for edges. */
bool gl_resident_step_pays(const gl_plan *plan, int passes, bool transforms) {
  const gl_launch *launch = &plan->launch;
  const bool alone = plan->input_count == 1;
  /* In halves, arithmetic bounds these, so a read saved does not pay for the staging. */
  if (plan->inputs[0].bytes == 2 && (passes > 1 || transforms)) return false;
  if (passes > 1 && plan->width < 2048) return launch->alike == GPULOSS_FLOAT32 && !launch->ragged;
  if (plan->inputs[0].bytes > 2) return true;
  return plan->width > (launch->ragged ? (alone ? 1024 : 4096) : (alone ? 16 : 512));
}
