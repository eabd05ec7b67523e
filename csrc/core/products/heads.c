/* Runs a rowwise loss on the logits of linear heads, through the products driver. Every pass over
 * them is another engine's, so a head needs no kernel of its own. */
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

/* Runs the rowwise engine on a strip's call. */
static gpuloss_status run_rows(const gl_heads_work *work, const gpuloss_call *call, bool backward) {
  const gl_job *whole = work->job;
  gl_job job = {.call = call,
                .report = whole->report,
                .backward = backward,
                .backend = whole->backend,
                .loss = whole->loss,
                .weighted = whole->weighted};
  GL_TRY(gl_validate(&job));
  return gl_run_job(&job);
}

static gl_matrix top(gl_matrix matrix, gl_rows rows) {
  return gl_rows_of(matrix, (gl_rows){0, rows.count});
}

static gl_matrix left_factor(const gl_head_plan *head, gl_rows rows) {
  return exists(head->left) ? top(head->left, rows) : gl_rows_of(head->input, rows);
}

static gpuloss_status list_scores(const void *state, gl_rows rows, gl_products *products) {
  const gl_heads_work *work = state;
  const gl_matrix kept = gl_dense(work->plan.kept, gl_work_dtype(work), rows.count, 1);
  bool marked = false;
  for (int i = 0; i < work->call->head_count; i++) {
    const gl_head_plan *head = &work->plan.heads[i];
    const gl_matrix left = left_factor(head, rows);
    if (exists(head->left)) {
      if (!marked) GL_TRY(gl_mark_kept_rows(work, rows));
      marked = true;
      const gpuloss_call copy = {.mask = gl_tensor_of(&kept), .output = gl_tensor_of(&left)};
      GL_TRY(gl_pass_forward(work, copy, gl_rows_of(head->input, rows)));
    }
    gl_add_product(products, (gl_product){.a = left,
                                          .b = gl_transposed(head->right),
                                          .out = top(head->logits, rows),
                                          .bias = head->bias,
                                          .ragged = GL_COLUMN_AXIS});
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
  return run_rows(work, call, false);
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
  GL_TRY(run_rows(work, call, false));
  if (!work->differentiates) return GPULOSS_OK;
  const int code =
      whole->on_strip ? whole->on_strip(whole->callback_context, rows.first, rows.count) : 0;
  if (code != 0)
    return gl_fail(work->job->report, GPULOSS_CALLBACK_FAILED, "on_strip returned %d", code);
  call->output = cut(&view, whole->on_strip ? whole->expected : whole->output, 1, rows);
  return run_rows(work, call, true);
}

static gpuloss_status epilogue(const void *state, gl_rows rows) {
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

static void list_gradients(const void *state, gl_rows rows, gl_products *products) {
  const gl_heads_work *work = state;
  for (const gl_head_plan *head = work->plan.heads;
       head < work->plan.heads + work->call->head_count; head++) {
    const gl_matrix slopes = top(head->logits, rows);
    if (exists(head->input_gradient))
      gl_add_product(products, (gl_product){.a = slopes,
                                            .b = head->right,
                                            .out = gl_rows_of(head->input_gradient, rows),
                                            .ragged = GL_DEPTH_AXIS});
    const gl_matrix factors[] = {left_factor(head, rows), top(head->ones, rows)};
    const gl_matrix sums[] = {head->weight_gradient.sums, head->bias_gradient.sums};
    for (int i = 0; i < 2; i++) {
      if (exists(sums[i]))
        gl_add_product(products, (gl_product){.a = gl_transposed(slopes),
                                              .b = factors[i],
                                              .out = sums[i],
                                              .accumulates = rows.first > 0,
                                              .ragged = GL_ROW_AXIS});
    }
  }
}

/* Kernels copy only a row's own bytes of its last packet, but initcheck counts the whole packet. */
static gpuloss_status fill_last_packets(const gl_heads_work *work, gl_matrix logits) {
  const gl_rows rest = {logits.sizes[1], gl_round_up(logits.sizes[1], 8) - logits.sizes[1]};
  if (rest.count == 0) return GPULOSS_OK;
  return gl_convert(work, all_of(work, GL_ONE, logits.sizes[0], rest.count),
                    gl_transposed(gl_rows_of(gl_transposed(logits), rest)));
}

static gpuloss_status prepare(gl_heads_work *work) {
  const gpuloss_call *call = work->call;
  GL_TRY(gl_set_scalar(work, GL_ONE, NULL, 1));
  for (int i = 0; i < call->head_count; i++) {
    const gl_head_plan *head = &work->plan.heads[i];
    GL_TRY(gl_convert(work, gl_matrix_of(&call->heads[i].weight), head->right));
    GL_TRY(gl_convert(work, gl_matrix_of(&call->heads[i].bias), head->bias));
    const gl_matrix ones = head->ones;
    GL_TRY(gl_convert(work, all_of(work, GL_ONE, ones.sizes[0], ones.sizes[1]), ones));
    GL_TRY(fill_last_packets(work, head->logits));
  }
  gl_job forward = *work->job;
  forward.backward = forward.expects = false;
  GL_TRY(gl_make_plan(&forward, &work->whole));
  if (call->reduction == GPULOSS_NONE) return GPULOSS_OK;
  GL_TRY(gl_set_scalar(work, GL_UNIT, NULL, gl_sum_unit(work)));
  if (work->whole.counts_terms || work->whole.divides_by_count) GL_TRY(gl_count_kept_rows(work));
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
  if (call->flags & GPULOSS_GRADIENTS_WRITTEN) return gl_rescale_gradients(job, call);
  const gl_context given = gl_context_of(job);
  gl_heads_work work = {.call = call, .job = job, .differentiates = logits.differentiates};
  GL_TRY(gl_require_workspace(&given,
                              gl_plan_heads(call, job, work.differentiates, NULL, &work.plan)));
  gl_plan_heads(call, job, work.differentiates, call->workspace, &work.plan);
  work.context =
      (gl_context){call->stream, work.plan.row_workspace, GL_ROW_WORKSPACE_BYTES, job->report};
  GL_TRY(prepare(&work));
  GL_TRY(gl_run_strips(&(gl_strips){.job = job,
                                    .state = &work,
                                    .rows = logits.sizes[0],
                                    .height = work.plan.height,
                                    .list_scores = list_scores,
                                    .epilogue = epilogue,
                                    .list_gradients = list_gradients}));
  return finish(&work);
}
