/* Hands a job's plans to an engine. */
#include "core/plan/planning.h"

/* A forward pass that also writes gradients: in one pass if the backend can, and else in two. */
static gpuloss_status run_step(const gl_job *job, gl_engine engine, gl_plan *forward,
                               const gl_context *context) {
  gl_job with_gradients = *job;
  with_gradients.backward = true;
  gl_plan backward;
  GL_TRY(gl_make_plan(&with_gradients, &backward));
  if (job->backend->step) {
    gl_plan both = backward;
    if (both.tames_guess) both.row_statistics = NULL; /* no backward pass will read them */
    const gpuloss_status status = job->backend->step(&both, context);
    if (status != GPULOSS_UNSUPPORTED) return status;
  }
  GL_TRY(engine(forward, false, context));
  if (backward.guess) GL_TRY(job->backend->save_guess(&backward, context));
  if (backward.reduction == GPULOSS_NONE) { /* the guess is each term's, as in a sum */
    backward.reduction = GPULOSS_SUM;
    backward.output = (gl_operand){0};
  }
  return engine(&backward, true, context);
}

gpuloss_status gl_run_job(const gl_job *job) {
  const gl_engine engine = job->class_axis < 0 ? job->backend->pointwise : job->backend->rowwise;
  const gl_context context = gl_context_of(job);
  gl_plan plan;
  GL_TRY(gl_make_plan(job, &plan));
  if (job->expects) return run_step(job, engine, &plan, &context);
  return engine(&plan, job->backward, &context);
}
