#include "core/products/heads_passes.h"

gpuloss_status gl_set_scalar(const gl_heads_work *work, int which, const gpuloss_tensor *tensor,
                             double number) {
  const gl_plan plan = {.wide = work->job->wide,
                        .output = {.dtype = gl_work_dtype(work)},
                        .expected = tensor ? tensor->data : NULL,
                        .expected_dtype = tensor ? tensor->dtype : GPULOSS_ABSENT,
                        .host_expected = number,
                        .guess = work->plan.scalars[which]};
  return work->job->backend->save_guess(&plan, &work->context);
}

gpuloss_status gl_set_guess(const gl_heads_work *work, const gpuloss_tensor *tensor,
                            const double *number) {
  return gl_set_scalar(work, GL_GUESS, number ? NULL : tensor, number ? *number : 0);
}

static gpuloss_status plan_pass(const gl_heads_work *work, gpuloss_call call,
                                const gpuloss_tensor *numbers, gl_plan *plan) {
  call.inputs = numbers;
  call.input_count = 1;
  call.parameter_count = 0;
  gl_job job = {.call = &call,
                .report = work->job->report,
                .backward = call.gradients != NULL,
                .loss = gl_find_entry("identity"),
                .class_axis = -1,
                .shape.ndim = numbers->ndim,
                .term_count = 1};
  job.wide = numbers->dtype == GPULOSS_FLOAT64 || call.output.dtype == GPULOSS_FLOAT64 ||
             (job.backward && work->job->wide);
  for (int axis = 0; axis < numbers->ndim; axis++)
    job.term_count *= job.shape.sizes[axis] = numbers->sizes[axis];
  return gl_make_plan(&job, plan);
}

gpuloss_status gl_pass_forward(const gl_heads_work *work, gpuloss_call call, gl_matrix from) {
  const gpuloss_tensor numbers = gl_tensor_of(&from);
  gl_plan plan;
  GL_TRY(plan_pass(work, call, &numbers, &plan));
  return work->job->backend->pointwise(&plan, false, &work->context);
}

gpuloss_status gl_convert(const gl_heads_work *work, gl_matrix from, gl_matrix to) {
  if (to.dtype == GPULOSS_ABSENT || from.data == to.data) return GPULOSS_OK;
  return gl_pass_forward(work, (gpuloss_call){.output = gl_tensor_of(&to)}, from);
}

double gl_sum_unit(const gl_heads_work *work) {
  return work->call->reduction == GPULOSS_MEAN ? gl_term_unit(work->job) : 1;
}

gpuloss_status gl_divide_scalar(const gl_heads_work *work, int which, gpuloss_tensor to) {
  const gpuloss_tensor from = gl_scalar(work, which);
  const gpuloss_call call = {
      .reduction = GPULOSS_SUM, .output = gl_scalar(work, GL_UNIT), .gradients = &to};
  gl_plan plan;
  GL_TRY(plan_pass(work, call, &from, &plan));
  plan.counts_terms = work->whole.counts_terms;
  plan.divides_by_count = work->whole.divides_by_count;
  plan.denominator = work->whole.denominator;
  plan.divisor = work->whole.divisor;
  plan.divisor_dtype = work->whole.divisor_dtype;
  plan.count_unit = work->whole.count_unit;
  plan.kept_count = work->plan.scalars[GL_COUNT];
  return work->job->backend->pointwise(&plan, true, &work->context);
}

/* Scales a gradient from the expected upstream gradient to the real one, unless they are equal. */
static gpuloss_status rescale(const gl_heads_work *work, const gpuloss_tensor *gradient) {
  if (gradient->dtype == GPULOSS_ABSENT) return GPULOSS_OK;
  const gpuloss_call *whole = work->call;
  gpuloss_call call = {.reduction = GPULOSS_MEAN,
                       .host_divisor = whole->host_expected,
                       .output = whole->output,
                       .gradients = gradient};
  if (!whole->host_expected) call.divisor = whole->expected;
  gl_plan plan;
  GL_TRY(plan_pass(work, call, gradient, &plan));
  plan.guess = work->plan.scalars[GL_GUESS];
  plan.checks_guess = true;
  return work->job->backend->pointwise(&plan, true, &work->context);
}

gpuloss_status gl_rescale_gradients(const gl_heads_work *work) {
  const gpuloss_call *call = work->call;
  GL_TRY(gl_set_guess(work, &call->expected, call->host_expected));
  for (int i = 0; i < call->input_count; i++) GL_TRY(rescale(work, &call->gradients[i]));
  for (int i = 0; i < call->head_count; i++) {
    GL_TRY(rescale(work, &call->heads[i].weight_gradient));
    GL_TRY(rescale(work, &call->heads[i].bias_gradient));
  }
  return GPULOSS_OK;
}
