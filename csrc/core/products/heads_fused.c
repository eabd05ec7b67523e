/* The epilogue of a softmax against a class, inside the library's own product. */
#include "core/products/heads_operands.h"

static float parameter(const gl_heads_work *work, const char *name, double otherwise) {
  return (float)gl_parameter_named(work->job, name, otherwise);
}

static void ask_for_results(const gl_heads_work *work, gl_rows rows, gl_softmax *softmax) {
  const gl_heads_plan *plan = &work->plan;
  const bool reduced = work->call->reduction != GPULOSS_NONE;
  const bool is_surprise = work->job->loss->declared->softmax == GL_SURPRISE_OF_CLASS;
  const gl_matrix statistics = is_surprise ? plan->statistics : plan->terms;
  if (is_surprise) softmax->losses = reduced ? (float *)plan->sums + rows.first : plan->terms.data;
  softmax->loss_unit = gl_sum_unit(work);
  softmax->statistics = statistics.data;
  softmax->statistics_stride = statistics.strides[1];
  softmax->polishes = !reduced;
}

static gpuloss_status ask_for_slopes(const gl_heads_work *work, gl_rows rows, gl_softmax *softmax) {
  const gl_heads_plan *plan = &work->plan;
  const bool reduced = work->call->reduction != GPULOSS_NONE;
  softmax->upstream = reduced ? plan->scalars[GL_PER_TERM] : plan->upstream.data;
  softmax->upstream_step = !reduced;
  softmax->sign = work->job->loss->declared->softmax == GL_SURPRISE_OF_CLASS ? 1 : -1;
  softmax->magnifier = (float)plan->magnifier;
  softmax->factors =
      work->run.is_saved ? gl_rows_of(plan->saved_factors, rows).data : plan->factors.data;
  return reduced ? GPULOSS_OK : gl_gather_upstream(work, rows);
}

gpuloss_status gl_fused_epilogue(const void *state, gl_rows rows) {
  const gl_heads_work *work = state;
  const gpuloss_call *call = work->call;
  const gl_heads_plan *plan = &work->plan;
  gl_softmax softmax = {.order = plan->listing.order + rows.first,
                        .classes = plan->listing.classes + rows.first,
                        .scale = parameter(work, "scale", 1),
                        .softcap = parameter(work, "softcap", 0),
                        .smoothing = parameter(work, "smoothing", 0),
                        .z_loss = parameter(work, "z_loss", 0)};
  if (work->job->weighted)
    softmax.class_weights = gl_matrix_of(&call->inputs[call->input_count - 1]);
  GL_TRY(gl_prepare_scores(work, 0, rows, &softmax.scores));
  softmax.scores.out = gl_slopes_of(work, 0, rows);
  if (gl_exists(softmax.scores.out)) GL_TRY(ask_for_slopes(work, rows, &softmax));
  if (!work->job->backward) ask_for_results(work, rows, &softmax);
  GL_TRY(work->job->backend->heads->softmax(&softmax, &work->context));
  if (work->job->backward) return GPULOSS_OK;
  if (gl_exists(plan->statistics))
    GL_TRY(gl_scatter(work, rows, plan->statistics, gl_by_token(&call->heads[0].statistics)));
  if (call->reduction != GPULOSS_NONE) return GPULOSS_OK;
  return gl_scatter(work, rows, plan->terms, gl_by_token(&call->output));
}
