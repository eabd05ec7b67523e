/* Which way a call with heads takes, and where its matrices lie. */
#include "core/plan/launch.h"
#include "core/products/heads.h"
#include "core/products/tiles.h"

enum {
  ONES_COLUMNS = 8, /* tensor cores are several times slower on unaligned rows */
  FLOAT16_TOP = 13  /* deferred slopes stay under 2^14, a quarter of the range */
};

static bool wants_gradients(const gpuloss_call *call, int index) {
  const gpuloss_head *head = &call->heads[index];
  return call->gradients[index].dtype != GPULOSS_ABSENT ||
         head->weight_gradient.dtype != GPULOSS_ABSENT ||
         head->bias_gradient.dtype != GPULOSS_ABSENT;
}

double gl_deferred_magnifier(const gpuloss_call *call, const gl_job *job) {
  const gl_loss *loss = job->loss->declared;
  double steepest = 0;
  for (int i = 0; i < call->head_count; i++) {
    const gpuloss_head *head = &call->heads[i];
    const bool has_slopes = call->flags & GPULOSS_SAVES_SLOPES || wants_gradients(call, i);
    if (head->dtype != GPULOSS_FLOAT16 || !has_slopes) continue;
    if (!loss->steepest || job->weighted) return 0;
    const double scale = head->logit_scale != 0 ? head->logit_scale : 1;
    steepest = fmax(steepest, loss->steepest(i, call->parameters) * scale);
  }
  return steepest == 0 ? 1 : isinf(steepest) ? 0 : ldexp(1, FLOAT16_TOP - ilogb(steepest));
}

/* The copy engine takes rows that start on 16 bytes. A converted weight's do. */
static bool suits_own_products(const gpuloss_call *call, int index, bool differentiates) {
  const gpuloss_head *head = &call->heads[index];
  const gpuloss_tensor *weight = &head->weight;
  const int64_t classes = weight->sizes[0], depth = weight->sizes[1], stride = weight->strides[0];
  const bool is_readable = gl_starts_on_16_bytes(weight) && weight->strides[1] == 1 &&
                           stride % 8 == 0 && depth <= stride && stride <= GPULOSS_MAX_SIDE;
  return gl_is_half(head->dtype) && classes > 0 && classes <= GPULOSS_MAX_SIDE && depth > 0 &&
         depth <= GPULOSS_MAX_SIDE && depth % 8 == 0 &&
         (is_readable || weight->dtype != head->dtype) &&
         (!differentiates || (gl_starts_on_16_bytes(&call->gradients[index]) &&
                              gl_starts_on_16_bytes(&head->weight_gradient)));
}

static bool are_plain(const gpuloss_call *call) {
  for (const gpuloss_head *head = call->heads; head < call->heads + call->head_count; head++) {
    if (gl_head_transforms(head) || head->ids.dtype != GPULOSS_ABSENT) return false;
  }
  return !call->on_strip;
}

/* Whether the slopes are exponentials up to a factor, or a pass can make the slopes from those. */
static bool suits_the_softmax(const gpuloss_call *call, const gl_job *job, bool differentiates) {
  const gl_softmax_kind kind = job->loss->declared->softmax;
  const bool smooths = gl_parameter_named(job, "smoothing", 0) != 0;
  const bool of_first_output =
      !differentiates || call->flags & (GPULOSS_SAVES_SLOPES | GPULOSS_SCALED_LATER);
  return (kind == GL_SURPRISE_OF_CLASS || (kind == GL_STATISTICS_OF_CLASS && of_first_output)) &&
         are_plain(call) &&
         !(smooths && (job->weighted || gl_parameter_named(job, "softcap", 0) != 0));
}

static bool suits_the_divergence(const gpuloss_call *call, const gl_job *job,
                                 const gl_heads_plan *plan) {
  return job->loss->declared->softmax == GL_RELATIVE_ENTROPY && call->head_count == 2 &&
         are_plain(call) && !plan->heads[0].has_slopes;
}

/* Early in training every class's slope is about minus the upstream gradient of a term. bfloat16
 * would round them all the same way, by up to 4e-3, so that number becomes a factor. */
static bool rounds_alike(const gpuloss_call *call, const gl_job *job, const gl_heads_plan *plan) {
  if (!plan->differentiates || call->reduction == GPULOSS_NONE) return false;
  for (int i = 1; i < call->input_count; i++) {
    if (call->gradients[i].dtype != GPULOSS_ABSENT) return false;
  }
  return call->head_count == 1 && call->heads[0].dtype == GPULOSS_BFLOAT16 && !job->weighted;
}

static void choose_way(const gpuloss_call *call, const gl_job *job, int pairs,
                       gl_heads_plan *plan) {
  const bool saves = call->flags & GPULOSS_SAVES_SLOPES && !job->backward;
  const int64_t rows = job->shape.sizes[0];
  plan->pairs = !job->wide && rows > 0 && rows <= GPULOSS_MAX_SIDE ? pairs : 0;
  for (int i = 0; i < call->head_count; i++) {
    if (!suits_own_products(call, i, plan->differentiates)) plan->pairs = 0;
    plan->heads[i].has_slopes = saves || (plan->differentiates && wants_gradients(call, i));
  }
  if (plan->pairs > 0 && suits_the_softmax(call, job, plan->differentiates))
    plan->way = GL_BY_SOFTMAX;
  if (plan->pairs > 0 && suits_the_divergence(call, job, plan)) plan->way = GL_BY_DIVERGENCE;
  plan->defers = saves || call->flags & GPULOSS_SCALED_LATER;
  plan->magnifier = plan->defers ? gl_deferred_magnifier(call, job) : 1;
  plan->has_factors = plan->way == GL_BY_SOFTMAX || plan->defers || rounds_alike(call, job, plan);
}

static gl_matrix take_matrix(gl_arena *arena, int dtype, int64_t rows, int64_t columns) {
  return gl_dense(gl_take(arena, rows * columns, (size_t)gl_dtype_bytes(dtype)), dtype, rows,
                  columns);
}

static gl_matrix in_dtype(gl_arena *arena, int dtype, gl_matrix matrix) {
  if (!gl_exists(matrix) || matrix.dtype == dtype) return matrix;
  return take_matrix(arena, dtype, matrix.sizes[0], matrix.sizes[1]);
}

static gl_scratch take_scratch(gl_arena *arena, size_t bytes) {
  return (gl_scratch){gl_take(arena, (int64_t)bytes, 1), bytes};
}

static int64_t strips_of(gl_run run) { return divide_up(run.rows.count, run.height); }

static void plan_gradients(const gpuloss_head *head, const gl_heads_plan *plan, gl_arena *arena,
                           gl_head_plan *own) {
  const int wide = gl_at_least_float32(head->dtype);
  const gl_matrix weight = gl_matrix_of(&head->weight_gradient),
                  bias = gl_matrix_of(&head->bias_gradient);
  const bool rounds_often =
      strips_of(plan->saved_run) + strips_of(plan->other_run) > gl_most_roundings(head);
  own->weight_gradient =
      (gl_summed_gradient){rounds_often ? in_dtype(arena, wide, weight) : weight, weight};
  if (gl_exists(bias))
    own->bias_gradient =
        (gl_summed_gradient){take_matrix(arena, wide, bias.sizes[0], ONES_COLUMNS), bias};
}

static gl_matrix take_logits(const gl_job *job, int dtype, int64_t rows, gl_arena *arena) {
  gl_matrix logits = take_matrix(arena, dtype, rows, gl_logits_stride(job));
  logits.sizes[1] = job->shape.sizes[1];
  return logits;
}

/* A gradient that is summed elsewhere is free until the end, and can hold the slopes. */
static gl_matrix take_slopes(const gl_job *job, int dtype, int64_t rows,
                             const gl_summed_gradient *weight, gl_arena *arena) {
  const gl_matrix *free = &weight->gradient;
  gl_arena lent = {free->data, 0};
  const gl_matrix slopes = take_logits(job, dtype, rows, &lent);
  const int64_t free_bytes = free->sizes[0] * free->sizes[1] * gl_dtype_bytes(free->dtype);
  const bool fits = weight->sums.dtype != free->dtype && (uintptr_t)free->data % 16 == 0 &&
                    rows * slopes.strides[0] * gl_dtype_bytes(dtype) <= free_bytes;
  return fits ? slopes : take_logits(job, dtype, rows, arena);
}

static void plan_logits(const gpuloss_head *head, const gl_job *job, const gl_heads_plan *plan,
                        gl_arena *arena, gl_head_plan *own) {
  const gl_run saved = plan->saved_run, other = plan->other_run;
  const int wide = gl_at_least_float32(head->dtype);
  const bool has_others = other.rows.count > 0 || saved.rows.count == 0;
  const int64_t piece = larger(job->backward ? 0 : saved.piece, has_others ? other.piece : 0);
  if (plan->way != GL_BY_SOFTMAX && piece > 0) {
    own->logits = own->seen = take_logits(job, wide, piece, arena);
    if (gl_head_transforms(head)) own->seen = take_logits(job, wide, piece, arena);
  }
  own->adjusts_slopes = gl_head_transforms(head) || head->ids.dtype != GPULOSS_ABSENT;
  if (!own->has_slopes || !plan->differentiates) return;
  /* float16 has no range for a factor on the input, so saved slopes are copied with it. */
  const bool copies = head->dtype == GPULOSS_FLOAT16 && saved.rows.count > 0;
  const int64_t rows = larger(copies ? saved.height : 0, has_others ? other.height : 0);
  const bool in_place = head->dtype == wide && !gl_head_transforms(head) && rows == piece;
  if (rows > 0)
    own->slopes =
        in_place ? own->logits : take_slopes(job, head->dtype, rows, &own->weight_gradient, arena);
}

static void plan_head(const gpuloss_call *call, const gl_job *job, int index, gl_heads_plan *plan,
                      gl_arena *arena) {
  const gpuloss_head *head = &call->heads[index];
  gl_head_plan *own = &plan->heads[index];
  own->input = gl_matrix_of(&call->inputs[index]);
  own->right = in_dtype(arena, head->dtype, gl_matrix_of(&head->weight));
  own->rounded_bias = in_dtype(arena, head->dtype, gl_matrix_of(&head->bias));
  if (gl_exists(own->rounded_bias))
    own->bias = take_matrix(arena, gl_at_least_float32(head->dtype), own->right.sizes[0], 1);
  if (plan->differentiates) {
    own->input_gradient = gl_matrix_of(&call->gradients[index]);
    plan_gradients(head, plan, arena, own);
  }
  plan_logits(head, job, plan, arena, own);
}

static size_t most_of(size_t a, size_t b) { return a > b ? a : b; }

/* The left factors are gathered anew for each product, so the inputs' products, which come last,
 * may overwrite them. */
static void plan_scratch(const gpuloss_call *call, const gl_job *job, int64_t height,
                         gl_heads_plan *plan, gl_arena *arena) {
  const size_t start = arena->used;
  const int64_t classes = job->shape.sizes[1];
  size_t beside = 0, over = 0;
  for (int i = 0; i < call->head_count; i++) {
    gl_head_plan *own = &plan->heads[i];
    const int dtype = call->heads[i].dtype, pairs = plan->pairs;
    const int64_t depth = own->input.sizes[1];
    own->left = take_matrix(arena, dtype, height, depth);
    if (gl_exists(own->bias_gradient.sums))
      own->ones = take_matrix(arena, dtype, height, ONES_COLUMNS);
    const gl_matrix sums[] = {own->weight_gradient.sums, own->bias_gradient.sums};
    for (const gl_matrix *sum = sums; pairs > 0 && sum < sums + 2; sum++) {
      if (!gl_exists(*sum)) continue;
      beside = most_of(beside,
                       gl_choose_tiling(GL_WEIGHT_GRADIENT, classes, sum->sizes[1], height, pairs)
                           .scratch_bytes);
    }
    if (!gl_exists(own->input_gradient)) continue;
    over = most_of(
        over, pairs > 0
                  ? gl_choose_tiling(GL_INPUT_GRADIENT, height, depth, classes, pairs).scratch_bytes
                  : (size_t)(height * depth * gl_dtype_bytes(gl_at_least_float32(dtype))));
  }
  const int64_t scored = job->backward ? plan->other_run.height : height;
  if (plan->way == GL_BY_SOFTMAX) {
    const bool locates = !job->backward && (call->reduction == GPULOSS_NONE ||
                                            call->heads[0].statistics.dtype != GPULOSS_ABSENT);
    const bool smooths = gl_parameter_named(job, "smoothing", 0) != 0;
    beside = most_of(beside, gl_softmax_scratch_bytes(scored, classes, locates, smooths));
  }
  if (plan->way == GL_BY_DIVERGENCE)
    beside =
        most_of(beside, 2 * gl_softmax_scratch_bytes(plan->other_run.piece, classes, false, false));
  const size_t lefts = arena->used - start;
  plan->scratch = take_scratch(arena, most_of(lefts + beside, over) - lefts);
  plan->all_scratch =
      (gl_scratch){arena->base ? arena->base + start : NULL, lefts + plan->scratch.bytes};
}

static void plan_listing(const gpuloss_call *call, const gl_job *job, gl_listing *listing,
                         gl_arena *arena) {
  const int64_t rows = listing->rows = job->shape.sizes[0];
  const bool labelled = job->loss->label != GL_NO_LABEL;
  const bool drops = labelled || call->mask.dtype != GPULOSS_ABSENT;
  if (drops) listing->kept = take_matrix(arena, gl_real_dtype(job->wide), rows, 1);
  /* The rowwise engine reads other inputs where they are, and on_strip gets the caller's rows. */
  listing->compacts = drops && gl_leading_inputs(job) == call->head_count && !call->on_strip;
  listing->order = gl_take(arena, rows, sizeof(int64_t));
  listing->count = gl_take(arena, 1, sizeof(int64_t));
  listing->tickets = gl_take(arena, 1, sizeof(uint32_t));
  listing->classes = gl_take(arena, labelled ? rows : 0, sizeof(int64_t));
  listing->mask = gl_take(arena, rows, 1);
}

/* Each output's numbers are adjacent, as the rowwise engine has them. */
static gl_matrix take_outputs(gl_arena *arena, int dtype, int64_t rows, int outputs) {
  return gl_transposed(take_matrix(arena, dtype, outputs, rows));
}

size_t gl_plan_heads(const gpuloss_call *call, const gl_job *job, bool differentiates, int pairs,
                     void *workspace, gl_heads_plan *plan) {
  const int real = gl_real_dtype(job->wide), outputs = job->loss->info.outputs;
  const size_t real_bytes = (size_t)gl_dtype_bytes(real);
  gl_arena arena = {workspace, 0};
  *plan = (gl_heads_plan){.differentiates = differentiates};
  choose_way(call, job, pairs, plan);
  gl_plan_runs(call, job, plan);
  const gl_run other = plan->other_run;
  const int64_t height = larger(plan->saved_run.height, other.height);

  for (int i = 0; i < GL_SCALARS; i++) plan->scalars[i] = gl_take(&arena, 1, real_bytes);
  plan_listing(call, job, &plan->listing, &arena);
  const int64_t pieces = larger(1, strips_of(other)) * divide_up(other.height, other.piece);
  plan->sums = gl_take(&arena, plan->way == GL_BY_ROWS ? pieces : other.rows.count, real_bytes);
  plan->terms = take_outputs(&arena, real, height, outputs);
  plan->upstream = take_outputs(&arena, real, height, outputs);
  if (call->heads[0].statistics.dtype != GPULOSS_ABSENT)
    plan->statistics = take_outputs(&arena, real, height, GL_CLASS_STATISTICS);
  plan->factors = take_matrix(&arena, real, height, 1);
  plan->row_saved =
      take_scratch(&arena, (size_t)(height * job->loss->info.saved_per_row + 2) * real_bytes);
  plan->row_workspace = take_scratch(
      &arena, plan->way == GL_BY_ROWS ? GL_ROW_WORKSPACE_BYTES : GL_SUM_WORKSPACE_BYTES);
  for (int i = 0; i < call->head_count; i++) plan_head(call, job, i, plan, &arena);
  plan_scratch(call, job, height, plan, &arena);
  return arena.used;
}
