/* The ABI's entry points: validate, plan, and hand over to an engine. */
#include "core/heads.h"

/* A forward pass that also writes gradients: in one pass if the backend can, and else in two. */
static gpuloss_status run_step(const gl_job *job, gl_engine engine, gl_plan *forward,
                               const gl_context *context) {
  gl_job with_gradients = *job;
  with_gradients.backward = true;
  gl_plan backward;
  GL_TRY(gl_make_plan(&with_gradients, &backward));
  if (job->backend->step) {
    gl_plan both = backward;
    const gpuloss_status status = job->backend->step(&both, context);
    if (status != GPULOSS_UNSUPPORTED) return status;
  }
  GL_TRY(engine(forward, false, context));
  GL_TRY(job->backend->save_guess(&backward, context));
  return engine(&backward, true, context);
}

static gpuloss_status run_engine(const gl_job *job, gl_engine engine) {
  const gl_context context = gl_context_of(job);
  gl_plan plan;
  GL_TRY(gl_make_plan(job, &plan));
  if (job->expects) return run_step(job, engine, &plan, &context);
  return engine(&plan, job->backward, &context);
}

gpuloss_status gl_run_pointwise(const gl_job *job) {
  return run_engine(job, job->backend->pointwise);
}

gpuloss_status gl_run_rowwise(const gl_job *job) { return run_engine(job, job->backend->rowwise); }

static gpuloss_status run(const gpuloss_call *call, bool backward, gpuloss_report *report) {
  gpuloss_report unread;
  gl_job job = {.report = report ? report : &unread, .backward = backward};
  job.report->saved_bytes = job.report->workspace_bytes = 0;
  job.report->message[0] = '\0';
  gl_descriptors own;
  GL_TRY(gl_read_descriptors(&job, call, &own));
  GL_TRY(gl_check_options(&job));
  if (own.call.head_count != 0) return gl_run_heads(&job);
  GL_TRY(gl_validate(&job));
  return job.loss->run(&job);
}

gpuloss_status gpuloss_forward(const gpuloss_call *call, gpuloss_report *report) {
  return run(call, false, report);
}

gpuloss_status gpuloss_backward(const gpuloss_call *call, gpuloss_report *report) {
  return run(call, true, report);
}

int gpuloss_version(void) { return GPULOSS_VERSION; }

int gpuloss_has_cuda(void) { return GL_WITH_CUDA; }
