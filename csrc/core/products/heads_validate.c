/* Checks a call with heads: the heads here, and the rest as a call on their logits. */
#include <inttypes.h>
#include <math.h>

#include "core/products/heads.h"

#define INVALID(...) GL_INVALID(job, __VA_ARGS__)

/* The slopes are found before their upstream gradient is known. */
enum { DEFERRING = GPULOSS_SCALED_LATER | GPULOSS_SAVES_SLOPES };

static gpuloss_status check_factor(const gl_job *job, const gpuloss_tensor *tensor,
                                   const char *name, gl_shape shape) {
  GL_TRY(gl_check_tensor(job, tensor, name, true));
  return gl_check_shape(job, tensor, name, &shape, false);
}

static gpuloss_status check_gradient(const gl_job *job, const gpuloss_tensor *gradient,
                                     const char *name, gl_shape shape, int dtype) {
  if (gradient->dtype == GPULOSS_ABSENT) return GPULOSS_OK;
  GL_TRY(check_factor(job, gradient, name, shape));
  if (gradient->dtype != dtype && (gradient->dtype != GPULOSS_FLOAT32 || dtype > GPULOSS_FLOAT32))
    return INVALID("%s has dtype %d, but its head has %d", name, gradient->dtype, dtype);
  const int64_t columns = shape.ndim > 1 ? shape.sizes[1] : 1;
  if (shape.sizes[0] == 0 || columns == 0) return GPULOSS_OK;
  if ((shape.sizes[0] > 1 && gradient->strides[0] != columns) ||
      (columns > 1 && gradient->strides[1] != 1))
    return INVALID("%s must be contiguous", name);
  return GPULOSS_OK;
}

static gpuloss_status check_matrix(const gl_job *job, const gpuloss_tensor *tensor,
                                   const char *name) {
  GL_TRY(gl_check_tensor(job, tensor, name, true));
  return tensor->ndim == 2 ? GPULOSS_OK : INVALID("%s has %d axes, not 2", name, tensor->ndim);
}

static gpuloss_status check_transform(const gl_job *job, const char *name, double value) {
  if (value == 0 || (value >= 0x1p-64 && value <= 0x1p64)) return GPULOSS_OK;
  return INVALID("a head's %s must be 0, or from 2^-64 to 2^64, not %g", name, value);
}

static gpuloss_status check_statistics(const gl_job *job, const gpuloss_head *head,
                                       const gl_logits_call *logits) {
  if (head->statistics.dtype == GPULOSS_ABSENT || job->backward) return GPULOSS_OK;
  if (!job->loss->declared->statistics_by)
    return INVALID("a head of %s has no statistics", job->call->loss);
  const gl_shape shape = {2, {GL_CLASS_STATISTICS, logits->sizes[0]}};
  GL_TRY(check_factor(job, &head->statistics, "a head's statistics", shape));
  if (head->statistics.dtype < GPULOSS_FLOAT32 ||
      (logits->sizes[1] > 1 << 24 && job->call->output.dtype != GPULOSS_FLOAT64))
    return INVALID("a head's statistics cannot count %" PRId64 " classes", logits->sizes[1]);
  return gl_check_writable(job, &head->statistics, "a head's statistics");
}

static gpuloss_status check_ids(const gl_job *job, const gpuloss_head *head,
                                const gl_logits_call *logits) {
  const gpuloss_tensor *ids = &head->ids;
  if (ids->dtype == GPULOSS_ABSENT) return GPULOSS_OK;
  const gpuloss_call *call = job->call;
  if (call->reduction != GPULOSS_NONE || call->on_strip || call->flags & DEFERRING)
    return INVALID("ids are for an unreduced loss whose gradients are found in backward");
  GL_TRY(gl_check_tensor(job, ids, "ids", false));
  if (ids->ndim != 2 || ids->dtype != GPULOSS_INT64)
    return INVALID("ids must be int64 with 2 axes, but have dtype %d and %d", ids->dtype,
                   ids->ndim);
  const gl_shape shape = {2, {logits->sizes[0], ids->sizes[1]}};
  GL_TRY(gl_check_shape(job, ids, "ids", &shape, false));
  GL_TRY(check_factor(job, &head->picked, "picked", shape));
  return job->backward ? GPULOSS_OK : gl_check_writable(job, &head->picked, "picked");
}

static gpuloss_status check_head(const gl_job *job, int index, const gl_logits_call *logits) {
  const gpuloss_head *head = &job->call->heads[index];
  const gpuloss_tensor *input = &job->call->inputs[index];
  if (head->dtype <= GPULOSS_ABSENT || head->dtype > GPULOSS_FLOAT64)
    return INVALID("a head must be floating, but has dtype %d", head->dtype);
  GL_TRY(check_matrix(job, input, "a head's input"));
  const gl_shape rows = {2, {logits->sizes[0], input->sizes[1]}},
                 weight = {2, {logits->sizes[1], input->sizes[1]}}, bias = {1, {logits->sizes[1]}};
  GL_TRY(check_factor(job, input, "a head's input", rows));
  GL_TRY(check_factor(job, &head->weight, "a head's weight", weight));
  if (head->bias.dtype != GPULOSS_ABSENT)
    GL_TRY(check_factor(job, &head->bias, "a head's bias", bias));
  GL_TRY(check_transform(job, "logit_scale", head->logit_scale));
  GL_TRY(check_transform(job, "softcap", head->softcap));
  GL_TRY(check_statistics(job, head, logits));
  GL_TRY(check_ids(job, head, logits));
  if (!logits->differentiates) return GPULOSS_OK;
  if (gl_scales_later(job) && (head->weight_gradient.dtype != GPULOSS_ABSENT ||
                               head->bias_gradient.dtype != GPULOSS_ABSENT))
    return INVALID("the upstream gradient does not factor out of a weight's or a bias's gradient");
  GL_TRY(
      check_gradient(job, &job->call->gradients[index], "an input's gradient", rows, head->dtype));
  GL_TRY(check_gradient(job, &head->weight_gradient, "a weight's gradient", weight, head->dtype));
  return check_gradient(job, &head->bias_gradient, "a bias's gradient", bias, head->dtype);
}

static gpuloss_status check_options(const gl_job *job) {
  const gpuloss_call *call = job->call;
  if (!job->loss->info.takes_heads)
    return gl_fail(job->report, GPULOSS_UNSUPPORTED, "%s takes no heads", call->loss);
  if (call->head_count > gl_leading_inputs(job))
    return INVALID("head_count %d does not fit %s", call->head_count, call->loss);
  if (gl_scales_later(job) && call->reduction != GPULOSS_NONE)
    return INVALID("reduced heads take an expected gradient, not GPULOSS_SCALED_LATER");
  if (!call->multiply) return INVALID("heads need multiply");
  if (call->dim != 1 && call->dim != -1) return INVALID("heads need dim -1, not %d", call->dim);
  if (call->strip_rows < 0) return INVALID("strip_rows is %" PRId64, call->strip_rows);
  if (call->on_strip && (job->backward || call->reduction != GPULOSS_NONE || call->host_expected))
    return INVALID("on_strip is for an unreduced forward pass, without host_expected");
  return GPULOSS_OK;
}

static gpuloss_status check_deferring(const gl_job *job, const gpuloss_call *call) {
  const uint32_t flags = call->flags & DEFERRING;
  if (flags == 0) return GPULOSS_OK;
  if (flags == DEFERRING || call->reduction != GPULOSS_NONE || call->on_strip ||
      call->flags & GPULOSS_GRADIENTS_WRITTEN)
    return INVALID("GPULOSS_SCALED_LATER and GPULOSS_SAVES_SLOPES each need unreduced heads alone");
  if (flags == GPULOSS_SCALED_LATER && job->backward)
    return INVALID("GPULOSS_SCALED_LATER is for forward");
  if (flags == GPULOSS_SAVES_SLOPES && call->head_count != 1)
    return INVALID("GPULOSS_SAVES_SLOPES is for one head, not %d", call->head_count);
  /* The library's own product leaves dropped tokens' slopes unwritten, so it must read them too. */
  if (flags == GPULOSS_SAVES_SLOPES && job->backward &&
      !(gl_starts_on_16_bytes(call->gradients) &&
        gl_starts_on_16_bytes(&call->heads->weight_gradient)))
    return INVALID("with GPULOSS_SAVES_SLOPES, gradients must be 16-byte aligned");
  const bool has_gradients = job->backward || flags == GPULOSS_SCALED_LATER;
  for (int i = call->head_count; has_gradients && i < call->input_count; i++) {
    if (call->gradients[i].dtype != GPULOSS_ABSENT)
      return INVALID("input %d has no head, so its gradient cannot wait for the upstream one", i);
  }
  if (gl_deferred_magnifier(call, job) != 0) return GPULOSS_OK;
  return INVALID("nothing bounds the slopes of %s, so float16 cannot hold them", call->loss);
}

/* Scaling divides by it. */
static gpuloss_status check_expected(const gl_job *job, const gpuloss_call *call) {
  const gpuloss_tensor *expected = &call->expected;
  if (call->host_expected) {
    const double size = fabs(*call->host_expected);
    if (size >= 0x1p-64 && size <= 0x1p64) return GPULOSS_OK;
    return INVALID("with heads, host_expected must be from 2^-64 to 2^64 in size, not %g",
                   *call->host_expected);
  }
  if (!call->on_strip && !job->expects && !(call->flags & GPULOSS_GRADIENTS_WRITTEN))
    return GPULOSS_OK;
  gl_shape shape = {call->output.ndim, {0}};
  for (int axis = 0; axis < shape.ndim; axis++) shape.sizes[axis] = call->output.sizes[axis];
  GL_TRY(gl_check_tensor(job, expected, "expected", false));
  if (call->on_strip && expected->dtype != call->output.dtype)
    return INVALID("expected must have the output's dtype");
  return gl_check_shape(job, expected, "expected", &shape, false);
}

gpuloss_status gl_validate_heads(const gpuloss_call *call, gl_logits_call *logits, gl_job *job) {
  static const int64_t no_strides[2] = {0, 0};
  static _Alignas(16) double nowhere[2];
  GL_TRY(check_options(job));
  GL_TRY(check_matrix(job, &call->inputs[0], "a head's input"));
  GL_TRY(check_matrix(job, &call->heads[0].weight, "a head's weight"));
  *logits = (gl_logits_call){
      .call = *call,
      .sizes = {call->inputs[0].sizes[0], call->heads[0].weight.sizes[0]},
      .differentiates = job->backward || call->on_strip || call->host_expected ||
                        call->expected.dtype != GPULOSS_ABSENT || gl_scales_later(job)};
  if (logits->differentiates && !call->gradients) return INVALID("gradients is NULL");
  for (int i = 0; i < call->input_count; i++) {
    if (i < call->head_count) {
      GL_TRY(check_head(job, i, logits));
      logits->inputs[i] =
          (gpuloss_tensor){nowhere, logits->sizes, no_strides, 2, call->heads[i].dtype};
    } else {
      logits->inputs[i] = call->inputs[i];
      if (logits->differentiates) logits->gradients[i] = call->gradients[i];
    }
  }
  logits->call.flags &= ~(uint32_t)DEFERRING;
  logits->call.inputs = logits->inputs;
  logits->call.gradients = logits->gradients;
  logits->call.saved = nowhere;
  logits->call.saved_bytes = SIZE_MAX;
  if (call->on_strip) logits->call.expected = (gpuloss_tensor){0};
  job->call = &logits->call;
  GL_TRY(gl_validate(job));
  logits->call.saved = NULL;
  job->report->saved_bytes = 0;
  const gl_shape *shape = &job->shape;
  if (shape->ndim != 2 || shape->sizes[0] != logits->sizes[0] ||
      shape->sizes[1] != logits->sizes[1])
    return INVALID("an input does not broadcast to the logits");
  if (call->on_strip) GL_TRY(gl_check_gradients(job));
  GL_TRY(check_deferring(job, call));
  return check_expected(job, call);
}
