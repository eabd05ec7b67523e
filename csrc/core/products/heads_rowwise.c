/* The epilogue of any rowwise loss: the product leaves float32 logits, and the other engines run on
 * those. */
#include "core/plan/launch.h"
#include "core/products/heads_operands.h"

/* Tensor cores round their sums toward zero, which takes 2e-4 from a logit of 20 over a depth of
 * 4096. Pieces are added with proper rounding. */
enum { DEEPEST_EXACT_PRODUCT = 1024 };

gpuloss_status gl_list_logits(const void *state, gl_rows rows, gl_products *products) {
  const gl_heads_work *work = state;
  const gpuloss_call *call = work->call;
  const bool is_read_by_token = call->reduction == GPULOSS_NONE && !call->on_strip &&
                                !work->job->backward && work->job->loss->label != GL_NO_LABEL;
  for (int i = 0; i < call->head_count; i++) {
    gl_product scores;
    GL_TRY(gl_prepare_scores(work, i, rows, &scores));
    scores.out = gl_top(work->plan.heads[i].logits, rows);
    if (is_read_by_token && call->device == GPULOSS_CUDA && gl_is_half(scores.a.dtype))
      scores.deepest = DEEPEST_EXACT_PRODUCT;
    gl_add_product(products, scores);
  }
  return GPULOSS_OK;
}

/* Some rows of a tensor with two axes at most, of which the last has the classes. */
typedef struct window {
  int64_t sizes[2];
} window;

static gpuloss_tensor cut(window *view, gpuloss_tensor tensor, gl_rows rows) {
  if (tensor.dtype == GPULOSS_ABSENT || tensor.ndim < 2 || tensor.sizes[0] == 1) return tensor;
  const gl_matrix part = gl_rows_of(gl_matrix_of(&tensor), rows);
  *view = (window){{rows.count, tensor.sizes[1]}};
  tensor.data = part.data;
  tensor.sizes = view->sizes;
  return tensor;
}

/* The part of the call on the logits that concerns some rows. */
typedef struct piece_call {
  gpuloss_call call;
  gl_rows rows;
  gpuloss_tensor inputs[GL_MAX_INPUTS], gradients[GL_MAX_INPUTS];
  window input_views[GL_MAX_INPUTS], gradient_views[GL_MAX_INPUTS];
  gl_matrix seen[GL_MAX_HEADS], slopes[GL_MAX_HEADS], mask;
} piece_call;

static gpuloss_tensor per_token(const piece_call *piece, void *data, int dtype) {
  return (gpuloss_tensor){data, piece->mask.sizes, piece->mask.strides, 1, dtype};
}

static void cut_call(const gl_heads_work *work, gl_rows rows, piece_call *piece) {
  const gpuloss_call *whole = work->job->call;
  const gl_listing *listing = &work->plan.listing;
  const int label = work->job->loss->info.label_input;
  piece->rows = rows;
  piece->mask = gl_dense(listing->mask + rows.first, GPULOSS_UINT8, rows.count, 1);
  for (int i = 0; i < whole->input_count; i++) {
    piece->inputs[i] = cut(&piece->input_views[i], whole->inputs[i], rows);
    piece->gradients[i] = cut(&piece->gradient_views[i], whole->gradients[i], rows);
  }
  if (label) piece->inputs[label] = per_token(piece, listing->classes + rows.first, GPULOSS_INT64);
  for (int i = 0; i < work->call->head_count; i++) {
    const gl_head_plan *head = &work->plan.heads[i];
    piece->seen[i] = gl_top(head->seen, rows);
    piece->slopes[i] = gl_slopes_of(work, i, rows);
    piece->inputs[i] = gl_tensor_of(&piece->seen[i]);
    if (gl_exists(piece->slopes[i]))
      piece->gradients[i] =
          head->adjusts_slopes ? piece->inputs[i] : gl_tensor_of(&piece->slopes[i]);
  }
  piece->call = (gpuloss_call){.struct_size = sizeof(gpuloss_call),
                               .loss = whole->loss,
                               .device = whole->device,
                               .stream = whole->stream,
                               .inputs = piece->inputs,
                               .parameters = whole->parameters,
                               .input_count = whole->input_count,
                               .parameter_count = whole->parameter_count,
                               .dim = -1,
                               .gradients = piece->gradients,
                               .workspace = work->context.workspace,
                               .workspace_bytes = work->context.workspace_bytes};
  /* A dropped token's class is listed as ignored. */
  if (!label && gl_exists(listing->kept))
    piece->call.mask = per_token(piece, piece->mask.data, GPULOSS_UINT8);
}

static gpuloss_status run(const gl_heads_work *work, const gl_entry *loss, const gpuloss_call *call,
                          bool backward) {
  gl_job job = {.call = call,
                .report = work->job->report,
                .backward = backward,
                .backend = work->job->backend,
                .loss = loss,
                .weighted = call->input_count > loss->info.input_count};
  GL_TRY(gl_validate(&job));
  return gl_run_job(&job);
}

/* A loss whose output is the top of a strip's matrix, which has a column for each. */
static gpuloss_status run_unreduced(const gl_heads_work *work, const gl_entry *loss,
                                    gpuloss_call call, gl_rows rows, gl_matrix outputs,
                                    bool backward) {
  const gl_matrix by_output = gl_transposed(gl_top(outputs, rows));
  const int lone = outputs.sizes[1] == 1;
  call.output = (gpuloss_tensor){by_output.data, by_output.sizes + lone, by_output.strides + lone,
                                 2 - lone, by_output.dtype};
  return run(work, loss, &call, backward);
}

/* Forward makes what the loss sees. Backward finds its gradient there, and makes the slopes. */
static gpuloss_status transform(const gl_heads_work *work, const piece_call *piece, int index,
                                bool backward) {
  const gpuloss_head *head = &work->call->heads[index];
  const gl_matrix logits = gl_top(work->plan.heads[index].logits, piece->rows);
  const gpuloss_tensor input = gl_tensor_of(&logits), slopes = gl_tensor_of(&piece->slopes[index]);
  const double parameters[] = {head->logit_scale != 0 ? head->logit_scale : 1, head->softcap};
  const gpuloss_call call = {.device = piece->call.device,
                             .stream = piece->call.stream,
                             .inputs = &input,
                             .parameters = parameters,
                             .input_count = 1,
                             .parameter_count = 2,
                             .mask = gl_tensor_of(&piece->mask),
                             .output = piece->inputs[index],
                             .gradients = &slopes};
  return run(work, gl_find_entry("squashed_logits"), &call, backward);
}

static gpuloss_status pick(const gl_heads_work *work, const piece_call *piece, int index,
                           bool backward) {
  const gpuloss_head *head = &work->call->heads[index];
  if (head->ids.dtype == GPULOSS_ABSENT) return GPULOSS_OK;
  const gl_picking picking = {piece->seen[index], gl_matrix_of(&head->ids),
                              gl_matrix_of(&head->picked),
                              work->plan.listing.order + piece->rows.first, backward};
  return work->job->backend->heads->pick(&picking, &work->context);
}

static gpuloss_status write_statistics(const gl_heads_work *work, const piece_call *piece) {
  const gl_entry *loss = gl_find_entry(work->job->loss->declared->statistics_by);
  double parameters[GL_MAX_PARAMETERS];
  gpuloss_call call = piece->call;
  call.parameters = parameters;
  call.parameter_count = loss->info.parameter_count;
  call.input_count = loss->info.input_count;
  for (int i = 0; i < call.parameter_count; i++)
    parameters[i] = gl_parameter_named(work->job, loss->info.parameters[i].name, 0);
  GL_TRY(run_unreduced(work, loss, call, piece->rows, work->plan.statistics, false));
  return gl_scatter(work, piece->rows, work->plan.statistics,
                    gl_by_token(&work->call->heads[0].statistics));
}

int64_t gl_pieces_before(const gl_heads_work *work, int64_t row) {
  const gl_run run = work->run;
  return row / run.height * divide_up(run.height, run.piece) +
         divide_up(row % run.height, run.piece);
}

/* One pass gives the sum and its gradient. */
static gpuloss_status reduce(const gl_heads_work *work, const piece_call *piece) {
  gpuloss_call call = piece->call;
  const int64_t index = gl_pieces_before(work, piece->rows.first);
  const double unit = gl_sum_unit(work);
  call.reduction = work->call->reduction;
  if (call.reduction == GPULOSS_MEAN) call.host_divisor = &unit;
  call.output = (gpuloss_tensor){
      .data = (char *)work->plan.sums + index * gl_dtype_bytes(gl_work_dtype(work)),
      .dtype = gl_work_dtype(work)};
  if (work->plan.differentiates)
    call.expected = gl_scalar(work, work->plan.has_factors ? GL_UNIT : GL_PER_TERM);
  return run(work, work->job->loss, &call, false);
}

static gpuloss_status keep_terms(const gl_heads_work *work, const piece_call *piece) {
  const gpuloss_call *whole = work->call;
  const gl_rows rows = piece->rows;
  GL_TRY(run_unreduced(work, work->job->loss, piece->call, rows, work->plan.terms, false));
  if (!work->job->backward)
    GL_TRY(gl_scatter(work, rows, work->plan.terms, gl_by_token(&whole->output)));
  if (!piece->call.saved) return GPULOSS_OK;
  const int code =
      whole->on_strip ? whole->on_strip(whole->callback_context, rows.first, rows.count) : 0;
  if (code != 0)
    return gl_fail(work->job->report, GPULOSS_CALLBACK_FAILED, "on_strip returned %d", code);
  GL_TRY(gl_gather_upstream(work, rows));
  return run_unreduced(work, work->job->loss, piece->call, rows, work->plan.upstream, true);
}

gpuloss_status gl_rowwise_epilogue(const void *state, gl_rows rows) {
  const gl_heads_work *work = state;
  const gpuloss_call *call = work->call;
  piece_call piece;
  cut_call(work, rows, &piece);
  for (int i = 0; i < call->head_count; i++) {
    if (gl_head_transforms(&call->heads[i])) GL_TRY(transform(work, &piece, i, false));
    if (!work->job->backward) GL_TRY(pick(work, &piece, i, false));
  }
  if (gl_exists(work->plan.statistics) && !work->job->backward)
    GL_TRY(write_statistics(work, &piece));
  if (work->plan.differentiates || work->run.is_saved) {
    piece.call.saved = work->plan.row_saved.data;
    piece.call.saved_bytes = work->plan.row_saved.bytes;
  }
  GL_TRY(call->reduction == GPULOSS_NONE ? keep_terms(work, &piece) : reduce(work, &piece));
  for (int i = 0; i < call->head_count; i++) {
    if (!gl_exists(piece.slopes[i]) || !work->plan.heads[i].adjusts_slopes) continue;
    GL_TRY(pick(work, &piece, i, true));
    GL_TRY(gl_head_transforms(&call->heads[i]) ? transform(work, &piece, i, true)
                                               : gl_convert(work, piece.seen[i], piece.slopes[i]));
  }
  return GPULOSS_OK;
}
