/* How tall the heads' strips are, and which of them keep their slopes until backward. */
#include "core/plan/launch.h"
#include "core/products/heads.h"
#include "core/products/tiles.h"

enum {
  USUAL_ROWS = 2048, /* from here on, passes over the weight and its gradient cost little */
  FEWEST_ROWS =
      512, /* of a piece, so that arithmetic bounds its product and not the weight's read */
  HOST_ROWS = 256,
  ROW_STEP = 64,
  FEWEST_LOGITS = 1 << 26, /* in a strip or a piece, so that launches cost little */
  MOST_STRIP_BYTES = 1 << 30,
  /* Each strip rounds a half gradient once more. After this many, and a scaling, its error is still
   * under twice that of one rounding. */
  MOST_ROUNDINGS = 4,
  SMALL_WEIGHT = 1 << 22, /* up to this many elements, float32 sums cost nothing */
  ROW_ALIGNMENT = 64 /* of the logits: tensor cores are several times slower on unaligned rows */
};

int64_t gl_logits_stride(const gl_job *job) {
  return gl_round_up(larger(job->shape.sizes[1], 1), ROW_ALIGNMENT);
}

int64_t gl_most_roundings(const gpuloss_head *head) {
  return head->weight.sizes[0] * head->weight.sizes[1] > SMALL_WEIGHT ? MOST_ROUNDINGS : 1;
}

/* Rounds down to whole tiles where there are several. */
static int64_t whole_steps(int64_t rows) {
  const int64_t step = rows > GL_PAIR_ROWS ? GL_PAIR_ROWS : ROW_STEP;
  return larger(ROW_STEP, rows / step * step);
}

/* At least `usual` rows and FEWEST_LOGITS logits, as far as MOST_STRIP_BYTES allow. */
static int64_t most_rows(int64_t usual, int64_t stride, int64_t row_bytes) {
  return whole_steps(
      smaller(larger(usual, FEWEST_LOGITS / stride), MOST_STRIP_BYTES / larger(1, row_bytes)));
}

/* Of float32 logits. A row of the input is copied too, which counts where classes are few. */
static int64_t piece_height(const gpuloss_call *call, const gl_job *job) {
  int64_t row_bytes = 0;
  for (const gpuloss_head *head = call->heads; head < call->heads + call->head_count; head++)
    row_bytes += larger(head->weight.sizes[1], gl_logits_stride(job)) * (int64_t)sizeof(float);
  return most_rows(FEWEST_ROWS, gl_logits_stride(job), row_bytes);
}

static int64_t even_height(int64_t rows, int64_t strips) {
  const int64_t height = divide_up(rows, strips);
  return gl_round_up(height, height > GL_PAIR_ROWS ? GL_PAIR_ROWS : ROW_STEP);
}

static int64_t strip_height(const gpuloss_call *call, const gl_job *job, const gl_heads_plan *plan,
                            int64_t rows, int64_t roundings) {
  const int64_t stride = gl_logits_stride(job);
  int64_t row_bytes = 0, float32_sum_bytes = 0;
  for (int i = 0; i < call->head_count; i++) {
    const gpuloss_head *head = &call->heads[i];
    const int64_t depth = head->weight.sizes[1], bytes = gl_dtype_bytes(head->dtype);
    const bool is_whole = plan->heads[i].has_slopes || plan->way == GL_BY_SOFTMAX || bytes > 2;
    row_bytes += (is_whole ? larger(depth, stride) : depth) * bytes;
    if (plan->differentiates && gl_is_half(head->weight_gradient.dtype))
      float32_sum_bytes += job->shape.sizes[1] * depth * (int64_t)sizeof(float);
  }
  const int64_t most = most_rows(USUAL_ROWS, stride, row_bytes);
  const int64_t slack = most / 8; /* not worth a strip of its own */
  int64_t strips = rows > most ? divide_up(rows - slack, most) : 1;
  if (strips > roundings && float32_sum_bytes > 0) {
    /* Fewer, taller strips are faster than float32 sums, so they are used while they are smaller.
     * After that the slopes lie in the gradient, and may fill it. */
    const int64_t as_large = float32_sum_bytes / larger(1, row_bytes),
                  filling = whole_steps(as_large / 2);
    if (divide_up(rows, roundings) <= as_large) {
      strips = roundings;
    } else if (filling > most && call->head_count == 1) {
      strips = divide_up(rows, filling);
    }
  }
  return even_height(rows, strips);
}

/* Saved slopes are multiplied where they are. The strip's input should stay in the cache, as far as
 * the roundings allow, and its copy must not be large. */
static int64_t height_of_saved(const gpuloss_call *call, int64_t rows, int64_t roundings) {
  const int64_t elements = rows * larger(1, call->heads[0].weight.sizes[1]);
  const int64_t cached = smaller(divide_up(2 * elements, GL_CACHED_BYTES), roundings);
  return even_height(rows, larger(cached, divide_up(16 * elements, MOST_STRIP_BYTES)));
}

static gl_run plan_run(const gpuloss_call *call, const gl_job *job, const gl_heads_plan *plan,
                       gl_rows rows, bool is_saved) {
  gl_run run = {rows, call->strip_rows > 0 ? call->strip_rows : HOST_ROWS, 0, is_saved};
  const bool is_read_back = is_saved && job->backward;
  if (call->strip_rows == 0 && call->device != GPULOSS_HOST && rows.count > 0) {
    const int64_t roundings = rows.count == job->shape.sizes[0] ? MOST_ROUNDINGS
                              : is_saved                        ? 1
                                                                : MOST_ROUNDINGS - 1;
    run.height = is_read_back && call->heads[0].dtype != GPULOSS_FLOAT16
                     ? height_of_saved(call, rows.count, roundings)
                     : strip_height(call, job, plan, rows.count, roundings);
  }
  run.piece = run.height = larger(1, smaller(smaller(run.height, rows.count), INT32_MAX));
  bool has_halves = false;
  for (int i = 0; i < call->head_count; i++) has_halves |= gl_is_half(call->heads[i].dtype);
  /* Ranks that meet in on_strip must agree on its rows, whatever their widths. */
  if (has_halves && plan->way != GL_BY_SOFTMAX && !is_read_back && !call->on_strip)
    run.piece = smaller(run.height, piece_height(call, job));
  return run;
}

void gl_plan_runs(const gpuloss_call *call, const gl_job *job, gl_heads_plan *plan) {
  const int64_t rows = job->shape.sizes[0], stride = gl_logits_stride(job);
  int64_t saved = 0;
  if (call->flags & GPULOSS_SAVES_SLOPES && call->saved) {
    const int dtype = call->heads[0].dtype;
    const int64_t slope_bytes = stride * gl_dtype_bytes(dtype);
    const int64_t fitting = (int64_t)(call->saved_bytes / ((size_t)slope_bytes + sizeof(double)));
    saved = fitting >= rows ? rows : fitting / GL_PAIR_ROWS * GL_PAIR_ROWS;
    plan->saved_slopes = (gl_matrix){call->saved, {saved, job->shape.sizes[1]}, {stride, 1}, dtype};
    plan->saved_factors =
        gl_dense((char *)call->saved + saved * slope_bytes, gl_real_dtype(job->wide), saved, 1);
  }
  plan->saved_run = plan_run(call, job, plan, (gl_rows){0, saved}, true);
  plan->other_run = plan_run(call, job, plan, (gl_rows){saved, rows - saved}, false);
}
