/* Runs a rowwise loss on the logits of linear heads, a strip at a time. Every pass over them is a
 * call of another engine, so a head needs no kernel of its own. */
#include "core/products/heads_passes.h"

static bool exists(gl_matrix matrix) { return matrix.dtype != GPULOSS_ABSENT; }

/* A matrix with one of the scalars everywhere. */
static gl_matrix all_of(const gl_heads_work *work, int which, int64_t rows, int64_t columns) {
  return (gl_matrix){work->plan.scalars[which], {rows, columns}, {0, 0}, gl_work_dtype(work)};
}

/* Some rows of a tensor with at most two axes, of which the rows' is `from_end`. It may broadcast.
 */
typedef struct window {
  int64_t sizes[2];
} window;

static gpuloss_tensor cut(window *view, gpuloss_tensor tensor, int from_end, gl_rows rows) {
  const int axis = tensor.ndim - from_end;
  if (tensor.dtype == GPULOSS_ABSENT || axis < 0 || tensor.sizes[axis] == 1) return tensor;
  for (int i = 0; i < tensor.ndim; i++) view->sizes[i] = i == axis ? rows.count : tensor.sizes[i];
  if (tensor.data)
    tensor.data =
        (char *)tensor.data + rows.first * tensor.strides[axis] * gl_dtype_bytes(tensor.dtype);
  tensor.sizes = view->sizes;
  return tensor;
}

/* The part of the call on the logits that concerns some rows. */
typedef struct strip_call {
  gpuloss_call call;
  gpuloss_tensor inputs[GL_MAX_INPUTS], gradients[GL_MAX_INPUTS];
  window input_views[GL_MAX_INPUTS], gradient_views[GL_MAX_INPUTS], mask_view;
} strip_call;

static void cut_call(const gl_heads_work *work, gl_rows rows, strip_call *strip) {
  const gpuloss_call *whole = work->job->call;
  const int leading = gl_leading_inputs(work->job);
  for (int i = 0; i < whole->input_count; i++) {
    const int from_end = i < leading ? 2 : i == leading ? 1 : 3; /* a class weight has no rows */
    strip->inputs[i] = cut(&strip->input_views[i], whole->inputs[i], from_end, rows);
    strip->gradients[i] = cut(&strip->gradient_views[i], whole->gradients[i], from_end, rows);
  }
  strip->call = (gpuloss_call){.struct_size = sizeof(gpuloss_call),
                               .loss = whole->loss,
                               .device = whole->device,
                               .stream = whole->stream,
                               .inputs = strip->inputs,
                               .parameters = whole->parameters,
                               .input_count = whole->input_count,
                               .parameter_count = whole->parameter_count,
                               .dim = -1,
                               .mask = cut(&strip->mask_view, whole->mask, 1, rows),
                               .gradients = strip->gradients,
                               .workspace = work->context.workspace,
                               .workspace_bytes = work->context.workspace_bytes};
}

/* "nll" of scores that are all -1 tells which rows are kept, and what they count. This gives the
 * first, or with a reduction the second. A loss without classes has the one class 0. */
static gpuloss_status survey_rows(const gl_heads_work *work, gl_rows rows, int reduction) {
  static const double no_class = -1;
  static const int64_t unit_stride = 1;
  const int label = work->job->loss->info.label_input;
  const gl_matrix scores =
      all_of(work, GL_MINUS_ONE, rows.count, label ? work->job->shape.sizes[1] : 1);
  strip_call strip;
  cut_call(work, rows, &strip);
  const bool weighs = label && work->job->weighted && reduction != GPULOSS_NONE;
  const gpuloss_tensor zero = {.data = work->plan.scalars[GL_ZERO], .dtype = GPULOSS_UINT8};
  const gpuloss_tensor inputs[] = {gl_tensor_of(&scores), label ? strip.inputs[label] : zero,
                                   weighs ? strip.inputs[label + 1] : zero};
  gpuloss_call *call = &strip.call;
  call->loss = "nll";
  call->inputs = inputs;
  call->input_count = 2 + weighs;
  if (!label) call->parameters = &no_class;
  call->parameter_count = 1;
  call->reduction = reduction;
  if (reduction == GPULOSS_NONE) {
    call->output =
        (gpuloss_tensor){work->plan.kept, &rows.count, &unit_stride, 1, gl_work_dtype(work)};
  } else {
    call->output = gl_scalar(work, GL_TOTAL);
    call->divisor = work->call->divisor;
    call->host_divisor = work->call->host_divisor;
    call->saved = work->plan.scalars[GL_COUNT];
    call->saved_bytes = (size_t)gl_dtype_bytes(gl_work_dtype(work));
  }
  return gpuloss_forward(call, work->job->report);
}

static gl_matrix top(gl_matrix matrix, gl_rows rows) {
  return gl_rows_of(matrix, (gl_rows){0, rows.count});
}

static gl_matrix left_factor(const gl_head_plan *head, gl_rows rows) {
  return exists(head->left) ? top(head->left, rows) : gl_rows_of(head->input, rows);
}

/* A product that is not a multiple of 8 wide takes three times as long on tensor cores. So the last
 * few of many classes have products of their own: they are part 0, and may be none. */
static gl_rows classes_of(const gl_heads_work *work, int part) {
  const int64_t classes = work->job->shape.sizes[1], odd = classes > 1024 ? classes % 8 : 0;
  return part == 0 ? (gl_rows){classes - odd, odd} : (gl_rows){0, classes - odd};
}

/* One row per class. */
static gl_matrix logits_of(const gl_head_plan *head, gl_rows rows, gl_rows classes) {
  return gl_rows_of(gl_transposed(top(head->logits, rows)), classes);
}

static gpuloss_status score_classes(const gl_heads_work *work, const gl_head_plan *head,
                                    gl_rows rows, gl_rows classes) {
  if (classes.count == 0) return GPULOSS_OK;
  const gl_matrix column = gl_rows_of(head->bias, classes);
  const gpuloss_tensor bias = {column.data, column.sizes, column.strides, 1, column.dtype};
  return gl_multiply(
      work->job, left_factor(head, rows), gl_transposed(gl_rows_of(head->right, classes)),
      gl_transposed(logits_of(head, rows, classes)), false, exists(column) ? &bias : NULL);
}

static gpuloss_status score(const void *state, gl_rows rows) {
  const gl_heads_work *work = state;
  const gl_matrix kept = gl_dense(work->plan.kept, gl_work_dtype(work), rows.count, 1);
  bool surveyed = false;
  for (int i = 0; i < work->call->head_count; i++) {
    const gl_head_plan *head = &work->plan.heads[i];
    const gl_matrix left = left_factor(head, rows);
    if (exists(head->left)) {
      if (!surveyed) GL_TRY(survey_rows(work, rows, GPULOSS_NONE));
      surveyed = true;
      const gpuloss_call copy = {.mask = gl_tensor_of(&kept), .output = gl_tensor_of(&left)};
      GL_TRY(gl_pass_forward(work, copy, gl_rows_of(head->input, rows)));
    }
    for (int part = 0; part < 2; part++)
      GL_TRY(score_classes(work, head, rows, classes_of(work, part)));
  }
  return GPULOSS_OK;
}

/* One pass gives the strip's sum and its gradient. */
static gpuloss_status reduce_strip(const gl_heads_work *work, gl_rows rows, gpuloss_call *call) {
  const int64_t index = rows.first / work->plan.height;
  const double unit = gl_sum_unit(work);
  call->reduction = work->call->reduction;
  if (call->reduction == GPULOSS_MEAN) call->host_divisor = &unit;
  call->output = (gpuloss_tensor){
      .data = (char *)work->plan.strip_sums + index * gl_dtype_bytes(gl_work_dtype(work)),
      .dtype = gl_work_dtype(work)};
  if (work->differentiates) call->expected = gl_scalar(work, GL_PER_TERM);
  return gpuloss_forward(call, work->job->report);
}

static gpuloss_status keep_strip_terms(const gl_heads_work *work, gl_rows rows,
                                       gpuloss_call *call) {
  const gpuloss_call *whole = work->call;
  const int outputs = work->job->loss->info.outputs, ndim = 1 + (outputs > 1);
  const gl_matrix terms = gl_dense(work->plan.terms, gl_work_dtype(work), outputs, rows.count);
  const gpuloss_tensor unread = {terms.data, terms.sizes + 2 - ndim, terms.strides + 2 - ndim, ndim,
                                 terms.dtype};
  window view;
  call->output = work->job->backward ? unread : cut(&view, whole->output, 1, rows);
  GL_TRY(gpuloss_forward(call, work->job->report));
  if (!work->differentiates) return GPULOSS_OK;
  const int code =
      whole->on_strip ? whole->on_strip(whole->callback_context, rows.first, rows.count) : 0;
  if (code != 0)
    return gl_fail(work->job->report, GPULOSS_CALLBACK_FAILED, "on_strip returned %d", code);
  call->output = cut(&view, whole->on_strip ? whole->expected : whole->output, 1, rows);
  return gpuloss_backward(call, work->job->report);
}

static gpuloss_status row_function(const void *state, gl_rows rows) {
  const gl_heads_work *work = state;
  strip_call strip;
  cut_call(work, rows, &strip);
  gl_matrix logits[GL_MAX_HEADS];
  for (int i = 0; i < work->call->head_count; i++) {
    logits[i] = top(work->plan.heads[i].logits, rows);
    strip.inputs[i] = gl_tensor_of(&logits[i]);
    if (work->plan.heads[i].differentiates) strip.gradients[i] = strip.inputs[i];
  }
  if (work->differentiates) {
    strip.call.saved = work->plan.saved;
    strip.call.saved_bytes = work->plan.saved_bytes;
  }
  return work->call->reduction == GPULOSS_NONE ? keep_strip_terms(work, rows, &strip.call)
                                               : reduce_strip(work, rows, &strip.call);
}

static gpuloss_status multiply_classes_back(const gl_heads_work *work, const gl_head_plan *head,
                                            gl_rows rows, gl_rows classes, bool is_first) {
  const gl_matrix slopes = logits_of(head, rows, classes);
  if (exists(head->input_gradient))
    GL_TRY(gl_multiply(work->job, gl_transposed(slopes), gl_rows_of(head->right, classes),
                       gl_rows_of(head->input_gradient, rows), !is_first, NULL));
  const gl_matrix factors[] = {left_factor(head, rows), top(head->ones, rows)};
  const gl_matrix sums[] = {head->weight_gradient.sums, head->bias_gradient.sums};
  for (int i = 0; i < 2; i++) {
    if (exists(sums[i]))
      GL_TRY(gl_multiply(work->job, slopes, factors[i], gl_rows_of(sums[i], classes),
                         rows.first > 0, NULL));
  }
  return GPULOSS_OK;
}

static gpuloss_status multiply_back(const void *state, gl_rows rows) {
  const gl_heads_work *work = state;
  const gl_rows odd = classes_of(work, 0);
  for (int i = 0; i < work->call->head_count; i++) {
    const gl_head_plan *head = &work->plan.heads[i];
    if (odd.count > 0) GL_TRY(multiply_classes_back(work, head, rows, odd, true));
    GL_TRY(multiply_classes_back(work, head, rows, classes_of(work, 1), odd.count == 0));
  }
  return GPULOSS_OK;
}

/* Kernels copy only a row's own bytes of its last packet, but initcheck counts the whole packet. */
static gpuloss_status fill_last_packets(const gl_heads_work *work, gl_matrix logits) {
  const gl_rows rest = {logits.sizes[1], gl_round_up(logits.sizes[1], 8) - logits.sizes[1]};
  if (rest.count == 0) return GPULOSS_OK;
  return gl_convert(work, all_of(work, GL_MINUS_ONE, logits.sizes[0], rest.count),
                    gl_transposed(gl_rows_of(gl_transposed(logits), rest)));
}

static gpuloss_status prepare(gl_heads_work *work) {
  const gpuloss_call *call = work->call;
  GL_TRY(gl_set_scalar(work, GL_MINUS_ONE, NULL, -1));
  if (work->job->loss->label == GL_NO_LABEL) GL_TRY(gl_set_scalar(work, GL_ZERO, NULL, 0));
  for (int i = 0; i < call->head_count; i++) {
    const gl_head_plan *head = &work->plan.heads[i];
    GL_TRY(gl_convert(work, gl_matrix_of(&call->heads[i].weight), head->right));
    GL_TRY(gl_convert(work, gl_matrix_of(&call->heads[i].bias), head->bias));
    const gl_matrix ones = head->ones;
    if (exists(ones)) GL_TRY(gl_set_scalar(work, GL_ONE, NULL, 1));
    GL_TRY(gl_convert(work, all_of(work, GL_ONE, ones.sizes[0], ones.sizes[1]), ones));
    GL_TRY(fill_last_packets(work, head->logits));
  }
  if (call->reduction == GPULOSS_NONE) return GPULOSS_OK;
  GL_TRY(gl_set_scalar(work, GL_UNIT, NULL, gl_sum_unit(work)));
  gl_job forward = *work->job;
  forward.backward = forward.expects = false;
  GL_TRY(gl_make_plan(&forward, &work->whole));
  if (work->whole.counts_terms || work->whole.divides_by_count)
    GL_TRY(survey_rows(work, (gl_rows){0, work->job->shape.sizes[0]}, GPULOSS_MEAN));
  if (!work->differentiates) return GPULOSS_OK;
  GL_TRY(work->job->backward ? gl_set_guess(work, &call->output, NULL)
                             : gl_set_guess(work, &call->expected, call->host_expected));
  return gl_divide_scalar(work, GL_GUESS, gl_scalar(work, GL_PER_TERM));
}

static gpuloss_status finish(const gl_heads_work *work) {
  for (int i = 0; i < work->call->head_count; i++) {
    const gl_head_plan *head = &work->plan.heads[i];
    gl_matrix first_column = head->bias_gradient.sums;
    first_column.sizes[1] = 1;
    GL_TRY(gl_convert(work, head->weight_gradient.sums, head->weight_gradient.gradient));
    GL_TRY(gl_convert(work, first_column, head->bias_gradient.gradient));
  }
  if (work->job->backward || work->call->reduction == GPULOSS_NONE) return GPULOSS_OK;
  const gpuloss_call sum = {.reduction = GPULOSS_SUM, .output = gl_scalar(work, GL_TOTAL)};
  GL_TRY(gl_pass_forward(
      work, sum, gl_dense(work->plan.strip_sums, gl_work_dtype(work), 1, work->plan.strips)));
  return gl_divide_scalar(work, GL_TOTAL, work->call->output);
}

gpuloss_status gl_run_heads(gl_job *job) {
  const gpuloss_call *call = job->call;
  gl_logits_call logits;
  GL_TRY(gl_validate_heads(call, &logits, job));
  const gl_context given = gl_context_of(job);
  gl_heads_work work = {.call = call, .job = job, .differentiates = logits.differentiates};
  GL_TRY(gl_require_workspace(&given,
                              gl_plan_heads(call, job, work.differentiates, NULL, &work.plan)));
  gl_plan_heads(call, job, work.differentiates, call->workspace, &work.plan);
  work.context =
      (gl_context){call->stream, work.plan.row_workspace, GL_ROW_WORKSPACE_BYTES, job->report};
  if (call->flags & GPULOSS_GRADIENTS_WRITTEN) return gl_rescale_gradients(&work);
  GL_TRY(prepare(&work));
  const gl_strip_steps steps = {score, row_function, multiply_back};
  GL_TRY(gl_run_strips(steps, &work, logits.sizes[0], work.plan.height));
  return finish(&work);
}
