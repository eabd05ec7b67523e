/* A lattice job's passes over its logits, whether those are given or come from a joint network. */
#ifndef GL_CORE_LATTICE_PASSES_H
#define GL_CORE_LATTICE_PASSES_H

#include "core/lattice/lattice.h"
#include "core/products/driver.h"

typedef struct gl_lattice_work {
  const gl_job *job;
  const gl_real_lattice_steps *steps;
  gl_context context; /* whose workspace is the rowwise engine's */
  gl_lattice lattice;
  gl_joint joint;
  gl_matrix slopes; /* of a strip */
} gl_lattice_work;

/* Reads some rows' logits into the nodes, or with a `gradient` writes that. The tensors have the
 * window's rows, in order, and then the classes. */
gpuloss_status gl_pass_over_rows(const gl_lattice_work *work, const gl_window *window,
                                 const gpuloss_tensor *logits, const gpuloss_tensor *gradient);

/* Takes a strip's matrices from the workspace. */
void gl_plan_joint(gl_lattice_work *work, gl_arena *arena);
gpuloss_status gl_pass_over_joint(const gl_lattice_work *work, bool differentiates);

gpuloss_status gl_run_lattice(const gl_job *job);

#endif
