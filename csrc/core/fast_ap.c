/* FastAP on the strips engine: normalise, rank each strip, and undo the normalisation. */
#include <inttypes.h>

#include "core/self_product.h"

/* Keeps every workspace size within 63 bits. */
static const int64_t longest_side = INT64_C(1) << 28;

typedef struct ranking {
  const gl_backend *backend;
  const gl_fast_ap *loss;
  const gl_context *context;
} ranking;

static gpuloss_status rank_strip(const void *state, const gl_strip *strip) {
  const ranking *work = state;
  return work->backend->rank(work->loss, strip, work->context);
}

static gpuloss_status check(const gl_job *job) {
  const gpuloss_call *call = job->call;
  const gpuloss_tensor *labels = &call->inputs[1];
  const double bins = call->parameters[0], binning = call->parameters[1];
  const gpuloss_status invalid = GPULOSS_INVALID_ARGUMENT;
  if (labels->ndim != 1 || labels->sizes[0] != job->term_count)
    return gl_fail(job->report, invalid, "labels must have shape [%" PRId64 "]", job->term_count);
  if (!(bins >= 1) || bins != floor(bins))
    return gl_fail(job->report, invalid, "num_bins must be a positive integer, not %g", bins);
  if (binning != 0 && binning != 1)
    return gl_fail(job->report, invalid, "binning must be 0 or 1, not %g", binning);
  if (!call->multiply) return gl_fail(job->report, invalid, "fast_ap needs multiply");
  if (bins > GPULOSS_MAX_BINS)
    return gl_fail(job->report, GPULOSS_UNSUPPORTED, "num_bins is %g, past the limit of %d", bins,
                   GPULOSS_MAX_BINS);
  if (job->shape.sizes[0] > longest_side || job->shape.sizes[1] > longest_side)
    return gl_fail(job->report, GPULOSS_UNSUPPORTED, "embeddings have a side longer than 2^28");
  return GPULOSS_OK;
}

static gl_view view_of(const gpuloss_tensor *tensor) {
  if (tensor->dtype == GPULOSS_ABSENT) return (gl_view){0};
  return (gl_view){tensor->data, tensor->ndim > 0 && tensor->sizes[0] > 1 ? tensor->strides[0] : 0,
                   tensor->ndim > 1 ? tensor->strides[1] : 0, tensor->dtype};
}

static gl_fast_ap describe(const gl_job *job) {
  const gpuloss_call *call = job->call;
  gl_fast_ap loss = {.rows = job->shape.sizes[0],
                     .depth = job->shape.sizes[1],
                     .bins = (int32_t)call->parameters[0],
                     .centers = (int32_t)call->parameters[1],
                     .embeddings = view_of(&call->inputs[0]),
                     .labels = view_of(&call->inputs[1]),
                     .mask = view_of(&call->mask)};
  if (job->backward) {
    loss.upstream = view_of(&call->output);
    loss.gradient = view_of(&call->gradients[0]);
  } else if (call->saved && job->saved_bytes > 0) {
    loss.gradient = (gl_view){call->saved, loss.depth, 1, gl_real_dtype(job->wide)};
  }
  return loss;
}

/* Returns the bytes needed. The sum of the terms takes the start of the workspace. */
static size_t lay_out(const gl_job *job, gl_fast_ap *loss, void *workspace) {
  const size_t real_bytes = job->wide ? sizeof(double) : sizeof(float);
  gl_arena arena = {workspace, 0};
  gl_take(&arena, GL_SUM_WORKSPACE_BYTES, 1);
  loss->strips = gl_plan_self_product(job, loss->rows, loss->depth,
                                      loss->gradient.dtype != GPULOSS_ABSENT, &arena);
  loss->keys = gl_take(&arena, loss->rows, sizeof(int64_t));
  loss->lengths = gl_take(&arena, loss->rows, sizeof(double));
  loss->squared_lengths = gl_take(&arena, loss->rows, real_bytes);
  loss->short_row_sums = gl_take(&arena, loss->rows, sizeof(double));
  loss->terms = gl_take(&arena, loss->rows, real_bytes);
  loss->counted = gl_take(&arena, loss->rows, 1);
  return arena.used;
}

gpuloss_status gl_run_fast_ap(const gl_job *job) {
  const gpuloss_call *call = job->call;
  GL_TRY(check(job));
  gl_fast_ap loss = describe(job);
  const bool counts_terms = !loss.centers || loss.mask.dtype != GPULOSS_ABSENT;
  if (job->backward && loss.gradient.dtype == GPULOSS_ABSENT) return GPULOSS_OK;
  if (job->backward && call->reduction != GPULOSS_NONE)
    return gl_scale_saved_gradient(job, counts_terms);

  const gl_context context = {call->stream, call->workspace, call->workspace_bytes, job->report};
  GL_TRY(gl_require_workspace(&context, lay_out(job, &loss, NULL)));
  lay_out(job, &loss, call->workspace);
  if (loss.rows > 0) {
    const ranking work = {job->backend, &loss, &context};
    GL_TRY(job->backend->normalize(&loss, false, &context));
    GL_TRY(gl_run_self_product(job, &loss.strips, rank_strip, &work));
    if (loss.strips.strip.wants_gradient) GL_TRY(job->backend->normalize(&loss, true, &context));
  }
  if (job->backward) return GPULOSS_OK;
  return gl_reduce_terms(job, loss.terms, counts_terms ? loss.counted : NULL, &context);
}
