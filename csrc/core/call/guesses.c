/* Checks what concerns gradients that forward writes for a guess of the upstream gradient. */
#include <inttypes.h>

#include "core/call/lattice_inputs.h"

#define INVALID(...) GL_INVALID(job, __VA_ARGS__)

gpuloss_status gl_check_expectation(gl_job *job) {
  const gpuloss_call *call = job->call;
  const bool on_device = call->expected.dtype != GPULOSS_ABSENT;
  const bool written = (call->flags & GPULOSS_GRADIENTS_WRITTEN) != 0, later = gl_scales_later(job);
  const bool given = !job->backward && (on_device || call->host_expected);
  const bool pairs = job->loss->info.engine == GPULOSS_STRIPS,
             reduced = call->reduction != GPULOSS_NONE;
  job->expects = given || later;
  if (written && !job->backward) return INVALID("GPULOSS_GRADIENTS_WRITTEN is for backward");
  if (later && job->backward) return INVALID("GPULOSS_SCALED_LATER is for forward");
  if (later && (job->loss->info.outputs > 1 ||
                ((pairs || gl_is_overlap(job) || gl_has_joint(job)) && !reduced)))
    return INVALID("the upstream gradient does not factor out of the terms of %s", call->loss);
  if (!later && call->guess.dtype != GPULOSS_ABSENT)
    return INVALID("guess needs GPULOSS_SCALED_LATER");
  if (!given && !written) return GPULOSS_OK;
  if (pairs || !(reduced || later))
    return INVALID("an expected gradient needs a reduced pointwise or rowwise loss");
  if ((gl_is_overlap(job) || gl_is_lattice(job)) && !later)
    return INVALID("%s takes an expected gradient only with GPULOSS_SCALED_LATER", call->loss);
  if (written || !on_device) return GPULOSS_OK;
  if (call->host_expected) return INVALID("expected and host_expected are both given");
  return gl_check_scalar(job, &call->expected, "expected", false);
}

static gpuloss_status check_site_range(const gl_job *job, int64_t site) {
  if (site >= 0 && site <= GPULOSS_MAX_SITE) return GPULOSS_OK;
  return INVALID("site is %" PRId64 ", outside 0 to %d", site, GPULOSS_MAX_SITE);
}

gpuloss_status gl_check_site(const gl_job *job) {
  const gpuloss_call *call = job->call;
  if (call->site == 0) return GPULOSS_OK;
  GL_TRY(check_site_range(job, call->site));
  if (!gl_scales_later(job) || call->guess.dtype == GPULOSS_ABSENT)
    return INVALID("site needs GPULOSS_SCALED_LATER and a guess");
  if (call->head_count != 0 || call->reduction == GPULOSS_NONE)
    return INVALID("site needs a reduced loss without heads");
  if (call->host_expected || call->expected.dtype != GPULOSS_ABSENT)
    return INVALID("site and an expected gradient are both given");
  return GPULOSS_OK;
}

double gl_float16_slope(const gl_job *job) {
  const gpuloss_call *call = job->call;
  const gl_loss *loss = job->loss->declared;
  if (gl_has_joint(job)) /* whose slopes have the weight's dtype */
    return call->inputs[GL_JOINT_WEIGHT].dtype == GPULOSS_FLOAT16
               ? loss->steepest(0, call->parameters)
               : 0;
  double steepest = 0;
  for (int i = 0; i < call->input_count; i++) {
    if (call->gradients[i].dtype != GPULOSS_FLOAT16) continue;
    if (gl_is_overlap(job) && i == 0) { /* whose bound its sums will give */
      steepest = 1;
      continue;
    }
    const bool bounded =
        loss->steepest && !job->weighted && call->inputs[i].dtype == GPULOSS_FLOAT16;
    steepest = fmax(steepest, bounded ? loss->steepest(i, call->parameters) : HUGE_VAL);
  }
  return steepest;
}

gpuloss_status gl_check_guess(const gl_job *job) {
  const gpuloss_call *call = job->call;
  const double slope = gl_float16_slope(job);
  if (isinf(slope))
    return INVALID("nothing bounds a gradient of %s, so float16 cannot hold it until it is scaled",
                   call->loss);
  if (slope > 0 && call->site != 0) return INVALID("a float16 gradient takes no site");
  if (call->guess.dtype == GPULOSS_ABSENT) {
    const bool needed = slope > 0 || call->host_expected || call->expected.dtype != GPULOSS_ABSENT;
    return needed ? INVALID("an expected or a float16 gradient needs a guess") : GPULOSS_OK;
  }
  if (job->loss->info.engine == GPULOSS_STRIPS) return INVALID("%s takes no guess", call->loss);
  if (call->guess.dtype != gl_real_dtype(job->wide))
    return INVALID("guess has dtype %d, but the arithmetic has %d", call->guess.dtype,
                   gl_real_dtype(job->wide));
  return gl_check_scalar(job, &call->guess, "guess", false);
}

gpuloss_status gl_validate_scaling(const gl_job *job, const gpuloss_scaling *scaling) {
  GL_TRY(gl_check_tensor(job, &scaling->gradient, "gradient", true));
  gl_shape shape;
  shape.ndim = scaling->gradient.ndim;
  for (int axis = 0; axis < shape.ndim; axis++) shape.sizes[axis] = scaling->gradient.sizes[axis];
  GL_TRY(gl_check_tensor(job, &scaling->result, "result", true));
  GL_TRY(gl_check_shape(job, &scaling->result, "result", &shape, false));
  GL_TRY(gl_check_writable(job, &scaling->result, "result"));
  GL_TRY(gl_check_tensor(job, &scaling->upstream, "upstream", true));
  GL_TRY(gl_check_shape(job, &scaling->upstream, "upstream", &shape, true));
  GL_TRY(check_site_range(job, scaling->site));
  if (scaling->site != 0 && scaling->upstream.ndim != 0)
    return INVALID("site needs a 0-d upstream gradient");
  if (scaling->guess.dtype == GPULOSS_ABSENT) return GPULOSS_OK;
  return gl_check_scalar(job, &scaling->guess, "guess", false);
}
