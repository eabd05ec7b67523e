/* From a checked job to a plan, and on to an engine. */
#ifndef GL_CORE_PLAN_PLANNING_H
#define GL_CORE_PLAN_PLANNING_H

#include "core/call/job.h"
#include "core/plan/backend.h"

/* Lays out the job's operands and fills in all of the plan but `launch`. */
gpuloss_status gl_make_plan(const gl_job *job, gl_plan *plan);

/* Runs a pointwise or rowwise job. */
gpuloss_status gl_run_job(const gl_job *job);

#endif
