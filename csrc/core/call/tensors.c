/* Checks of one tensor. */
#include <inttypes.h>

#include "core/call/job.h"

#define INVALID(...) GL_INVALID(job, __VA_ARGS__)

int64_t gl_element_count(const int64_t *sizes, int ndim) {
  int64_t nonzero = 1;
  bool empty = false;
  for (int axis = 0; axis < ndim; axis++) {
    if (sizes[axis] == 0) {
      empty = true;
    } else if (sizes[axis] < 0 || __builtin_mul_overflow(nonzero, sizes[axis], &nonzero) ||
               nonzero > GPULOSS_MAX_ELEMENTS) {
      return -1;
    }
  }
  return empty ? 0 : nonzero;
}

static bool spans_too_far(int64_t size, int64_t stride) {
  int64_t span;
  if (size <= 1) return false;
  return __builtin_mul_overflow(size, stride, &span) || span > GPULOSS_MAX_ELEMENTS ||
         span < -GPULOSS_MAX_ELEMENTS;
}

gpuloss_status gl_check_tensor(const gl_job *job, const gpuloss_tensor *tensor, const char *name,
                               bool floating) {
  if (tensor->dtype <= GPULOSS_ABSENT || tensor->dtype > GPULOSS_INT64)
    return INVALID("%s has unknown dtype %d", name, tensor->dtype);
  if (floating && !gl_is_floating(tensor->dtype))
    return INVALID("%s must be floating, but has dtype %d", name, tensor->dtype);
  if (tensor->ndim < 0 || tensor->ndim > GL_MAX_AXES)
    return INVALID("%s has %d axes, outside 0 to %d", name, tensor->ndim, GL_MAX_AXES);
  if (tensor->ndim > 0 && !(tensor->sizes && tensor->strides))
    return INVALID("%s lacks sizes or strides", name);
  const int64_t count = gl_element_count(tensor->sizes, tensor->ndim);
  if (count < 0) return INVALID("%s has a negative size or more than 2^54 elements", name);
  for (int axis = 0; axis < tensor->ndim; axis++) {
    if (spans_too_far(tensor->sizes[axis], tensor->strides[axis]))
      return INVALID("%s spans more than 2^54 elements on axis %d", name, axis);
  }
  if (count > 0 && !tensor->data) return INVALID("%s has no data", name);
  if (count > 0 && (uintptr_t)tensor->data % (uintptr_t)gl_dtype_bytes(tensor->dtype) != 0)
    return INVALID("%s is not aligned to its element size", name);
  return GPULOSS_OK;
}

gpuloss_status gl_check_shape(const gl_job *job, const gpuloss_tensor *tensor, const char *name,
                              const gl_shape *shape, bool may_broadcast) {
  const int missing = shape->ndim - tensor->ndim;
  if (missing < 0 || (missing > 0 && !may_broadcast))
    return INVALID("%s has %d axes where %d are expected", name, tensor->ndim, shape->ndim);
  for (int axis = 0; axis < tensor->ndim; axis++) {
    const int64_t size = tensor->sizes[axis], expected = shape->sizes[missing + axis];
    if (size != expected && !(may_broadcast && size == 1))
      return INVALID("%s has size %" PRId64 " on axis %d where %" PRId64 " is expected", name, size,
                     axis, expected);
  }
  return GPULOSS_OK;
}

gpuloss_status gl_check_scalar(const gl_job *job, const gpuloss_tensor *tensor, const char *name,
                               bool floating) {
  static const gl_shape scalar = {0};
  GL_TRY(gl_check_tensor(job, tensor, name, floating));
  return gl_check_shape(job, tensor, name, &scalar, false);
}

gpuloss_status gl_check_writable(const gl_job *job, const gpuloss_tensor *tensor,
                                 const char *name) {
  if (gl_element_count(tensor->sizes, tensor->ndim) == 0) return GPULOSS_OK;
  for (int axis = 0; axis < tensor->ndim; axis++) {
    if (tensor->sizes[axis] > 1 && tensor->strides[axis] == 0)
      return INVALID("%s is written, but has stride 0 on axis %d", name, axis);
  }
  return GPULOSS_OK;
}
