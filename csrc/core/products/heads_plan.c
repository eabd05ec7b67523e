/* How tall the heads' strips are, and where their matrices lie. */
#include "core/plan/launch.h"
#include "core/products/heads.h"

enum {
  USUAL_ROWS = 2048, /* from here on, passes over the weight and its gradient cost little */
  HOST_ROWS = 256,
  ROW_STEP = 64,
  FEWEST_LOGITS = 1 << 26, /* in a strip, so that launches cost little */
  MOST_STRIP_BYTES = 1 << 30,
  /* Each strip rounds a half gradient once more. After this many, and a scaling, its error is still
   * under twice that of one rounding. */
  MOST_ROUNDINGS = 4,
  SMALL_WEIGHT = 1 << 22, /* up to this many elements, float32 sums cost nothing */
  ROW_ALIGNMENT = 64, /* of the logits: tensor cores are several times slower on unaligned rows */
  ONES_COLUMNS = 8    /* likewise */
};

gl_matrix gl_matrix_of(const gpuloss_tensor *tensor) {
  if (tensor->dtype == GPULOSS_ABSENT) return (gl_matrix){0};
  const bool vector = tensor->ndim == 1;
  return (gl_matrix){tensor->data,
                     {tensor->sizes[0], vector ? 1 : tensor->sizes[1]},
                     {tensor->strides[0], vector ? 1 : tensor->strides[1]},
                     tensor->dtype};
}

static int64_t logits_stride(const gl_job *job) {
  return gl_round_up(job->shape.sizes[1] > 0 ? job->shape.sizes[1] : 1, ROW_ALIGNMENT);
}

static bool is_half(int dtype) { return dtype == GPULOSS_FLOAT16 || dtype == GPULOSS_BFLOAT16; }

static int64_t strip_height(const gpuloss_call *call, const gl_job *job, bool differentiates) {
  if (call->strip_rows > 0) return call->strip_rows < INT32_MAX ? call->strip_rows : INT32_MAX;
  if (call->device == GPULOSS_HOST) return HOST_ROWS;
  const int64_t rows = job->shape.sizes[0], stride = logits_stride(job);
  int64_t row_bytes = 0, float32_sum_bytes = 0;
  for (const gpuloss_head *head = call->heads; head < call->heads + call->head_count; head++) {
    /* A row of the input may be copied too, which counts where classes are few. */
    const int64_t depth = head->weight.sizes[1];
    row_bytes += (depth > stride ? depth : stride) * gl_dtype_bytes(head->dtype);
    if (differentiates && is_half(head->weight_gradient.dtype))
      float32_sum_bytes += job->shape.sizes[1] * depth * (int64_t)sizeof(float);
  }
  int64_t most = FEWEST_LOGITS / stride > USUAL_ROWS ? FEWEST_LOGITS / stride : USUAL_ROWS;
  if (row_bytes > 0 && most > MOST_STRIP_BYTES / row_bytes) most = MOST_STRIP_BYTES / row_bytes;
  most = most < ROW_STEP ? ROW_STEP : most / ROW_STEP * ROW_STEP;
  const int64_t slack = most / 8; /* not worth a strip of its own */
  int64_t strips = rows > most ? divide_up(rows - slack, most) : 1;
  if (strips > MOST_ROUNDINGS && float32_sum_bytes > 0) {
    /* Fewer, taller strips are faster than float32 sums, so they are used while they are smaller.
     * After that the logits lie in the gradient, and may fill it. */
    const int64_t as_large = float32_sum_bytes / row_bytes,
                  filling = as_large / 2 / ROW_STEP * ROW_STEP;
    if (divide_up(rows, MOST_ROUNDINGS) <= as_large) {
      strips = MOST_ROUNDINGS;
    } else if (filling > most && call->head_count == 1) {
      strips = divide_up(rows, filling);
    }
  }
  return gl_round_up(divide_up(rows, strips), ROW_STEP);
}

static gl_matrix take_matrix(gl_arena *arena, int dtype, int64_t rows, int64_t columns) {
  return gl_dense(gl_take(arena, rows * columns, (size_t)gl_dtype_bytes(dtype)), dtype, rows,
                  columns);
}

static gl_matrix in_dtype(gl_arena *arena, int dtype, gl_matrix matrix) {
  if (matrix.dtype == GPULOSS_ABSENT || matrix.dtype == dtype) return matrix;
  return take_matrix(arena, dtype, matrix.sizes[0], matrix.sizes[1]);
}

static void plan_gradients(const gpuloss_head *head, const gl_heads_plan *plan, gl_arena *arena,
                           gl_head_plan *own) {
  const int wide = is_half(head->dtype) ? GPULOSS_FLOAT32 : head->dtype;
  const gl_matrix weight = gl_matrix_of(&head->weight_gradient),
                  bias = gl_matrix_of(&head->bias_gradient);
  const int roundings = weight.sizes[0] * weight.sizes[1] > SMALL_WEIGHT ? MOST_ROUNDINGS : 1;
  own->weight_gradient = (gl_summed_gradient){
      plan->strips > roundings ? in_dtype(arena, wide, weight) : weight, weight};
  if (bias.dtype != GPULOSS_ABSENT) {
    own->bias_gradient =
        (gl_summed_gradient){take_matrix(arena, wide, bias.sizes[0], ONES_COLUMNS), bias};
    own->ones = take_matrix(arena, head->dtype, plan->height, ONES_COLUMNS);
  }
  own->differentiates = own->input_gradient.dtype != GPULOSS_ABSENT ||
                        weight.dtype != GPULOSS_ABSENT || bias.dtype != GPULOSS_ABSENT;
}

/* A gradient that is summed elsewhere is free until the end, and can hold the logits. */
static void *room_for_logits(const gl_summed_gradient *weight, int64_t bytes, gl_arena *arena) {
  const gl_matrix *free = &weight->gradient;
  const bool fits = weight->sums.dtype != free->dtype && (uintptr_t)free->data % 16 == 0 &&
                    free->sizes[0] * free->sizes[1] * gl_dtype_bytes(free->dtype) >= bytes;
  return fits ? free->data : gl_take(arena, bytes, 1);
}

static gl_head_plan plan_head(const gpuloss_call *call, const gl_job *job, int index,
                              bool differentiates, const gl_heads_plan *plan, gl_arena *arena) {
  const gpuloss_head *head = &call->heads[index];
  gl_head_plan own = {.input = gl_matrix_of(&call->inputs[index]),
                      .right = in_dtype(arena, head->dtype, gl_matrix_of(&head->weight)),
                      .bias = in_dtype(arena, head->dtype, gl_matrix_of(&head->bias))};
  if (differentiates) {
    own.input_gradient = gl_matrix_of(&call->gradients[index]);
    plan_gradients(head, plan, arena, &own);
  }
  /* A dropped row's gradient is 0, which would not cancel a NaN in its input. */
  const bool drops = job->loss->label != GL_NO_LABEL || call->mask.dtype != GPULOSS_ABSENT;
  if (own.input.dtype != head->dtype || (drops && own.weight_gradient.sums.dtype != GPULOSS_ABSENT))
    own.left = take_matrix(arena, head->dtype, plan->height, own.input.sizes[1]);
  const int64_t stride = logits_stride(job),
                bytes = plan->height * stride * gl_dtype_bytes(head->dtype);
  own.logits = (gl_matrix){room_for_logits(&own.weight_gradient, bytes, arena),
                           {plan->height, job->shape.sizes[1]},
                           {stride, 1},
                           head->dtype};
  return own;
}

size_t gl_plan_heads(const gpuloss_call *call, const gl_job *job, bool differentiates,
                     void *workspace, gl_heads_plan *plan) {
  const size_t real_bytes = job->wide ? sizeof(double) : sizeof(float);
  const int64_t rows = job->shape.sizes[0] > 0 ? job->shape.sizes[0] : 1;
  gl_arena arena = {workspace, 0};
  *plan = (gl_heads_plan){0};
  for (int i = 0; i < GL_SCALARS; i++) plan->scalars[i] = gl_take(&arena, 1, real_bytes);

  const int64_t height = job->shape.sizes[0] > 0 ? strip_height(call, job, differentiates) : 1;
  plan->height = height < rows ? height : rows;
  plan->strips = divide_up(rows, plan->height);
  plan->row_workspace = gl_take(&arena, GL_ROW_WORKSPACE_BYTES, 1);
  plan->strip_sums = gl_take(&arena, plan->strips, real_bytes);
  plan->saved_bytes = (size_t)(plan->height * job->loss->info.saved_per_row + 2) * real_bytes;
  plan->saved = gl_take(&arena, (int64_t)plan->saved_bytes, 1);
  plan->terms = gl_take(&arena, plan->height * job->loss->info.outputs, real_bytes);
  plan->kept = gl_take(&arena, plan->height, real_bytes);
  for (int i = 0; i < call->head_count; i++)
    plan->heads[i] = plan_head(call, job, i, differentiates, plan, &arena);
  return arena.used;
}
