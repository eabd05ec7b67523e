/* Passes of the pointwise engine that only convert, sum or scale numbers. */
#include "core/plan/planning.h"

gpuloss_status gl_plan_identity(const gl_job *outer, gpuloss_call call,
                                const gpuloss_tensor *numbers, bool wide, gl_plan *plan) {
  call.inputs = numbers;
  call.input_count = 1;
  call.parameter_count = 0;
  gl_job job = {.call = &call,
                .report = outer->report,
                .backward = call.gradients != NULL,
                .loss = gl_find_entry("identity"),
                .wide = wide || numbers->dtype == GPULOSS_FLOAT64,
                .class_axis = -1,
                .shape.ndim = numbers->ndim,
                .term_count = 1};
  for (int axis = 0; axis < numbers->ndim; axis++)
    job.term_count *= job.shape.sizes[axis] = numbers->sizes[axis];
  return gl_make_plan(&job, plan);
}

static bool are_one(const gpuloss_tensor *a, const gpuloss_tensor *b) {
  bool same = a->data == b->data && a->dtype == b->dtype;
  for (int axis = 0; same && axis < a->ndim; axis++) same = a->strides[axis] == b->strides[axis];
  return same;
}

gpuloss_status gl_scale(const gl_job *outer, const gpuloss_scaling *scaling, double host_guess) {
  const bool each = scaling->upstream.ndim > 0;
  const gpuloss_call call = {.reduction = each ? GPULOSS_NONE : GPULOSS_SUM,
                             .output = scaling->upstream,
                             .gradients = &scaling->result};
  gl_plan plan;
  GL_TRY(gl_plan_identity(outer, call, &scaling->gradient, scaling->result.dtype == GPULOSS_FLOAT64,
                          &plan));
  plan.scales = true;
  plan.zero_cancels = scaling->zero_cancels != 0;
  plan.denominator = host_guess;
  if (scaling->guess.dtype != GPULOSS_ABSENT) plan.divisor = scaling->guess.data;
  plan.divisor_dtype = scaling->guess.dtype;
  if (each) plan.upstream_dtype = GPULOSS_ABSENT;
  plan.checks_guess = !each && are_one(&scaling->gradient, &scaling->result);
  const gl_context context = {scaling->stream, NULL, 0, outer->report};
  if (scaling->site) GL_TRY(outer->backend->find_history(scaling->site, &context, &plan.history));
  return outer->backend->pointwise(&plan, true, &context);
}
