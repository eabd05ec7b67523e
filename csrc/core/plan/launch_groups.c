/* The launch that sums gradients over groups of rows. A block takes a chunk of the columns, in some
 * rows of one group. */
#include "core/plan/launch.h"

enum { ENOUGH_BLOCKS = 2048, FEWEST_ROWS_PER_TEAM = 8 };

static gl_launch launch_for(const gl_plan *plan) {
  gl_launch launch = {.threads = GL_BLOCK, .parts = 1};
  /* Where neighbours in memory are rows, a warp spans rows. */
  const int largest_log2 = plan->inputs[0].column_stride > 1 ? 0 : WARP_LOG2;
  while (launch.team_log2 < largest_log2 && GL_PACKET << launch.team_log2 < plan->width)
    launch.team_log2++;
  launch.chunks = divide_up(plan->width, GL_PACKET << launch.team_log2);
  const int64_t units = plan->groups * launch.chunks, teams = GL_BLOCK >> launch.team_log2;
  launch.row_groups = (uint32_t)smaller(divide_up(ENOUGH_BLOCKS, units),
                                        divide_up(plan->group_size, teams * FEWEST_ROWS_PER_TEAM));
  launch.blocks = (uint32_t)smaller(units * launch.row_groups, INT64_C(2) * ENOUGH_BLOCKS);
  return launch;
}

void gl_launch_by_groups(gl_plan *plan) { plan->launch = launch_for(plan); }

size_t gl_group_workspace_bytes(const gl_plan *plan) {
  const int64_t shares = launch_for(plan).row_groups;
  if (shares == 1) return 0;
  return (size_t)(__builtin_popcount(plan->group_sums) * shares * plan->groups * plan->width) *
         sizeof(double);
}
