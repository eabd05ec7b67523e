#include "core/self_product.h"

enum {
  HOST_STRIP_ROWS = 256,
  SHORTEST_STRIP = 512,
  TALLEST_STRIP = 2048,
  MOST_STRIP_SCORES = 1 << 27
};

/* In multiply-adds. Below this the split's extra launches cost more than tensor cores save. */
static const double smallest_split_product = 1 << 30;

/* Taller strips pass over the right factor's gradient less often; shorter ones save memory. */
static int64_t strip_height(const gl_job *job, int64_t rows) {
  int64_t height = TALLEST_STRIP;
  if (job->call->device == GPULOSS_HOST) {
    height = HOST_STRIP_ROWS;
  } else if (rows > height) {
    if (rows < 8 * height) height /= 2;
    while (height > SHORTEST_STRIP && height * rows > MOST_STRIP_SCORES) height /= 2;
  }
  return height < rows ? height : rows;
}

gl_strips gl_plan_self_product(const gl_job *job, int64_t rows, int64_t depth, bool wants_gradient,
                               gl_arena *arena) {
  rows = gl_round_up(rows, GL_STRIP_ALIGNMENT);
  depth = gl_round_up(depth > 0 ? depth : 1, GL_STRIP_ALIGNMENT);
  const size_t real_bytes = job->wide ? sizeof(double) : sizeof(float);
  const bool split = (job->call->flags & GPULOSS_SPLIT_PRODUCTS) && !job->wide &&
                     (double)rows * (double)rows * (double)depth >= smallest_split_product &&
                     job->backend->multiplies_halves && job->backend->multiplies_halves();

  gl_factor factor = {.rows = rows};
  gl_strip strip = {.rows = strip_height(job, rows),
                    .columns = rows,
                    .score_scale = split ? 1.0f / (GL_HALF_SCALE * GL_HALF_SCALE) : 1.0f,
                    .dtype = gl_real_dtype(job->wide),
                    .wants_gradient = wants_gradient};
  strip.scores = gl_take(arena, strip.rows * rows, real_bytes);
  if (split) {
    factor.score_halves = gl_take(arena, 4 * rows * depth, sizeof(uint16_t));
  } else {
    factor.values = gl_take(arena, rows * depth, real_bytes);
  }
  if (wants_gradient) factor.gradient = gl_take(arena, rows * depth, real_bytes);
  if (wants_gradient && split) {
    factor.gradient_halves = gl_take(arena, 2 * rows * depth, sizeof(uint16_t));
    strip.gradient_halves = gl_take(arena, 2 * strip.rows * rows, sizeof(uint16_t));
  }
  return (gl_strips){factor, factor, strip, depth, split};
}

static gl_matrix rows_of(void *data, int dtype, int64_t first, int64_t rows, int64_t columns) {
  return gl_rows_of(gl_dense(data, dtype, 0, columns), (gl_rows){first, rows});
}

/* Split, the left factor reads [low, high, high] and the right [high, high, low]. */
static gl_matrix score_factor(const gl_strips *strips, const gl_factor *factor, bool right,
                              int64_t first, int64_t rows) {
  const int64_t depth = strips->depth;
  if (!strips->split) return rows_of(factor->values, strips->strip.dtype, first, rows, depth);
  gl_matrix halves =
      rows_of(factor->score_halves + (right ? depth : 0), GPULOSS_FLOAT16, first, rows, 4 * depth);
  halves.sizes[1] = 3 * depth;
  return halves;
}

/* Adds the strip's gradient, times the other factor, to the gradient of one side. */
static gpuloss_status multiply_to_side(const gl_job *job, const gl_strips *strips,
                                       const gl_strip *strip, bool to_right) {
  const gl_factor *target = to_right ? &strips->right : &strips->left;
  const gl_factor *other = to_right ? &strips->left : &strips->right;
  if (!target->gradient) return GPULOSS_OK;
  const int64_t depth = strips->depth;
  const int64_t first = to_right ? strip->first : 0, rows = to_right ? strip->rows : other->rows;
  const gl_matrix out =
      to_right ? rows_of(target->gradient, strip->dtype, 0, target->rows, depth)
               : rows_of(target->gradient, strip->dtype, strip->first, strip->rows, depth);
  const int dtype = strips->split ? GPULOSS_BFLOAT16 : strip->dtype;
  void *scores = strips->split ? (void *)strip->gradient_halves : strip->scores;
  void *values = strips->split ? (void *)other->gradient_halves : other->values;
  /* High times high, then each low half times the other high one. */
  for (int part = 0; part < (strips->split ? 3 : 1); part++) {
    const gl_matrix a =
        rows_of(scores, dtype, part == 1 ? strip->rows : 0, strip->rows, strip->columns);
    const gl_matrix b = rows_of(values, dtype, first + (part == 2 ? other->rows : 0), rows, depth);
    GL_TRY(gl_multiply(job, to_right ? gl_transposed(a) : a, b, out, true, NULL));
  }
  return GPULOSS_OK;
}

typedef struct self_product {
  const gl_job *job;
  const gl_strips *strips;
  gl_strip_function function;
  const void *state;
} self_product;

static gl_strip strip_of(const self_product *work, gl_rows rows) {
  gl_strip strip = work->strips->strip;
  strip.first = rows.first;
  strip.rows = rows.count;
  return strip;
}

static gpuloss_status score(const void *state, gl_rows rows) {
  const self_product *work = state;
  const gl_strips *strips = work->strips;
  const gl_matrix left = score_factor(strips, &strips->left, false, rows.first, rows.count);
  const gl_matrix right = score_factor(strips, &strips->right, true, 0, strips->right.rows);
  const gl_matrix scores =
      gl_dense(strips->strip.scores, strips->strip.dtype, rows.count, strips->strip.columns);
  return gl_multiply(work->job, left, gl_transposed(right), scores, false, NULL);
}

static gpuloss_status row_function(const void *state, gl_rows rows) {
  const self_product *work = state;
  const gl_strip strip = strip_of(work, rows);
  return work->function(work->state, &strip);
}

static gpuloss_status multiply_back(const void *state, gl_rows rows) {
  const self_product *work = state;
  const gl_strip strip = strip_of(work, rows);
  GL_TRY(multiply_to_side(work->job, work->strips, &strip, false));
  return multiply_to_side(work->job, work->strips, &strip, true);
}

gpuloss_status gl_run_self_product(const gl_job *job, const gl_strips *strips,
                                   gl_strip_function function, const void *state) {
  const self_product work = {job, strips, function, state};
  const gl_strip_steps steps = {score, row_function, multiply_back};
  return gl_run_strips(steps, &work, strips->left.rows, strips->strip.rows);
}

static gpuloss_status plan_precomputed(const gl_job *job, const gpuloss_tensor *numbers,
                                       gpuloss_tensor mask, gl_plan *plan) {
  gpuloss_call call = *job->call;
  call.mask = mask;
  return gl_plan_precomputed(job, call, numbers, plan);
}

gpuloss_status gl_reduce_terms(const gl_job *job, void *terms, uint8_t *counted,
                               const gl_context *context) {
  const int64_t stride = 1;
  const gpuloss_tensor numbers = {terms, &job->term_count, &stride, 1, gl_real_dtype(job->wide)};
  const gpuloss_tensor mask = {counted, &job->term_count, &stride, 1,
                               counted ? GPULOSS_UINT8 : GPULOSS_ABSENT};
  gl_plan plan;
  GL_TRY(plan_precomputed(job, &numbers, mask, &plan));
  return job->backend->pointwise(&plan, false, context);
}

gpuloss_status gl_scale_saved_gradient(const gl_job *job, bool counts_terms) {
  const gpuloss_call *call = job->call;
  const int64_t strides[] = {job->shape.sizes[1], 1};
  const gpuloss_tensor numbers = {call->saved, job->shape.sizes, strides, 2,
                                  gl_real_dtype(job->wide)};
  const gl_context context = {.stream = call->stream, .report = job->report};
  gl_plan plan;
  GL_TRY(plan_precomputed(job, &numbers, (gpuloss_tensor){0}, &plan));
  plan.counts_terms = counts_terms && call->reduction == GPULOSS_MEAN;
  plan.divides_by_count = plan.counts_terms && !call->host_divisor;
  return job->backend->pointwise(&plan, true, &context);
}
