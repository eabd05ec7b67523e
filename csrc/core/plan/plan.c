/* Turns broadcast, strided operands into rows and columns with as few axes as possible. */
#include <inttypes.h>
#include <stdlib.h>

#include "core/plan/planning.h"

enum { MAX_OPERANDS = 2 * GL_MAX_INPUTS + 2 };

/* Which axes of the job an operand's own axes line up with. */
typedef enum extent { ALL_AXES, TERM_AXES, CLASS_AXIS } extent;

typedef struct operand_source {
  const gpuloss_tensor *tensor;
  gl_operand *operand;
  extent axes;
} operand_source;

typedef struct operand_list {
  operand_source items[MAX_OPERANDS]; /* inputs first, and the output last */
  int count;
} operand_list;

typedef struct axis {
  int64_t size;
  int64_t strides[MAX_OPERANDS];
} axis;

static void add_operand(operand_list *list, const gpuloss_tensor *tensor, gl_operand *operand,
                        extent axes) {
  if (tensor->dtype == GPULOSS_ABSENT) return;
  operand->data = tensor->data;
  operand->dtype = (int16_t)tensor->dtype;
  operand->bytes = (int16_t)gl_dtype_bytes(tensor->dtype);
  list->items[list->count++] = (operand_source){tensor, operand, axes};
}

static axis read_axis(const gl_job *job, const operand_list *list, int index) {
  axis result = {.size = job->shape.sizes[index]};
  for (int i = 0; i < list->count; i++) {
    const operand_source *source = &list->items[i];
    if (source->axes == (index == job->class_axis ? TERM_AXES : CLASS_AXIS)) continue;
    const int after =
        job->shape.ndim - 1 - index - (source->axes == TERM_AXES && index < job->class_axis);
    const int own = source->axes == CLASS_AXIS ? 0 : source->tensor->ndim - 1 - after;
    if (own >= 0 && source->tensor->sizes[own] != 1)
      result.strides[i] = source->tensor->strides[own];
  }
  return result;
}

/* The first of the `deciders` that moves along both axes decides. They end with -1. */
static bool is_faster(const axis *a, const axis *b, const int *deciders) {
  for (const int *i = deciders; *i >= 0; i++) {
    if (a->strides[*i] != 0 && b->strides[*i] != 0)
      return llabs(a->strides[*i]) < llabs(b->strides[*i]);
  }
  return false;
}

/* Terms that are written come before the inputs, since scattered writes cost more than reads. */
static void sort_fastest_first(const gl_job *job, const operand_list *list, int input_count,
                               axis *axes, int count) {
  int deciders[GL_MAX_INPUTS + 2], end = 0;
  if (!job->backward) deciders[end++] = list->count - 1;
  for (int i = 0; i < input_count; i++) deciders[end++] = i;
  deciders[end] = -1;
  for (int next = 1; next < count; next++) {
    for (int i = next; i > 0 && is_faster(&axes[i], &axes[i - 1], deciders); i--) {
      const axis moved = axes[i];
      axes[i] = axes[i - 1];
      axes[i - 1] = moved;
    }
  }
}

static bool continues(const axis *inner, const axis *outer, int operand_count) {
  for (int i = 0; i < operand_count; i++) {
    if (outer->strides[i] != inner->strides[i] * inner->size) return false;
  }
  return true;
}

static int merge_axes(axis *axes, int count, int operand_count) {
  int merged = 0;
  for (int i = 0; i < count; i++) {
    if (merged > 0 && continues(&axes[merged - 1], &axes[i], operand_count)) {
      axes[merged - 1].size *= axes[i].size;
    } else {
      axes[merged++] = axes[i];
    }
  }
  return merged;
}

static gpuloss_status lay_out(const gl_job *job, const operand_list *list, gl_plan *plan) {
  if (job->term_count == 0) return GPULOSS_OK;
  axis axes[GL_MAX_AXES];
  int count = 0;
  for (int index = job->shape.ndim - 1; index >= 0; index--) {
    if (index != job->class_axis && job->shape.sizes[index] != 1)
      axes[count++] = read_axis(job, list, index);
  }
  /* Rows with saved statistics stay in logical order: backward may see other strides. */
  if (job->class_axis < 0) sort_fastest_first(job, list, plan->input_count, axes, count);
  count = merge_axes(axes, count, list->count);

  axis columns = {.size = 1};
  const axis *rows = axes;
  if (job->class_axis >= 0) {
    columns = read_axis(job, list, job->class_axis);
  } else if (count > 0) {
    columns = *rows++;
    count--;
  }
  if (count > GL_ROW_DIMS)
    return gl_fail(job->report, GPULOSS_UNSUPPORTED,
                   "the strides leave %d separate axes, past the limit of %d", count + 1,
                   GPULOSS_MAX_DIMS);

  plan->width = columns.size;
  plan->inverse_width = 1 / (double)plan->width;
  plan->float_inverse_width = (float)plan->inverse_width;
  plan->rows = 1;
  plan->row_dims = count;
  for (int i = 0; i < list->count; i++) list->items[i].operand->column_stride = columns.strides[i];
  for (int index = 0; index < count; index++) {
    plan->row_sizes[index] = rows[index].size;
    plan->rows *= rows[index].size;
    for (int i = 0; i < list->count; i++)
      list->items[i].operand->row_strides[index] = rows[index].strides[i];
  }
  return GPULOSS_OK;
}

static int64_t count_of(const gpuloss_tensor *tensor) {
  int64_t count = 1;
  for (int index = 0; index < tensor->ndim; index++) count *= tensor->sizes[index];
  return count;
}

static double broadcast_share(const gl_job *job, const gpuloss_tensor *weight) {
  return job->term_count > 0 ? (double)count_of(weight) / (double)job->term_count : 1;
}

static gpuloss_status cannot_sum(const gl_job *job, int input) {
  return gl_fail(job->report, GPULOSS_UNSUPPORTED,
                 "in this layout, the gradient of input %d needs the broadcast shape", input);
}

/* Comes after the layout, which decides whether the engines can sum a gradient. */
static gpuloss_status plan_gradient_sums(const gl_job *job, gl_plan *plan) {
  for (int i = 0; i < plan->input_count; i++) {
    const gl_operand *gradient = &plan->gradients[i];
    if (gradient->dtype == GPULOSS_ABSENT) continue;
    const int64_t count = count_of(&job->call->gradients[i]);
    if (count == job->term_count) continue;
    if (job->term_count > 0 && count == 1) {
      plan->whole_sums |= (uint8_t)(1 << i);
    } else if (gradient->column_stride != 0 && count == plan->width) {
      plan->column_sums |= (uint8_t)(1 << i);
    } else {
      return cannot_sum(job, i);
    }
  }
  /* The grid has a block for each chunk of the columns. A sum over all takes a partial sum from
   * each block, and a block takes at least 128 columns. */
  const int64_t widest = plan->whole_sums ? INT64_C(128) * GL_MAX_SUMMING_BLOCKS : INT64_C(1) << 32;
  if (!plan->column_sums || plan->width <= widest) return GPULOSS_OK;
  return gl_fail(job->report, GPULOSS_UNSUPPORTED,
                 "the rows are past the limit of %" PRId64 " columns for these summed gradients",
                 widest);
}

/* A group is the rows that share one row of a broadcast input. */
static gpuloss_status plan_group_sums(const gl_job *job, gl_plan *plan) {
  const int64_t width = job->shape.sizes[job->class_axis];
  for (int i = 0; i < plan->input_count; i++) {
    const gl_operand *gradient = &plan->gradients[i];
    if (gradient->dtype == GPULOSS_ABSENT ||
        count_of(&job->call->gradients[i]) == job->term_count * width)
      continue;
    uint8_t axes = 0;
    plan->group_size = 1;
    for (int index = 0; index < plan->row_dims; index++) {
      if (gradient->row_strides[index] != 0) continue;
      axes |= (uint8_t)(1 << index);
      plan->group_size *= plan->row_sizes[index];
    }
    const bool has_classes = width == 1 || (width > 1 && gradient->column_stride != 0);
    if (axes == 0 || !has_classes || (plan->group_sums && axes != plan->group_axes))
      return cannot_sum(job, i);
    plan->group_sums |= (uint8_t)(1 << i);
    plan->group_axes = axes;
    plan->groups = plan->rows / plan->group_size;
  }
  return GPULOSS_OK;
}

static void plan_statistics(const gl_job *job, gl_plan *plan) {
  const gpuloss_tensor *statistics = job->call->statistics;
  if (!statistics || (job->backward && !job->expects)) return;
  plan->statistic_count = job->loss->info.statistics;
  for (int i = 0; i < plan->statistic_count; i++)
    plan->statistics[i] = (gl_statistic){statistics[i].data, statistics[i].dtype};
}

static void plan_reduction(const gl_job *job, gl_plan *plan) {
  const gpuloss_call *call = job->call;
  plan->reduction = call->reduction;
  plan->denominator = plan->count_scale = plan->count_unit = 1;
  if (call->reduction == GPULOSS_MEAN) {
    plan->counts_terms = call->mask.dtype != GPULOSS_ABSENT;
    const bool has_divisor = call->host_divisor || call->divisor.dtype != GPULOSS_ABSENT;
    const bool weighs = job->weighted && job->loss->weight == GL_MEAN_WEIGHT;
    plan->counts_weights = !has_divisor && (weighs || job->loss->label == GL_CLASS_OR_IGNORED);
    plan->divides_by_count = !has_divisor && (plan->counts_terms || plan->counts_weights);
    if (plan->counts_weights && job->weighted) plan->count_unit = gl_term_unit(job);
    if (weighs) plan->count_scale = broadcast_share(job, &call->inputs[call->input_count - 1]);
    plan->denominator = call->host_divisor ? *call->host_divisor : (double)job->term_count;
    if (call->divisor.dtype != GPULOSS_ABSENT) plan->divisor = call->divisor.data;
    plan->divisor_dtype = call->divisor.dtype;
  }
  plan->inverse_count_unit = 1 / plan->count_unit;
  if (call->saved && job->saved_bytes > 0) {
    const size_t real_bytes = job->wide ? sizeof(double) : sizeof(float);
    plan->row_statistics = call->saved;
    if (call->reduction != GPULOSS_NONE)
      plan->kept_count = (char *)call->saved + job->saved_bytes - real_bytes;
    if (job->class_axis < 0) plan->mean_term = call->saved;
  }
}

static void plan_upstream(const gl_job *job, gl_plan *plan) {
  const gpuloss_call *call = job->call;
  plan->upstream = call->output.data;
  plan->upstream_dtype = call->output.dtype;
  if (job->loss->info.outputs > 1) plan->output_step = call->output.strides[0];
  plan->checks_guess = (call->flags & GPULOSS_GRADIENTS_WRITTEN) != 0;
  plan->tames_guess = gl_scales_later(job);
  if (plan->tames_guess) {
    plan->guess = call->guess.dtype != GPULOSS_ABSENT ? call->guess.data : NULL;
    const double slope = gl_float16_slope(job);
    if (slope > 0) plan->guess_per_term = ldexp(1, GL_FLOAT16_TOP - ilogb(slope));
  } else if (job->expects || plan->checks_guess) {
    plan->guess = (char *)call->saved + job->saved_bytes;
  }
  if (!job->expects) return;
  plan->expected = call->expected.dtype != GPULOSS_ABSENT ? call->expected.data : NULL;
  plan->expected_dtype = call->expected.dtype;
  plan->host_expected = call->host_expected ? *call->host_expected : 1;
  plan->upstream = plan->guess;
  plan->upstream_dtype = plan->guess ? gl_real_dtype(job->wide) : GPULOSS_ABSENT;
}

static gpuloss_status plan_history(const gl_job *job, gl_plan *plan) {
  if (job->call->site == 0) return GPULOSS_OK;
  const gl_context context = gl_context_of(job);
  return job->backend->find_history(job->call->site, &context, &plan->history);
}

/* Some arguments have a formula of their own: the general one is slower, or reads too little. */
static const gl_entry *formula_for(const gl_job *job, const double *parameters) {
  const gl_loss *loss = job->loss->declared;
  const char *special = loss->choose ? loss->choose(parameters, job->weighted) : NULL;
  return special ? gl_find_entry(special) : job->loss;
}

static void add_inputs(const gl_job *job, const gl_entry *formula, operand_list *list,
                       gl_plan *plan) {
  const gpuloss_call *call = job->call;
  const int label = job->loss->info.label_input;
  plan->input_count = gl_leading_inputs(job);
  for (int i = 0; i < plan->input_count; i++)
    add_operand(list, &call->inputs[i], &plan->inputs[i], ALL_AXES);
  for (int i = 0; job->backward && i < plan->input_count; i++)
    add_operand(list, &call->gradients[i], &plan->gradients[i], ALL_AXES);
  if (!label) return;
  add_operand(list, &call->inputs[label], &plan->label,
              job->loss->label == GL_CLASS_LIST ? ALL_AXES : TERM_AXES);
  if (job->weighted) add_operand(list, &call->inputs[label + 1], &plan->inputs[label], CLASS_AXIS);
  plan->input_count += formula->weight == GL_CLASS_WEIGHT;
  plan->ignores = job->loss->label == GL_CLASS_OR_IGNORED;
  if (plan->ignores) plan->ignore_index = gl_as_index(call->parameters[0]);
}

gpuloss_status gl_plan_totals(const gl_job *job, gl_plan *plan) {
  const gpuloss_tensor *output = &job->call->output;
  *plan = (gl_plan){.wide = job->wide, .output = {.data = output->data, .dtype = output->dtype}};
  plan_reduction(job, plan);
  plan->divides_by_count = !job->call->host_divisor;
  plan_upstream(job, plan);
  return plan_history(job, plan);
}

gpuloss_status gl_make_plan(const gl_job *job, gl_plan *plan) {
  const gpuloss_call *call = job->call;
  *plan = (gl_plan){.wide = job->wide};
  for (int i = 0; i < call->parameter_count; i++) {
    /* A float32 call that retries in float64 must take the same branches. */
    plan->float_parameters[i] = (float)call->parameters[i];
    plan->parameters[i] = job->wide ? call->parameters[i] : (double)plan->float_parameters[i];
  }
  plan->parameters[GL_OPEN_BOUNDS] = (call->flags & GPULOSS_OPEN_BOUNDS) != 0;
  plan->float_parameters[GL_OPEN_BOUNDS] = (float)plan->parameters[GL_OPEN_BOUNDS];
  const gl_entry *formula = formula_for(job, plan->parameters);
  plan->formula = formula->index;
  plan_reduction(job, plan);
  plan_upstream(job, plan);
  if (job->backward) GL_TRY(plan_history(job, plan));
  plan_statistics(job, plan);

  operand_list list;
  list.count = 0;
  add_inputs(job, formula, &list, plan);
  add_operand(&list, &call->mask, &plan->mask, TERM_AXES);
  add_operand(&list, &call->output, &plan->output, TERM_AXES);
  GL_TRY(lay_out(job, &list, plan));
  if (!job->loss->info.sums_gradients) return GPULOSS_OK;
  return job->class_axis < 0 ? plan_gradient_sums(job, plan) : plan_group_sums(job, plan);
}
