#include "core/call/overlap_inputs.h"

#include <inttypes.h>

#define INVALID(...) GL_INVALID(job, __VA_ARGS__)

static gpuloss_status check_target(const gl_job *job) {
  const gpuloss_tensor *input = &job->call->inputs[0], *target = input + 1;
  gl_shape shape = {0};
  for (int axis = 0; axis < input->ndim; axis++) {
    if (axis != job->class_axis || gl_has_dense_target(job))
      shape.sizes[shape.ndim++] = input->sizes[axis];
  }
  return gl_check_shape(job, target, "target", &shape, false);
}

static gpuloss_status check_surprise(const gl_job *job, gl_activation activation) {
  const gpuloss_call *call = job->call;
  if (activation == GL_NO_ACTIVATION) return INVALID("%s needs an activation", call->loss);
  if (job->loss->info.outputs == 1 && call->reduction == GPULOSS_NONE)
    return INVALID("%s must be reduced", call->loss);
  if (call->host_divisor || call->divisor.dtype != GPULOSS_ABSENT)
    return INVALID("%s has two means, and takes no divisor", call->loss);
  return GPULOSS_OK;
}

gpuloss_status gl_check_overlaps(const gl_job *job) {
  const gpuloss_tensor *input = &job->call->inputs[0];
  GL_TRY(gl_check_tensor(job, input, "input", true));
  GL_TRY(check_target(job));
  const gl_shape classes = {1, {input->sizes[job->class_axis]}};
  if (job->weighted) GL_TRY(gl_check_shape(job, input + 2, "the class weight", &classes, false));
  const gl_activation activation = (gl_activation)gl_parameter_named(job, "activation", 0);
  if (classes.sizes[0] < (activation == GL_SOFTMAX ? 2 : 1))
    return INVALID("input has %" PRId64 " classes, but a softmax needs 2 and a sigmoid 1",
                   classes.sizes[0]);
  if (classes.sizes[0] > GPULOSS_MAX_OVERLAP_CLASSES)
    return gl_fail(job->report, GPULOSS_UNSUPPORTED, "%" PRId64 " classes are past the limit of %d",
                   classes.sizes[0], GPULOSS_MAX_OVERLAP_CLASSES);
  if (input->sizes[0] > GPULOSS_MAX_SIDE)
    return gl_fail(job->report, GPULOSS_UNSUPPORTED,
                   "%" PRId64 " images are past the limit of 2^28", input->sizes[0]);
  return job->loss->declared->overlaps.adds_surprise ? check_surprise(job, activation) : GPULOSS_OK;
}

gl_shape gl_overlap_terms(const gl_job *job) {
  const int64_t images = job->shape.sizes[0], classes = job->shape.sizes[1];
  if (gl_parameter_named(job, "batch", 0) != 0) return (gl_shape){1, {classes}};
  return (gl_shape){2, {images, classes}};
}
