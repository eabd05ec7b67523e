/* Runs a loss on pairs through the products driver.
 *
 * A reduced loss finds its gradient in forward, and backward only scales it. An unreduced one needs
 * each anchor's upstream gradient first, so backward runs the strips again. */
#include "core/products/pair_anchors.h"
#include "core/products/pairs_driver.h"

typedef struct pair_work {
  const gl_job *job;
  const gl_pairs *pairs;
  const gl_pair_steps *steps;
  const gl_context *context;
} pair_work;

static gpuloss_status list_scores(const void *state, gl_rows rows, gl_products *products) {
  gl_add_product(products, gl_pair_scores(((const pair_work *)state)->pairs, rows));
  return GPULOSS_OK;
}

/* A symmetric loss's gradient needs every column's whole softmax. So all strips but the first are
 * scored beforehand for that alone, and the first completes it. */
static gpuloss_status preview(const void *state, gl_rows rows) {
  const pair_work *work = state;
  return work->steps->sum_columns(work->pairs, rows, rows.first == work->pairs->height,
                                  work->context);
}

static gpuloss_status epilogue(const void *state, gl_rows rows) {
  const pair_work *work = state;
  const gl_pairs *pairs = work->pairs;
  const bool first = rows.first == 0, last = gl_is_last_strip(pairs, rows);
  if (pairs->symmetric && (first || !pairs->wants_gradient)) {
    const bool fresh = pairs->wants_gradient ? last : first;
    GL_TRY(work->steps->sum_columns(pairs, rows, fresh, work->context));
    if (pairs->wants_gradient || last) GL_TRY(work->steps->merge_columns(pairs, work->context));
  }
  return work->steps->rank(pairs, rows, work->context);
}

static gpuloss_status sum_tiles(const void *state, gl_rows rows) {
  const pair_work *work = state;
  const gl_product scores = gl_pair_scores(work->pairs, rows);
  return work->steps->sum_tiles(work->pairs, &scores, rows, work->context);
}

static gpuloss_status rank_tiles(const void *state, gl_rows rows) {
  const pair_work *work = state;
  const gl_pairs *pairs = work->pairs;
  const gl_product scores = gl_pair_scores(pairs, rows);
  if (pairs->symmetric && !pairs->wants_gradient) return GPULOSS_OK;
  return work->steps->rank_tiles(pairs, &scores, rows, work->context);
}

static gpuloss_status list_gradients(const void *state, gl_rows rows, gl_products *products) {
  gl_list_pair_gradients(((const pair_work *)state)->pairs, rows, products);
  return GPULOSS_OK;
}

static gpuloss_status conclude(const void *state, gl_rows rows) {
  const pair_work *work = state;
  const gl_pairs *pairs = work->pairs;
  for (int side = GL_LEFT; side <= GL_RIGHT; side++) {
    if (pairs->sides[side].trained && pairs->partners.per_anchor > 0 && !pairs->shard)
      GL_TRY(work->steps->add_partners(pairs, side, rows, work->context));
  }
  const bool closes = gl_is_last_strip(pairs, rows) || gl_rows_to_follow(pairs) > 0;
  return closes && !pairs->small ? work->steps->close(pairs, rows, work->context) : GPULOSS_OK;
}

static gpuloss_status run_strips(const pair_work *work) {
  const gl_pairs *pairs = work->pairs;
  const bool tiled = pairs->tiles.block_pairs > 0;
  const gl_rows rows = {0, pairs->sides[GL_LEFT].padded_rows};
  GL_TRY(work->steps->prepare(pairs, work->context));
  if (tiled && pairs->symmetric) {
    GL_TRY(gl_run_strips(&(gl_strips){.job = work->job,
                                      .state = work,
                                      .rows = rows,
                                      .height = pairs->tiles.summing_height,
                                      .epilogue = sum_tiles}));
    GL_TRY(work->steps->merge_columns(pairs, work->context));
  }
  return gl_run_strips(
      &(gl_strips){.job = work->job,
                   .state = work,
                   .rows = rows,
                   .height = pairs->height,
                   .piece = pairs->piece,
                   .multiply = pairs->small ? work->steps->multiply_small : NULL,
                   .list_scores = tiled ? NULL : list_scores,
                   .preview = !tiled && pairs->symmetric && pairs->wants_gradient ? preview : NULL,
                   .epilogue = tiled ? rank_tiles : epilogue,
                   .list_gradients = gl_multiplies_back(pairs) ? list_gradients : NULL,
                   .conclusion = conclude});
}

gpuloss_status gl_run_pairs(const gl_job *job) {
  const gpuloss_call *call = job->call;
  const gl_context context = gl_context_of(job);
  gl_pairs pairs = gl_describe_pairs(job);
  GL_TRY(gl_choose_pair_products(job, &pairs));
  gl_plan_pair_strips(job, &pairs);
  const pair_work work = {job, &pairs, job->backend->pairs, &context};
  const bool saves = pairs.wants_gradient && call->reduction != GPULOSS_NONE && !job->expects;
  const bool runs_strips = !(saves && job->backward);
  if (runs_strips) {
    GL_TRY(gl_require_workspace(&context, gl_lay_out_workspace(&pairs, !saves, NULL)));
    gl_lay_out_workspace(&pairs, !saves, call->workspace);
  }
  if (saves) gl_lay_out_saved(job, &pairs);
  if (runs_strips) GL_TRY(run_strips(&work));
  if (job->expects) pairs.output = (gl_view){0}; /* which reads as an upstream gradient of 1 */
  return job->backward || job->expects ? work.steps->write_gradients(&pairs, &context) : GPULOSS_OK;
}
