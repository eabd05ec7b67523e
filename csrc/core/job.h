/* One call on its way through the core, and the steps that act on it. */
#ifndef GL_CORE_JOB_H
#define GL_CORE_JOB_H

#include "core/backend.h"

enum { GL_MAX_AXES = 64, GL_MAX_HEADS = 2 };

typedef struct gl_shape {
  int32_t ndim;
  int64_t sizes[GL_MAX_AXES];
} gl_shape;

typedef struct gl_job gl_job;

typedef struct gl_loss {
  gpuloss_loss_info info;
  const struct gl_parameter *parameters;
  int32_t formula; /* for a strips loss, a gl_pair_loss */
  gl_label_kind label;
  gl_weight_kind weight;
  gpuloss_status (*run)(const gl_job *job);
} gl_loss;

struct gl_job {
  const gpuloss_call *call;
  gpuloss_report *report;
  bool backward;
  /* The rest is derived by gl_check_options and gl_validate. */
  const gl_loss *loss;
  const gl_backend *backend;
  bool wide, weighted;
  bool expects;       /* forward writes the gradients for an expected upstream gradient */
  int32_t class_axis; /* the axis of `shape` that the terms lack, or -1 */
  gl_shape shape;     /* of a gradient */
  int64_t term_count;
  size_t saved_bytes; /* without the expected gradient, which follows */
};

/* The inputs that broadcast together and may have gradients come first. */
static inline int gl_leading_inputs(const gl_job *job) {
  const int label = job->loss->info.label_input;
  return label ? label : job->call->input_count;
}

static inline gl_context gl_context_of(const gl_job *job) {
  const gpuloss_call *call = job->call;
  return (gl_context){call->stream, call->workspace, call->workspace_bytes, job->report};
}

/* A power of two above the number of terms. In such units, a sum over them is as finite as each. */
static inline double gl_term_unit(const gl_job *job) {
  return ldexp(1, ilogb((double)job->term_count + 1) + 1);
}

const gl_loss *gl_find_loss(const char *name);

/* The caller's structs, in this version's sizes. */
typedef struct gl_descriptors {
  gpuloss_call call;
  gpuloss_head heads[GL_MAX_HEADS];
} gl_descriptors;

/* Fills in `own`, and makes it the job's call. */
gpuloss_status gl_read_descriptors(gl_job *job, const gpuloss_call *given, gl_descriptors *own);

/* Comes before gl_validate: finds the loss, and checks the counts, the enums and the parameters. */
gpuloss_status gl_check_options(gl_job *job);
gpuloss_status gl_check_parameters(const gl_job *job);
gpuloss_status gl_check_tensor(const gl_job *job, const gpuloss_tensor *tensor, const char *name,
                               bool floating);
gpuloss_status gl_check_shape(const gl_job *job, const gpuloss_tensor *tensor, const char *name,
                              const gl_shape *shape, bool may_broadcast);
gpuloss_status gl_check_gradients(const gl_job *job);
gpuloss_status gl_validate(gl_job *job);

#define GL_INVALID(job, ...) gl_fail((job)->report, GPULOSS_INVALID_ARGUMENT, __VA_ARGS__)

/* Lays out the job's operands and fills in all of the plan but `launch`. */
gpuloss_status gl_make_plan(const gl_job *job, gl_plan *plan);

gpuloss_status gl_run_pointwise(const gl_job *job);
gpuloss_status gl_run_rowwise(const gl_job *job);
gpuloss_status gl_run_pairs(const gl_job *job);

#endif
