/* What the host and CUDA engines each provide to the core. */
#ifndef GL_CORE_PLAN_BACKEND_H
#define GL_CORE_PLAN_BACKEND_H

#include "core/base/report.h"
#include "core/plan/plan.h"

#ifdef __cplusplus
extern "C" {
#endif

/* The workspace of a reduced forward pass whose stream has no slot of its own. */
enum { GL_SUM_WORKSPACE_BYTES = 16 + 4 * GL_MAX_SHARED_CHUNKS + 16 * GL_MAX_PARTIAL_SUMS };
/* Enough for any rowwise pass. */
enum { GL_ROW_WORKSPACE_BYTES = GL_SUM_WORKSPACE_BYTES + GL_MAX_ROW_PARTS * GL_ROW_PART_BYTES };

typedef gpuloss_status (*gl_engine)(gl_plan *plan, bool backward, const gl_context *context);

typedef struct gl_backend {
  gl_engine pointwise, rowwise;
  gpuloss_status (*save_guess)(const gl_plan *plan, const gl_context *context);
  /* Where the current device keeps a site's history, which starts as zeros. */
  gpuloss_status (*find_history)(int64_t site, const gl_context *context, uint32_t **history);
  /* Counts a rowwise plan's kept rows as a mean does. Unreduced, it writes 1 for each of those, and
   * 0 for the others. */
  gpuloss_status (*count_rows)(gl_plan *plan, const gl_context *context);
  /* Saves any guess, and runs forward and backward in one pass. Returns GPULOSS_UNSUPPORTED, having
   * done nothing, if it has no kernel for the plan. NULL if it never has. */
  gpuloss_status (*step)(gl_plan *plan, const gl_context *context);
  const struct gl_pair_steps *pairs;       /* see pairs.h */
  const struct gl_head_steps *heads;       /* see head_steps.h */
  const struct gl_overlap_steps *overlaps; /* see overlaps.h */
  const struct gl_lattice_steps *lattice;  /* see lattice.h */
} gl_backend;

/* What a kernel and a GPU can hold. */
typedef struct gl_capacity {
  int multiprocessors;
  int plain_blocks, general_blocks; /* of GL_BLOCK threads, resident on a multiprocessor */
  int plain_tile;                   /* of a pointwise kernel, also the general one's */
  bool shifts; /* the plain rowwise kernel loads inputs that are out of phase */
} gl_capacity;

/* A way to divide a multiprocessor among blocks that hold rows in shared memory. */
typedef struct gl_residence {
  int threads, blocks, shared_bytes;    /* the last is each block's */
  int clusters[GL_LARGEST_CLUSTER + 1]; /* by their size from 2 on: how many the GPU holds */
} gl_residence;

enum { GL_RESIDENCES = 3 }; /* with as many blocks, and then one fewer each */

/* What a rowwise formula asks of a kernel that holds its rows. */
typedef struct gl_row_needs {
  int passes; /* of sums, so 0 if it reads only its class's element */
  bool transforms, notes;
} gl_row_needs;

/* Each fills in plan->launch. Teams take chunks, of a pointwise or a rowwise plan, or rows. */
void gl_launch_by_chunk(gl_plan *plan, gl_pass pass, gl_capacity capacity);
void gl_launch_by_row_chunk(gl_plan *plan, gl_capacity capacity);
void gl_launch_by_row(gl_plan *plan, gl_capacity capacity);
/* If that gave each row several parts: the workspace for their sums, and the launch after them. */
size_t gl_part_workspace_bytes(const gl_plan *plan);
void gl_launch_merge_of_parts(gl_plan *plan);
/* A launch for rows that stay in shared memory, or in one team's registers. These return
 * false if they cannot. */
bool gl_launch_by_resident_row(gl_plan *plan, gl_pass pass, gl_row_needs needs, int multiprocessors,
                               const gl_residence *ways);
bool gl_launch_by_register_row(gl_plan *plan, int multiprocessors, int shared_bytes);
/* Likewise for short rows, on multiprocessors with `shared_bytes`. It also declines where another
 * launch is faster. */
bool gl_launch_by_sheet(gl_plan *plan, gl_pass pass, gl_row_needs needs, gl_capacity capacity,
                        int shared_bytes);
/* For a pointwise plan with summed gradients, and the workspace that it needs. */
void gl_launch_by_columns(gl_plan *plan, gl_pass pass, gl_capacity capacity);
size_t gl_column_workspace_bytes(const gl_plan *plan);
/* The sums over groups of rows, and the workspace that they need. */
void gl_launch_by_groups(gl_plan *plan);
size_t gl_group_workspace_bytes(const gl_plan *plan);
/* Whether the launch of a pointwise step can do all that its two passes would. */
bool gl_can_step_by_chunk(const gl_plan *plan);
/* A thread or a warp per row. */
void gl_launch_by_thread(gl_plan *plan, gl_capacity capacity);
void gl_launch_by_warp(gl_plan *plan, bool backward, gl_capacity capacity);
/* A thread per four adjacent rows. Returns false, and changes nothing, if the layout forbids it. */
bool gl_launch_across_rows(gl_plan *plan, gl_pass pass, gl_capacity capacity);
/* Whether such a thread can hold all its rows' classes. If so, this completes the launch. */
bool gl_hold_classes(gl_plan *plan, gl_pass pass);

#ifdef __cplusplus
}
#endif
#endif
