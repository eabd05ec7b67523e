/* From a checked job to a plan, and on to an engine. */
#ifndef GL_CORE_PLAN_PLANNING_H
#define GL_CORE_PLAN_PLANNING_H

#include "core/call/job.h"
#include "core/plan/backend.h"

/* Lays out the job's operands and fills in all of the plan but `launch`. */
gpuloss_status gl_make_plan(const gl_job *job, gl_plan *plan);

/* Only the output, the upstream gradient and the guess, for an engine that counts its own terms. */
gpuloss_status gl_plan_totals(const gl_job *job, gl_plan *plan);

/* Runs a pointwise or rowwise job. */
gpuloss_status gl_run_job(const gl_job *job);

/* Plans the identity of `numbers`, with the rest as `call` has it. It is a backward pass if that
 * has gradients. Of `outer`, these two use only the backend and the report. */
gpuloss_status gl_plan_identity(const gl_job *outer, gpuloss_call call,
                                const gpuloss_tensor *numbers, bool wide, gl_plan *plan);
/* `host_guess` serves if the scaling has no guess. */
gpuloss_status gl_scale(const gl_job *outer, const gpuloss_scaling *scaling, double host_guess);

#endif
