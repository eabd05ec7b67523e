/* The functions of gpuloss.h. Nothing in the library calls them. */
#include "core/lattice/passes.h"
#include "core/overlaps/overlaps.h"
#include "core/products/heads.h"
#include "core/products/pairs_driver.h"

extern const gl_backend gl_host_backend, gl_cuda_backend;

static gpuloss_status choose_backend(gl_job *job, int device) {
  if (device == GPULOSS_HOST) {
    job->backend = &gl_host_backend;
    return GPULOSS_OK;
  }
  if (device != GPULOSS_CUDA) return GL_INVALID(job, "unknown device %d", device);
#if GL_WITH_CUDA
  job->backend = &gl_cuda_backend;
  return GPULOSS_OK;
#else
  return gl_fail(job->report, GPULOSS_UNSUPPORTED, "this build has no CUDA kernels");
#endif
}

static gpuloss_report *cleared(gpuloss_report *report, gpuloss_report *unread) {
  if (!report) return unread;
  report->saved_bytes = report->workspace_bytes = 0;
  report->message[0] = '\0';
  return report;
}

static gpuloss_status run(const gpuloss_call *call, bool backward, gpuloss_report *report) {
  gpuloss_report unread;
  gl_job job = {.report = cleared(report, &unread), .backward = backward};
  gl_descriptors own;
  GL_TRY(gl_read_descriptors(&job, call, &own));
  GL_TRY(gl_check_options(&job));
  GL_TRY(choose_backend(&job, own.call.device));
  if (own.call.head_count != 0) return gl_run_heads(&job);
  GL_TRY(gl_validate(&job));
  if (gl_is_lattice(&job)) return gl_run_lattice(&job);
  if (gl_is_overlap(&job)) return gl_run_overlaps(&job);
  return job.loss->info.engine == GPULOSS_STRIPS ? gl_run_pairs(&job) : gl_run_job(&job);
}

gpuloss_status gpuloss_forward(const gpuloss_call *call, gpuloss_report *report) {
  return run(call, false, report);
}

gpuloss_status gpuloss_backward(const gpuloss_call *call, gpuloss_report *report) {
  return run(call, true, report);
}

gpuloss_status gpuloss_scale(const gpuloss_scaling *scaling, gpuloss_report *report) {
  gpuloss_report unread;
  gl_job job = {.report = cleared(report, &unread)};
  gpuloss_scaling own;
  GL_TRY(gl_read_scaling(&job, scaling, &own));
  GL_TRY(choose_backend(&job, own.device));
  GL_TRY(gl_validate_scaling(&job, &own));
  return gl_scale(&job, &own, 1);
}

int gpuloss_version(void) { return GPULOSS_VERSION; }

int gpuloss_has_cuda(void) { return GL_WITH_CUDA; }

const gpuloss_loss_info *gpuloss_find_loss(const char *name) {
  const gl_entry *entry = gl_find_entry(name);
  return entry && !entry->declared->is_internal ? &entry->info : NULL;
}

const gpuloss_loss_info *gpuloss_loss_at(size_t index) {
  for (size_t i = 0; gl_entry_at(i); i++) {
    if (!gl_entry_at(i)->declared->is_internal && index-- == 0) return &gl_entry_at(i)->info;
  }
  return NULL;
}

double gpuloss_steepest_slope(const gpuloss_loss_info *loss, int input, const double *parameters) {
  const gl_loss *declared = gl_find_entry(loss->name)->declared;
  return declared->steepest ? declared->steepest(input, parameters) : HUGE_VAL;
}
