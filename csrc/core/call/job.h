/* One call on its way through the core, and the steps that act on it. */
#ifndef GL_CORE_CALL_JOB_H
#define GL_CORE_CALL_JOB_H

#include "core/base/elements.h"
#include "core/base/report.h"
#include "core/call/registry.h"

enum { GL_MAX_AXES = 64, GL_MAX_HEADS = 2 };

static inline int64_t gl_round_up(int64_t value, int64_t step) {
  return (value + step - 1) / step * step;
}

typedef struct gl_shape {
  int32_t ndim;
  int64_t sizes[GL_MAX_AXES];
} gl_shape;

typedef struct gl_job {
  const gpuloss_call *call;
  gpuloss_report *report;
  bool backward;
  const struct gl_backend *backend;
  /* The rest is derived by gl_check_options and gl_validate. */
  const gl_entry *loss;
  bool wide, weighted;
  bool expects;       /* forward writes the gradients for an expected upstream gradient */
  int32_t class_axis; /* the axis of `shape` that the terms lack, or -1 */
  gl_shape shape;     /* of a gradient */
  int64_t term_count;
  size_t saved_bytes; /* without the expected gradient, which follows */
} gl_job;

static inline bool gl_is_overlap(const gl_job *job) {
  return job->loss->info.engine == GPULOSS_OVERLAPS;
}

static inline bool gl_is_lattice(const gl_job *job) {
  return job->loss->info.engine == GPULOSS_LATTICE;
}

/* Of an overlap loss: the target has a number for each class. */
static inline bool gl_has_dense_target(const gl_job *job) {
  return job->call->inputs[1].ndim == job->call->inputs[0].ndim;
}

/* The inputs that broadcast together and may have gradients come first. */
static inline int gl_leading_inputs(const gl_job *job) {
  if (gl_is_overlap(job)) return 1 + gl_has_dense_target(job);
  const int label = job->loss->info.label_input;
  return label ? label : job->call->input_count;
}

static inline bool gl_scales_later(const gl_job *job) {
  return (job->call->flags & GPULOSS_SCALED_LATER) != 0;
}

static inline gl_context gl_context_of(const gl_job *job) {
  const gpuloss_call *call = job->call;
  return (gl_context){call->stream, call->workspace, call->workspace_bytes, job->report};
}

/* Of a parameter that holds a class. */
static inline int64_t gl_as_index(double index) {
  return index >= 0x1p63 ? INT64_MAX : index > -0x1p63 ? (int64_t)index : INT64_MIN;
}

/* A power of two above the number of terms. In such units, a sum over them is as finite as each. */
static inline double gl_term_unit(const gl_job *job) {
  return ldexp(1, ilogb((double)job->term_count + 1) + 1);
}

/* The caller's structs, in this version's sizes. */
typedef struct gl_descriptors {
  gpuloss_call call;
  gpuloss_head heads[GL_MAX_HEADS];
} gl_descriptors;

/* Fills in `own`, and makes it the job's call. */
gpuloss_status gl_read_descriptors(gl_job *job, const gpuloss_call *given, gl_descriptors *own);

gpuloss_status gl_read_scaling(const gl_job *job, const gpuloss_scaling *given,
                               gpuloss_scaling *own);

/* Comes before gl_validate: finds the loss, and checks the counts, the enums and the parameters. */
gpuloss_status gl_check_options(gl_job *job);
gpuloss_status gl_check_parameters(const gl_job *job);
/* The call's parameter of this name, or `otherwise` if the loss has none. */
double gl_parameter_named(const gl_job *job, const char *name, double otherwise);
gpuloss_status gl_check_tensor(const gl_job *job, const gpuloss_tensor *tensor, const char *name,
                               bool floating);
gpuloss_status gl_check_shape(const gl_job *job, const gpuloss_tensor *tensor, const char *name,
                              const gl_shape *shape, bool may_broadcast);
gpuloss_status gl_check_scalar(const gl_job *job, const gpuloss_tensor *tensor, const char *name,
                               bool floating);
gpuloss_status gl_check_writable(const gl_job *job, const gpuloss_tensor *tensor, const char *name);
/* The product of the sizes, or -1 if that is negative or too large. */
int64_t gl_element_count(const int64_t *sizes, int ndim);
gpuloss_status gl_check_gradients(const gl_job *job);
gpuloss_status gl_check_expectation(gl_job *job);
gpuloss_status gl_check_site(const gl_job *job);
gpuloss_status gl_check_guess(const gl_job *job);
gpuloss_status gl_validate(gl_job *job);
gpuloss_status gl_validate_scaling(const gl_job *job, const gpuloss_scaling *scaling);

/* The largest steepest slope among the float16 gradients, or 0 if there are none. */
double gl_float16_slope(const gl_job *job);

#define GL_INVALID(job, ...) gl_fail((job)->report, GPULOSS_INVALID_ARGUMENT, __VA_ARGS__)

#endif
