/* The epilogues that run inside the library's own product. */
#include "core/products/heads_operands.h"

static float parameter(const gl_heads_work *work, const char *name, double otherwise) {
  return (float)gl_parameter_named(work->job, name, otherwise);
}

static gpuloss_status open_terms(const gl_heads_work *work, gl_rows rows, bool has_slopes,
                                 gl_terms *terms) {
  const gl_heads_plan *plan = &work->plan;
  const bool reduced = work->call->reduction != GPULOSS_NONE;
  *terms = (gl_terms){.order = plan->listing.order + rows.first,
                      .upstream = reduced ? plan->scalars[GL_PER_TERM] : plan->upstream.data,
                      .upstream_step = !reduced,
                      .unit = gl_sum_unit(work)};
  if (!work->job->backward && work->job->loss->info.outputs == 1)
    terms->losses = reduced ? (float *)plan->sums + rows.first : plan->terms.data;
  return has_slopes && !reduced ? gl_gather_upstream(work, rows) : GPULOSS_OK;
}

static gpuloss_status close_terms(const gl_heads_work *work, gl_rows rows) {
  if (work->job->backward || work->call->reduction != GPULOSS_NONE) return GPULOSS_OK;
  return gl_scatter(work, rows, work->plan.terms, gl_by_token(&work->call->output));
}

gpuloss_status gl_softmax_epilogue(const void *state, gl_rows rows) {
  const gl_heads_work *work = state;
  const gpuloss_call *call = work->call;
  const gl_heads_plan *plan = &work->plan;
  const bool is_surprise = work->job->loss->declared->softmax == GL_SURPRISE_OF_CLASS;
  const bool forward = !work->job->backward;
  const gl_matrix statistics = is_surprise ? plan->statistics : plan->terms;
  const gl_matrix factors =
      work->run.is_saved ? gl_rows_of(plan->saved_factors, rows) : plan->factors;
  gl_softmax softmax = {.classes = plan->listing.classes + rows.first,
                        .scale = parameter(work, "scale", 1),
                        .softcap = parameter(work, "softcap", 0),
                        .smoothing = parameter(work, "smoothing", 0),
                        .z_loss = parameter(work, "z_loss", 0),
                        .polishes = forward && call->reduction == GPULOSS_NONE,
                        .statistics = forward ? statistics.data : NULL,
                        .statistics_stride = statistics.strides[1],
                        .sign = is_surprise ? 1 : -1,
                        .magnifier = (float)plan->magnifier,
                        .factors = factors.data};
  if (work->job->weighted)
    softmax.class_weights = gl_matrix_of(&call->inputs[call->input_count - 1]);
  GL_TRY(gl_prepare_scores(work, 0, rows, &softmax.scores));
  softmax.scores.out = gl_slopes_of(work, 0, rows);
  GL_TRY(open_terms(work, rows, gl_exists(softmax.scores.out), &softmax.terms));
  GL_TRY(work->job->backend->heads->softmax(&softmax, &work->context));
  if (forward && gl_exists(plan->statistics))
    GL_TRY(gl_scatter(work, rows, plan->statistics, gl_by_token(&call->heads[0].statistics)));
  return close_terms(work, rows);
}

gpuloss_status gl_divergence_epilogue(const void *state, gl_rows rows) {
  const gl_heads_work *work = state;
  gl_divergence divergence = {.slopes = gl_slopes_of(work, 1, rows),
                              .scale = parameter(work, "scale", 1)};
  for (int i = 0; i < 2; i++) {
    GL_TRY(gl_prepare_scores(work, i, rows, &divergence.scores[i]));
    divergence.scores[i].out = gl_top(work->plan.heads[i].logits, rows);
  }
  GL_TRY(open_terms(work, rows, gl_exists(divergence.slopes), &divergence.terms));
  GL_TRY(work->job->backend->heads->divergence(&divergence, &work->context));
  return close_terms(work, rows);
}
