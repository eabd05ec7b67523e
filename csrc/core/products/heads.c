/* Runs a call with heads through the products driver: what comes before the strips, the products
 * that turn a strip's slopes into gradients, and what comes after. */
#include "core/plan/launch.h"
#include "core/products/heads_operands.h"

static bool reads_saved(const gl_heads_work *work) {
  return work->run.is_saved && work->job->backward;
}

/* In float16 the factors go on a copy of the slopes, since the input has no range for them. */
static bool copies_saved(const gl_heads_work *work) {
  return reads_saved(work) && work->plan.saved_slopes.dtype == GPULOSS_FLOAT16;
}

/* In place of an epilogue: the upstream gradient joins the saved factors. */
static gpuloss_status read_saved(const void *state, gl_rows rows) {
  const gl_heads_work *work = state;
  const gl_heads_plan *plan = &work->plan;
  GL_TRY(gl_gather(work, rows, gl_by_token(&work->call->output),
                   gl_rows_of(plan->saved_factors, rows), plan->factors));
  if (!copies_saved(work) || !plan->heads[0].has_slopes) return GPULOSS_OK;
  const gl_move copy = {.from = gl_slopes_of(work, 0, rows),
                        .to = gl_top(plan->heads[0].slopes, rows),
                        .direction = GL_IN_PLACE,
                        .map = gl_map_of(work, rows, plan->factors)};
  return work->job->backend->heads->move_rows(&copy, &work->context);
}

static gl_matrix factors_of(const gl_heads_work *work) {
  const bool has_factors = reads_saved(work) ? !copies_saved(work) : work->plan.has_factors;
  return has_factors ? work->plan.factors : (gl_matrix){0};
}

static gl_product product_of_slopes(const gl_heads_work *work, int head, gl_rows rows,
                                    gl_scratch scratch) {
  return (gl_product){.a = copies_saved(work) ? gl_top(work->plan.heads[head].slopes, rows)
                                              : gl_slopes_of(work, head, rows),
                      .kept = {work->plan.listing.count, rows.first},
                      .pairs = work->plan.pairs,
                      .tickets = work->plan.listing.tickets,
                      .scratch = scratch.data,
                      .scratch_bytes = scratch.bytes};
}

/* Adds the transposed slopes, times `from` as it is gathered into `left`, to `sums`. */
static gpuloss_status list_sum(const gl_heads_work *work, int head, gl_rows rows, gl_matrix from,
                               gl_matrix left, gl_matrix sums, gl_products *products) {
  if (!gl_exists(sums)) return GPULOSS_OK;
  gl_product product = product_of_slopes(work, head, rows, work->plan.scratch);
  product.a = gl_transposed(product.a);
  product.b = gl_top(left, rows);
  product.out = sums;
  product.accumulates = rows.first > 0;
  product.ragged = GL_ROW_AXIS;
  product.role = GL_WEIGHT_GRADIENT;
  gl_add_product(products, product);
  return gl_gather(work, rows, from, factors_of(work), left);
}

static gpuloss_status list_gradients(const void *state, gl_rows rows, gl_products *products) {
  const gl_heads_work *work = state;
  const gl_head_plan *heads = work->plan.heads;
  const gl_matrix ones = {.data = work->plan.scalars[GL_ONE], .dtype = gl_work_dtype(work)};
  for (int i = 0; i < work->call->head_count; i++) {
    const gl_head_plan *head = &heads[i];
    GL_TRY(list_sum(work, i, rows, head->input, head->left, head->weight_gradient.sums, products));
    GL_TRY(list_sum(work, i, rows, ones, head->ones, head->bias_gradient.sums, products));
  }
  for (int i = 0; i < work->call->head_count; i++) {
    if (!gl_exists(heads[i].input_gradient)) continue;
    gl_product product = product_of_slopes(work, i, rows, work->plan.all_scratch);
    product.b = heads[i].right;
    product.out = heads[i].input_gradient;
    product.ragged = GL_DEPTH_AXIS;
    product.role = GL_INPUT_GRADIENT;
    product.placed = gl_map_of(work, rows, factors_of(work));
    gl_add_product(products, product);
  }
  return GPULOSS_OK;
}

/* Kernels copy only a row's own bytes of its last packet, but initcheck counts the whole packet. */
static gpuloss_status fill_last_packets(const gl_heads_work *work, gl_matrix logits) {
  const gl_rows rest = {logits.sizes[1], gl_round_up(logits.sizes[1], 8) - logits.sizes[1]};
  return gl_fill(work, gl_transposed(gl_rows_of(gl_transposed(logits), rest)), 0);
}

static gpuloss_status prepare_head(const gl_heads_work *work, int index) {
  const gl_head_plan *head = &work->plan.heads[index];
  GL_TRY(gl_convert(work, gl_matrix_of(&work->call->heads[index].weight), head->right));
  GL_TRY(gl_convert(work, gl_matrix_of(&work->call->heads[index].bias), head->rounded_bias));
  GL_TRY(gl_convert(work, head->rounded_bias, head->bias));
  if (gl_exists(head->ones)) GL_TRY(gl_set_scalar(work, GL_ONE, NULL, 1));
  /* Transforms and sheets read, and then drop, the rows that the library's product skips. */
  const bool fits_sheets =
      work->plan.way == GL_BY_ROWS && head->logits.sizes[1] <= GL_ROW_TILE << WARP_LOG2;
  if (work->plan.pairs > 0 && (fits_sheets || head->seen.data != head->logits.data))
    GL_TRY(gl_fill(work, head->logits, 0));
  return fill_last_packets(work, head->seen);
}

/* Where only the first output has an upstream gradient, or one that is the same for all tokens. */
static gpuloss_status prepare_deferring(const gl_heads_work *work) {
  const gl_heads_plan *plan = &work->plan;
  if (!plan->defers && !(work->call->flags & GPULOSS_SAVES_SLOPES)) return GPULOSS_OK;
  gl_matrix first = plan->upstream;
  first.sizes[1] = 1;
  if (plan->way != GL_BY_SOFTMAX && plan->upstream.sizes[1] > 1)
    GL_TRY(gl_fill(work, plan->upstream, 0));
  if (!plan->defers) return GPULOSS_OK;
  GL_TRY(gl_fill(work, first, plan->magnifier));
  if (plan->way == GL_BY_SOFTMAX) return GPULOSS_OK;
  return gl_fill(work, plan->differentiates ? plan->factors : plan->saved_factors,
                 1 / plan->magnifier);
}

static gpuloss_status prepare(gl_heads_work *work) {
  const gpuloss_call *call = work->call;
  gl_job forward = *work->job;
  forward.backward = forward.expects = false;
  GL_TRY(gl_make_plan(&forward, &work->whole));
  GL_TRY(gl_list_tokens(work));
  for (int i = 0; i < call->head_count; i++) GL_TRY(prepare_head(work, i));
  if (call->reduction == GPULOSS_NONE) return prepare_deferring(work);
  GL_TRY(gl_set_scalar(work, GL_UNIT, NULL, gl_sum_unit(work)));
  if (work->whole.counts_terms || work->whole.divides_by_count) GL_TRY(gl_count_kept_rows(work));
  if (!work->plan.differentiates) return GPULOSS_OK;
  GL_TRY(work->job->backward ? gl_set_guess(work, &call->output, NULL)
                             : gl_set_guess(work, &call->expected, call->host_expected));
  GL_TRY(gl_divide_scalar(work, GL_GUESS, gl_scalar(work, GL_PER_TERM)));
  const bool by_rows = work->plan.way == GL_BY_ROWS;
  return by_rows && work->plan.has_factors ? gl_fill_with_upstream(work, work->plan.factors)
                                           : GPULOSS_OK;
}

static gpuloss_status run_strips(gl_heads_work *work, gl_run run) {
  work->run = run;
  static const gl_epilogue epilogues[] = {gl_rowwise_epilogue, gl_softmax_epilogue,
                                          gl_divergence_epilogue};
  const bool is_rowwise = !reads_saved(work) && work->plan.way == GL_BY_ROWS;
  return gl_run_strips(
      &(gl_strips){.job = work->job,
                   .state = work,
                   .rows = run.rows,
                   .height = run.height,
                   .piece = run.piece,
                   .list_scores = is_rowwise ? gl_list_logits : NULL,
                   .epilogue = reads_saved(work) ? read_saved : epilogues[work->plan.way],
                   .list_gradients = list_gradients});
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
  const int64_t rows = work->run.rows.count;
  const int64_t sums =
      work->plan.way == GL_BY_ROWS ? larger(1, gl_pieces_before(work, rows)) : rows;
  const gpuloss_call sum = {.reduction = GPULOSS_SUM, .output = gl_scalar(work, GL_TOTAL)};
  GL_TRY(gl_pass_forward(work, sum, gl_dense(work->plan.sums, gl_work_dtype(work), 1, sums)));
  return gl_divide_scalar(work, GL_TOTAL, work->call->output);
}

gpuloss_status gl_run_heads(gl_job *job) {
  const gpuloss_call *call = job->call;
  gl_logits_call logits;
  GL_TRY(gl_validate_heads(call, &logits, job));
  if (call->flags & GPULOSS_GRADIENTS_WRITTEN) return gl_rescale_gradients(job, call);
  const gl_context given = gl_context_of(job);
  int32_t pairs = 0;
  if (job->backend->heads->count_pairs) GL_TRY(job->backend->heads->count_pairs(&given, &pairs));
  gl_heads_work work = {.call = call, .job = job};
  gl_heads_plan *plan = &work.plan;
  GL_TRY(gl_require_workspace(&given,
                              gl_plan_heads(call, job, logits.differentiates, pairs, NULL, plan)));
  gl_plan_heads(call, job, logits.differentiates, pairs, call->workspace, plan);
  work.context =
      (gl_context){call->stream, plan->row_workspace.data, plan->row_workspace.bytes, job->report};
  GL_TRY(prepare(&work));
  const bool has_saved = plan->saved_run.rows.count > 0;
  if (has_saved) GL_TRY(run_strips(&work, plan->saved_run));
  if (!has_saved || plan->other_run.rows.count > 0) GL_TRY(run_strips(&work, plan->other_run));
  return finish(&work);
}
