/* The launch for rows that stay in shared memory. See resident_rows.cuh. */
#include "core/plan/launch.h"

enum {
  SMALLEST_TEAM_LOG2 = 2, /* more teams would fill shared memory with briefs */
  RAGGED_TEAM_LOG2 = 4,   /* which has a lane for each edge */
  CHUNKS_PER_MERGE = 4,   /* what a block could read while its cluster merges */
  CHUNKS_TO_SPLIT = 4,    /* of a team that grows to fill the GPU */
  PREFETCHED_PART = 6,    /* more of a row crowds the L2 cache, and pays only where loads wait */
  SHORTEST_PREFETCHED = 384
};

static int64_t briefs_bytes(const gl_launch *launch) {
  return (int64_t)(launch->threads >> launch->team_log2) * GL_BRIEFS * GL_BRIEF_BYTES;
}

/* How many blocks' rows the GPU holds at once in clusters of `parts`; 0 if a row does not fit. */
static int64_t rows_at_once(const gl_launch *launch, int64_t parts, const gl_residence *way,
                            int64_t blocks) {
  const int64_t bytes = divide_up(launch->chunks, parts) * launch->slot_bytes;
  if (bytes + briefs_bytes(launch) + (parts > 1 ? GL_INBOX_BYTES : 0) > way->shared_bytes) return 0;
  return parts > 1 ? smaller(blocks / parts, way->clusters[parts]) : blocks;
}

/* The size whose busiest block has the least to do, or 0 if none holds a row. A cluster lies within
 * one group of multiprocessors, so some sizes leave more of those idle than others. */
static int64_t best_cluster(const gl_plan *plan, const gl_residence *way, int64_t blocks) {
  if (rows_at_once(&plan->launch, 1, way, blocks) > 0) return 1;
  int64_t best = 0, least = INT64_MAX;
  for (int64_t parts = 2; parts <= GL_LARGEST_CLUSTER; parts++) {
    const int64_t rows = rows_at_once(&plan->launch, parts, way, blocks);
    if (rows == 0) continue;
    const int64_t work =
        divide_up(plan->rows, rows) * (divide_up(plan->launch.chunks, parts) + CHUNKS_PER_MERGE);
    if (work < least) best = parts, least = work;
  }
  return best;
}

/* The smallest that holds a row merges least, as long as there are rows for all. */
static void choose_team(gl_plan *plan, const gl_residence *way, int64_t blocks) {
  gl_launch *launch = &plan->launch;
  const int64_t packets = larger(1, plan->width / (GL_PACKET << launch->eights));
  for (launch->team_log2 = launch->ragged ? RAGGED_TEAM_LOG2 : SMALLEST_TEAM_LOG2;;
       launch->team_log2++) {
    const int64_t team = 1 << launch->team_log2;
    const bool lacks_rows = plan->rows < ROWS_PER_TEAM * (blocks * launch->threads / team);
    launch->chunks = divide_up(packets, team);
    const bool grows = lacks_rows && launch->chunks >= CHUNKS_TO_SPLIT;
    if (team == launch->threads || (!grows && rows_at_once(launch, 1, way, blocks) > 0)) return;
  }
}

static bool fit(gl_plan *plan, bool transforms, int multiprocessors, const gl_residence *way) {
  gl_launch *launch = &plan->launch;
  const int widened = launch->notes ? plan->input_count : transforms;
  const int64_t blocks = smaller((int64_t)multiprocessors * way->blocks, GL_MAX_PARTIAL_SUMS);
  launch->threads = way->threads;
  launch->planes = (uint32_t)(plan->input_count + (launch->eights ? widened : 0));
  launch->slot_bytes = launch->planes * GL_PACKET_BYTES * (uint32_t)way->threads;
  choose_team(plan, way, blocks);
  const int64_t parts = best_cluster(plan, way, blocks);
  if (parts == 0) return false;
  const int64_t needed = divide_up(plan->rows, way->threads >> launch->team_log2);
  launch->blocks = (uint32_t)smaller(needed, rows_at_once(launch, parts, way, blocks));
  launch->parts = (uint32_t)parts;
  launch->leap = launch->parts << launch->team_log2;
  launch->briefs = (uint32_t)divide_up(launch->chunks, parts) * launch->slot_bytes;
  launch->staged_bytes = launch->briefs + (uint32_t)briefs_bytes(launch);
  const int64_t share = divide_up(plan->width, parts);
  const int part = way->blocks == 1 ? 1 : PREFETCHED_PART;
  launch->prefetched = share < SHORTEST_PREFETCHED ? 0 : (uint32_t)(share / part);
  return true;
}

bool gl_launch_by_resident_row(gl_plan *plan, gl_pass pass, gl_row_needs needs, int multiprocessors,
                               const gl_residence *ways) {
  if (plan->width == 0 || plan->rows == 0 || !moves_along_rows(plan->inputs) ||
      !gl_choose_row_packets(plan, GL_ANY_STRIDE, 0))
    return false;
  gl_find_ends(plan);
  plan->launch.most_shared_bytes = (uint32_t)ways[GL_RESIDENCES - 1].shared_bytes;
  for (const gl_residence *way = ways; way < ways + GL_RESIDENCES; way++) {
    /* A lone block leaves its multiprocessor idle while it merges, which only a step makes up for.
     */
    if (way->blocks == 1 && pass != GL_STEP) break;
    gl_set_pass(plan, pass, needs.notes);
    if (fit(plan, needs.transforms, multiprocessors, way)) return true;
    plan->launch.notes = false; /* halves then take half the room */
    if (fit(plan, needs.transforms, multiprocessors, way)) return true;
  }
  return false;
}
