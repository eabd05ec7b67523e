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

gpuloss_status gl_pass_forward(const gl_heads_work *work, gpuloss_call call, gl_matrix from) {
  const gpuloss_tensor numbers = gl_tensor_of(&from);
  gl_plan plan;
  GL_TRY(gl_plan_identity(work->job, call, &numbers, call.output.dtype == GPULOSS_FLOAT64, &plan));
  return work->job->backend->pointwise(&plan, false, &work->context);
}

gpuloss_status gl_convert(const gl_heads_work *work, gl_matrix from, gl_matrix to) {
  if (to.dtype == GPULOSS_ABSENT || from.data == to.data) return GPULOSS_OK;
  return gl_pass_forward(work, (gpuloss_call){.output = gl_tensor_of(&to)}, from);
}

static gpuloss_status spread_filler(const gl_heads_work *work, gl_matrix matrix) {
  gl_matrix filler = matrix;
  filler.data = work->plan.scalars[GL_FILLER];
  filler.strides[0] = filler.strides[1] = 0;
  filler.dtype = gl_work_dtype(work);
  return gl_convert(work, filler, matrix);
}

gpuloss_status gl_fill(const gl_heads_work *work, gl_matrix matrix, double number) {
  if (!gl_exists(matrix) || matrix.sizes[0] * matrix.sizes[1] == 0) return GPULOSS_OK;
  GL_TRY(gl_set_scalar(work, GL_FILLER, NULL, number));
  return spread_filler(work, matrix);
}

gpuloss_status gl_fill_with_upstream(const gl_heads_work *work, gl_matrix matrix) {
  const double unit = gl_sum_unit(work);
  const gpuloss_call divide = {
      .reduction = GPULOSS_MEAN, .host_divisor = &unit, .output = gl_scalar(work, GL_FILLER)};
  GL_TRY(gl_pass_forward(work, divide,
                         gl_dense(work->plan.scalars[GL_PER_TERM], gl_work_dtype(work), 1, 1)));
  return spread_filler(work, matrix);
}

double gl_sum_unit(const gl_heads_work *work) {
  return work->call->reduction == GPULOSS_MEAN ? gl_term_unit(work->job) : 1;
}

gpuloss_status gl_divide_scalar(const gl_heads_work *work, int which, gpuloss_tensor to) {
  const gpuloss_tensor from = gl_scalar(work, which);
  const gpuloss_call call = {
      .reduction = GPULOSS_SUM, .output = gl_scalar(work, GL_UNIT), .gradients = &to};
  gl_plan plan;
  GL_TRY(gl_plan_identity(work->job, call, &from, work->job->wide, &plan));
  plan.counts_terms = work->whole.counts_terms;
  plan.divides_by_count = work->whole.divides_by_count;
  plan.denominator = work->whole.denominator;
  plan.divisor = work->whole.divisor;
  plan.divisor_dtype = work->whole.divisor_dtype;
  plan.count_unit = work->whole.count_unit;
  plan.kept_count = work->plan.scalars[GL_COUNT];
  return work->job->backend->pointwise(&plan, true, &work->context);
}

/* The logits do not exist, and of the other inputs only a class weight counts. */
static gl_plan plan_for_counting(const gl_heads_work *work, void *output) {
  gl_plan plan = work->whole;
  if (!work->job->weighted) plan.inputs[1] = (gl_operand){0};
  plan.output = (gl_operand){.data = output, .dtype = gl_work_dtype(work)};
  plan.kept_count = work->plan.scalars[GL_COUNT];
  return plan;
}

gpuloss_status gl_list_tokens(const gl_heads_work *work) {
  gl_listing listing = work->plan.listing;
  const gl_operand *label = &work->whole.label;
  listing.labels =
      (gl_matrix){label->data, {listing.rows, 1}, {label->row_strides[0], 0}, label->dtype};
  listing.ignore_index = work->whole.ignore_index;
  if (gl_exists(listing.kept)) {
    gl_plan plan = plan_for_counting(work, listing.kept.data);
    plan.reduction = GPULOSS_NONE;
    GL_TRY(work->job->backend->count_rows(&plan, &work->context));
  }
  return work->job->backend->heads->list_tokens(&listing, &work->context);
}

gpuloss_status gl_count_kept_rows(const gl_heads_work *work) {
  gl_plan plan = plan_for_counting(work, work->plan.scalars[GL_TOTAL]);
  return work->job->backend->count_rows(&plan, &work->context);
}

static gpuloss_status rescale(const gl_job *job, const gpuloss_call *call,
                              gpuloss_tensor gradient) {
  if (gradient.dtype == GPULOSS_ABSENT) return GPULOSS_OK;
  gpuloss_scaling scaling = {
      .stream = call->stream, .gradient = gradient, .result = gradient, .upstream = call->output};
  if (!call->host_expected) scaling.guess = call->expected;
  return gl_scale(job, &scaling, call->host_expected ? *call->host_expected : 1);
}

gpuloss_status gl_rescale_gradients(const gl_job *job, const gpuloss_call *call) {
  for (int i = 0; i < call->input_count; i++) GL_TRY(rescale(job, call, call->gradients[i]));
  for (int i = 0; i < call->head_count; i++) {
    GL_TRY(rescale(job, call, call->heads[i].weight_gradient));
    GL_TRY(rescale(job, call, call->heads[i].bias_gradient));
  }
  return GPULOSS_OK;
}
