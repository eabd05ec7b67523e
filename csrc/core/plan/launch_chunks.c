/* Launches in which a team takes a few chunks, of any row. */
#include "core/plan/launch.h"

enum {
  SECTOR_TEAM_LOG2 = 3, /* the smallest team that still reads whole 32-byte sectors */
  POINTWISE_CHUNKS = 2,
  ROWWISE_CHUNKS = 4
};

/* Returns the number of units. */
static int64_t set_teams_of_chunks(gl_plan *plan, int tile, int largest_log2) {
  gl_launch *launch = &plan->launch;
  /* Smaller teams until the last chunk of each row leaves at most an eighth of the threads idle. */
  for (launch->team_log2 = covering_team_log2(plan, tile, plan->width, largest_log2);;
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

static int64_t summing_blocks(const gl_plan *plan, gl_capacity capacity) {
  return smaller(resident_blocks(plan, capacity), GL_MAX_SUMMING_BLOCKS);
}

/* The inputs' dtype, if they have only one and all move in packets, with up to two row axes. */
static int32_t packed_dtype(const gl_plan *plan) {
  if (plan->row_dims > 2) return GPULOSS_ABSENT;
  for (int i = 0; i < plan->input_count; i++) {
    if (!plan->inputs[i].packed || plan->inputs[i].dtype != plan->inputs[0].dtype)
      return GPULOSS_ABSENT;
  }
  return plan->inputs[0].dtype;
}

/* Of a pointwise plan. Returns the number of units. */
static int64_t choose_units(gl_plan *plan, gl_pass pass, gl_capacity capacity) {
  plan->launch.pass = pass;
  gl_flatten_if_faster(plan, pass);
  gl_choose_tile(plan, pass == GL_BACKWARD, capacity);
  plan->launch.alike = packed_dtype(plan);
  const int largest_log2 = plan->column_sums ? WARP_LOG2 : GL_BLOCK_LOG2;
  const int64_t units = set_teams_of_chunks(plan, capacity.plain_tile, largest_log2);
  if (plan->launch.plain) prepare_division(&plan->launch, (uint64_t)plan->launch.chunks);
  return units;
}

void gl_launch_by_chunk(gl_plan *plan, gl_pass pass, gl_capacity capacity) {
  const int64_t units = choose_units(plan, pass, capacity);
  if (pass == GL_BACKWARD || (pass == GL_FORWARD && !gl_has_totals(plan))) {
    set_blocks(plan, divide_up(units, chunks_per_team(plan, units, POINTWISE_CHUNKS, capacity)),
               INT32_MAX);
  } else {
    set_blocks(plan, units, summing_blocks(plan, capacity));
  }
}

/* How many groups of rows may each leave a row of partial sums. */
static int64_t most_row_groups(const gl_plan *plan) {
  const int64_t busy = divide_up(plan->rows, GL_BLOCK >> WARP_LOG2);
  return larger(1, smaller(busy, GL_MAX_PARTIAL_COLUMNS / plan->width));
}

size_t gl_column_workspace_bytes(const gl_plan *plan) {
  if (!plan->column_sums || most_row_groups(plan) == 1) return 0;
  const int64_t numbers =
      __builtin_popcount(plan->column_sums) * most_row_groups(plan) * plan->width;
  return GL_SUM_WORKSPACE_BYTES + (size_t)(numbers * gl_dtype_bytes(gl_real_dtype(plan->wide)));
}

/* A block keeps to one chunk's columns, and its teams take different rows. */
void gl_launch_by_columns(gl_plan *plan, gl_pass pass, gl_capacity capacity) {
  gl_launch *launch = &plan->launch;
  set_blocks(plan, choose_units(plan, pass, capacity), summing_blocks(plan, capacity));
  const int64_t each = chunk_length(plan, capacity.plain_tile, GL_BLOCK_LOG2) * (int)sizeof(double);
  launch->staged_bytes = (uint32_t)(each * __builtin_popcount(gl_summed_inputs(plan)));
  launch->most_shared_bytes = (uint32_t)(each * (GL_MAX_INPUTS - 1)); /* not all are summed */
  if (!plan->column_sums) return;
  const int64_t busy = divide_up(plan->rows, GL_BLOCK >> launch->team_log2);
  /* Many chunks would leave much of a single wave of blocks empty. */
  const int64_t resident = resident_blocks(plan, capacity);
  const int64_t blocks = launch->chunks * 8 > resident ? 2 * resident : resident;
  const int64_t fitting = smaller(blocks, GL_MAX_SUMMING_BLOCKS) / launch->chunks;
  const int64_t groups = larger(1, smaller(smaller(busy, fitting), most_row_groups(plan)));
  launch->row_groups = launch->chunks > GL_MAX_SHARED_CHUNKS ? 1 : (uint32_t)groups;
  launch->blocks = (uint32_t)(launch->row_groups * launch->chunks);
}

bool gl_can_step_by_chunk(const gl_plan *plan) {
  /* The gradient of the weights that a mean divides by needs that mean. */
  if (plan->counts_weights && plan->gradients[plan->input_count - 1].dtype != GPULOSS_ABSENT)
    return false;
  /* The slot has room for so many blocks' sums, and for two gradients beside them. */
  return plan->launch.blocks <= GL_MAX_PARTIAL_SUMS && __builtin_popcount(plan->whole_sums) <= 2;
}

void gl_launch_by_row_chunk(gl_plan *plan, gl_capacity capacity) {
  gl_launch *launch = &plan->launch;
  const int tile = gl_choose_row_tile(plan, capacity);
  launch->rows_first =
      !launch->plain && has_adjacent_rows(plan) && plan->row_sizes[0] >= 1 << SECTOR_TEAM_LOG2;
  const int64_t units = set_teams_of_chunks(plan, tile, launch->rows_first ? 0 : GL_BLOCK_LOG2);
  const int64_t each = chunks_per_team(plan, units, ROWWISE_CHUNKS, capacity);
  launch->runs = divide_up(launch->chunks, each);
  launch->run = (uint32_t)divide_up(launch->chunks, larger(1, launch->runs));
  set_blocks(plan, divide_up(plan->rows * launch->runs, each / larger(1, launch->run)), INT32_MAX);
}
