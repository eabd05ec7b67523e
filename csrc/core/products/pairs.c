/* Runs a loss on pairs through the strips engine.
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
  int64_t height;
} pair_work;

static gpuloss_status score(const void *state, gl_rows rows) {
  const pair_work *work = state;
  return gl_score_pairs(work->job, work->pairs, rows);
}

/* A symmetric loss's gradient needs every column's whole softmax. So all strips but the first are
 * scored beforehand for that alone, and the first completes it. */
static gpuloss_status sum_later_strips(const pair_work *work) {
  const int64_t end = work->pairs->sides[GL_LEFT].padded_rows;
  for (gl_rows rows = {work->height, work->height}; rows.first < end; rows.first += work->height) {
    if (rows.count > end - rows.first) rows.count = end - rows.first;
    GL_TRY(score(work, rows));
    GL_TRY(work->steps->sum_columns(work->pairs, rows, rows.first == work->height, work->context));
  }
  return GPULOSS_OK;
}

static gpuloss_status row_function(const void *state, gl_rows rows) {
  const pair_work *work = state;
  const gl_pairs *pairs = work->pairs;
  const bool first = rows.first == 0, last = gl_is_last_strip(pairs, rows);
  if (pairs->symmetric && (first || !pairs->wants_gradient)) {
    const bool fresh = pairs->wants_gradient ? last : first;
    GL_TRY(work->steps->sum_columns(pairs, rows, fresh, work->context));
    if (pairs->wants_gradient || last) GL_TRY(work->steps->merge_columns(pairs, work->context));
  }
  GL_TRY(work->steps->rank(pairs, rows, work->context));
  if (pairs->small || !(last || gl_rows_to_follow(pairs) > 0)) return GPULOSS_OK;
  return work->steps->close(pairs, rows, work->context);
}

static gpuloss_status multiply_back(const void *state, gl_rows rows) {
  const pair_work *work = state;
  return gl_multiply_pairs_back(work->job, work->pairs, rows);
}

static gpuloss_status run_strips(const pair_work *work) {
  const gl_pairs *pairs = work->pairs;
  GL_TRY(work->steps->prepare(pairs, work->context));
  if (pairs->symmetric && pairs->wants_gradient) GL_TRY(sum_later_strips(work));
  const gl_strip_steps steps = {score, row_function, multiply_back};
  return gl_run_strips(steps, work, pairs->sides[GL_LEFT].padded_rows, work->height);
}

gpuloss_status gl_run_pairs(const gl_job *job) {
  const gpuloss_call *call = job->call;
  const gl_context context = gl_context_of(job);
  gl_pairs pairs = gl_describe_pairs(job);
  const pair_work work = {job, &pairs, job->backend->pairs, &context, gl_plan_pairs(job, &pairs)};
  const bool saves = pairs.wants_gradient && call->reduction != GPULOSS_NONE;
  const bool runs_strips = !(saves && job->backward);
  if (runs_strips) {
    GL_TRY(gl_require_workspace(&context, gl_lay_out_workspace(&pairs, work.height, NULL)));
    gl_lay_out_workspace(&pairs, work.height, call->workspace);
  }
  if (saves) gl_lay_out_saved(job, &pairs);
  if (runs_strips) GL_TRY(run_strips(&work));
  return job->backward ? work.steps->write_gradients(&pairs, &context) : GPULOSS_OK;
}
