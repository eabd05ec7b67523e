/* Launches in which a team takes a few chunks, of any row. */
#include "core/launch.h"

enum {
  SECTOR_TEAM_LOG2 = 3, /* the smallest team that still reads whole 32-byte sectors */
  POINTWISE_CHUNKS = 2,
  ROWWISE_CHUNKS = 4
};

/* Returns the number of units. */
static int64_t set_teams_of_chunks(gl_plan *plan, int tile) {
  gl_launch *launch = &plan->launch;
  /* Smaller teams until the last chunk of each row leaves at most an eighth of the threads idle. */
  for (launch->team_log2 = covering_team_log2(plan, tile, plan->width, GL_BLOCK_LOG2);;
       launch->team_log2--) {
    const int64_t chunk = chunk_length(plan, tile, launch->team_log2);
    launch->chunks = divide_up(plan->width, chunk);
    if (plan->rows <= 1 || launch->team_log2 <= SECTOR_TEAM_LOG2 ||
        launch->chunks * chunk - plan->width <= plan->width / 8)
      return plan->rows * launch->chunks;
  }
}

/* Short-lived blocks keep the writes in order, but each pays to set up. So a team takes `each`
 * chunks, if there are enough. */
static int64_t chunks_per_team(const gl_plan *plan, int64_t chunks, int64_t each,
                               gl_capacity capacity) {
  const int64_t blocks = divide_up(chunks, GL_BLOCK >> plan->launch.team_log2);
  return blocks >= resident_blocks(plan, capacity) * 4 * each ? each : 1;
}

void gl_launch_by_chunk(gl_plan *plan, bool backward, gl_capacity capacity) {
  const int tile = gl_choose_tile(plan, backward, capacity);
  const int64_t units = set_teams_of_chunks(plan, tile);
  if (backward || plan->reduction == GPULOSS_NONE) {
    set_blocks(plan, divide_up(units, chunks_per_team(plan, units, POINTWISE_CHUNKS, capacity)),
               INT32_MAX);
  } else {
    set_blocks(plan, units, resident_blocks(plan, capacity));
  }
}

void gl_launch_step_by_chunk(gl_plan *plan, gl_capacity capacity) {
  const int64_t units = set_teams_of_chunks(plan, gl_choose_tile(plan, true, capacity));
  set_blocks(plan, units, resident_blocks(plan, capacity));
}

void gl_launch_by_row_chunk(gl_plan *plan, gl_capacity capacity) {
  gl_launch *launch = &plan->launch;
  const int tile = gl_choose_row_tile(plan, capacity);
  const int64_t units = set_teams_of_chunks(plan, tile);
  const int64_t each = chunks_per_team(plan, units, ROWWISE_CHUNKS, capacity);
  launch->runs = divide_up(launch->chunks, each);
  launch->run = (uint32_t)divide_up(launch->chunks, larger(1, launch->runs));
  set_blocks(plan, divide_up(plan->rows * launch->runs, each / larger(1, launch->run)), INT32_MAX);
}
