#include "core/call/lattice_inputs.h"

#include <inttypes.h>

#define INVALID(...) GL_INVALID(job, __VA_ARGS__)

static gpuloss_status check_axes(const gl_job *job, int input, int axes) {
  const gpuloss_tensor *tensor = &job->call->inputs[input];
  const char *name = job->loss->input_names[input];
  if (gl_lattice_differentiates(input)) {
    GL_TRY(gl_check_tensor(job, tensor, name, true));
  } else if (gl_is_floating(tensor->dtype)) {
    return INVALID("%s must hold integers, but has dtype %d", name, tensor->dtype);
  }
  if (tensor->ndim != axes)
    return INVALID("%s has %d axes where %d are expected", name, tensor->ndim, axes);
  for (int axis = 0; axis < axes; axis++) {
    if (tensor->sizes[axis] > GPULOSS_MAX_SIDE)
      return gl_fail(job->report, GPULOSS_UNSUPPORTED,
                     "%s has size %" PRId64 " on axis %d, past the limit of 2^28", name,
                     tensor->sizes[axis], axis);
  }
  return GPULOSS_OK;
}

static gpuloss_status check_sizes(const gl_job *job, int input, gl_shape shape) {
  return gl_check_shape(job, &job->call->inputs[input], job->loss->input_names[input], &shape,
                        false);
}

static int wide_product_dtype(const gl_job *job) {
  return gl_real_dtype(job->call->inputs[GL_JOINT_WEIGHT].dtype == GPULOSS_FLOAT64);
}

static gpuloss_status check_joint(const gl_job *job) {
  const gpuloss_tensor *inputs = job->call->inputs;
  if (!job->call->multiply) return INVALID("%s needs multiply", job->call->loss);
  if (job->call->strip_rows < 0) return INVALID("strip_rows is negative");
  GL_TRY(check_axes(job, GL_PREDICTIONS, 3));
  GL_TRY(check_axes(job, GL_JOINT_WEIGHT, 2));
  const int64_t *encoded = inputs[GL_LOGITS].sizes, classes = inputs[GL_JOINT_WEIGHT].sizes[0];
  GL_TRY(check_sizes(job, GL_PREDICTIONS,
                     (gl_shape){3, {encoded[0], inputs[GL_PREDICTIONS].sizes[1], encoded[2]}}));
  GL_TRY(check_sizes(job, GL_JOINT_WEIGHT, (gl_shape){2, {classes, encoded[2]}}));
  const int64_t nodes[] = {encoded[0], encoded[1], inputs[GL_PREDICTIONS].sizes[1]};
  if (gl_element_count(nodes, 3) < 0)
    return gl_fail(job->report, GPULOSS_UNSUPPORTED, "the lattice has more than 2^54 nodes");
  if (job->call->input_count <= GL_JOINT_BIAS) return GPULOSS_OK;
  if (inputs[GL_JOINT_BIAS].dtype != wide_product_dtype(job))
    return INVALID("the bias has dtype %d where %d is expected", inputs[GL_JOINT_BIAS].dtype,
                   wide_product_dtype(job));
  return check_sizes(job, GL_JOINT_BIAS, (gl_shape){1, {classes}});
}

gpuloss_status gl_check_joint_gradient(const gl_job *job, const gpuloss_tensor *gradient) {
  if (gradient->dtype != wide_product_dtype(job))
    return INVALID("a gradient has dtype %d where %d is expected", gradient->dtype,
                   wide_product_dtype(job));
  if (gl_element_count(gradient->sizes, gradient->ndim) == 0) return GPULOSS_OK;
  int64_t stride = 1;
  for (int axis = gradient->ndim - 1; axis >= 0; stride *= gradient->sizes[axis--]) {
    if (gradient->sizes[axis] > 1 && gradient->strides[axis] != stride)
      return INVALID("the gradients of %s must be contiguous", job->call->loss);
  }
  return GPULOSS_OK;
}

gpuloss_status gl_check_lattice(const gl_job *job) {
  const gpuloss_tensor *targets = &job->call->inputs[GL_TARGETS];
  GL_TRY(check_axes(job, GL_LOGITS, gl_transduces(job) && !gl_has_joint(job) ? 4 : 3));
  GL_TRY(check_axes(job, GL_TARGETS, !gl_transduces(job) && targets->ndim == 1 ? 1 : 2));
  if (gl_has_joint(job)) GL_TRY(check_joint(job));
  const gl_lattice_sizes sizes = gl_size_lattice(job);
  if (targets->ndim == 2)
    GL_TRY(check_sizes(job, GL_TARGETS, (gl_shape){2, {sizes.sequences, targets->sizes[1]}}));
  for (int lengths = GL_INPUT_LENGTHS; lengths <= GL_TARGET_LENGTHS; lengths++) {
    GL_TRY(check_axes(job, lengths, 1));
    GL_TRY(check_sizes(job, lengths, (gl_shape){1, {sizes.sequences}}));
  }
  if (sizes.rows_per_frame == 0) return INVALID("the axis of U + 1 predictions is empty");
  const double blank = gl_parameter_named(job, "blank", 0);
  if (blank >= (double)sizes.classes)
    return INVALID("blank is %g, but there are %" PRId64 " classes", blank, sizes.classes);
  if (gl_element_count((const int64_t[]){sizes.frames, sizes.columns}, 2) < 0)
    return gl_fail(job->report, GPULOSS_UNSUPPORTED, "the lattice has more than 2^54 nodes");
  return GPULOSS_OK;
}

gl_lattice_sizes gl_size_lattice(const gl_job *job) {
  const gpuloss_tensor *inputs = job->call->inputs, *targets = &inputs[GL_TARGETS];
  const int64_t *first = inputs[GL_LOGITS].sizes;
  if (!gl_transduces(job))
    return (gl_lattice_sizes){
        .sequences = first[1],
        .frames = first[0],
        .classes = first[2],
        .rows_per_frame = 1,
        .rows = first[0] * first[1],
        .columns = gl_element_count(targets->sizes, targets->ndim) + first[1]};
  const int64_t predictions = gl_has_joint(job) ? inputs[GL_PREDICTIONS].sizes[1] : first[2];
  return (gl_lattice_sizes){
      .sequences = first[0],
      .frames = first[1],
      .classes = gl_has_joint(job) ? inputs[GL_JOINT_WEIGHT].sizes[0] : first[3],
      .rows_per_frame = predictions,
      .rows = first[0] * first[1] * predictions,
      .columns = first[0] * predictions};
}

int64_t gl_saved_lattice_numbers(const gl_job *job) {
  const gl_lattice_sizes sizes = gl_size_lattice(job);
  return 2 * (sizes.rows + sizes.frames * sizes.columns);
}
