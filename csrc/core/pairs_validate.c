/* Tells the inputs of a loss on pairs apart, checks them, and describes them to the backend. */
#include <inttypes.h>

#include "core/pairs_driver.h"

#define INVALID(...) GL_INVALID(job, __VA_ARGS__)

enum { NUMBER, VECTOR, MATRIX }; /* by their axes */

/* Returns the place of the first or the second input of a kind, or -1. */
static int place_of(const gpuloss_call *call, int ndim, int earlier) {
  for (int i = 0; i < call->input_count; i++) {
    if (call->inputs[i].ndim == ndim && earlier-- == 0) return i;
  }
  return -1;
}

static int count_of(const gpuloss_call *call, int ndim) {
  int count = 0;
  for (int i = 0; i < call->input_count; i++) count += call->inputs[i].ndim == ndim;
  return count;
}

static const int64_t *sizes_of(const gpuloss_call *call, int ndim, int earlier) {
  return call->inputs[place_of(call, ndim, earlier)].sizes;
}

static bool is_labelled(const gl_job *job) {
  return job->loss->formula != GL_INFO_NCE && job->loss->formula != GL_SIGLIP;
}

/* `own` or `symmetric`. */
static double last_parameter(const gpuloss_call *call) {
  return call->parameters[call->parameter_count - 1];
}

static gpuloss_status check_kinds(const gl_job *job) {
  const gpuloss_call *call = job->call;
  const int loss = job->loss->formula, matrices = count_of(call, MATRIX),
            vectors = count_of(call, VECTOR), numbers = count_of(call, NUMBER);
  const int most_numbers = loss == GL_SIGLIP ? 2 : loss != GL_FAST_AP;
  const bool fits = is_labelled(job) ? matrices <= 2 && vectors == matrices
                                     : matrices == 2 && vectors <= (loss == GL_INFO_NCE);
  if (fits && numbers <= most_numbers && matrices + vectors + numbers == call->input_count)
    return GPULOSS_OK;
  return INVALID("%s cannot take %d inputs with %d matrices, %d vectors and %d numbers", call->loss,
                 call->input_count, matrices, vectors, numbers);
}

static gpuloss_status check_sides(const gl_job *job) {
  const gpuloss_call *call = job->call;
  for (int side = 0; side < count_of(call, MATRIX); side++) {
    const int place = place_of(call, MATRIX, side), labels = place_of(call, VECTOR, side);
    const int64_t *sizes = call->inputs[place].sizes;
    if (sizes[1] != job->shape.sizes[1])
      return INVALID("the matrices have %" PRId64 " and %" PRId64 " columns", job->shape.sizes[1],
                     sizes[1]);
    if (labels >= 0 && call->inputs[labels].sizes[0] != sizes[0])
      return INVALID("input %d must have shape [%" PRId64 "]", labels, sizes[0]);
    if (labels >= 0 && !is_labelled(job) && gl_is_floating(call->inputs[labels].dtype))
      return INVALID("target must have an integer dtype, not %d", call->inputs[labels].dtype);
    if (sizes[0] > GPULOSS_MAX_SIDE || sizes[1] > GPULOSS_MAX_SIDE)
      return gl_fail(job->report, GPULOSS_UNSUPPORTED, "input %d has a side past the limit of 2^28",
                     place);
    const uint32_t constant = side ? GPULOSS_SECOND_IS_CONSTANT : GPULOSS_FIRST_IS_CONSTANT;
    if (job->backward && call->flags & constant && call->gradients &&
        call->gradients[place].dtype != GPULOSS_ABSENT)
      return INVALID("input %d has a gradient, but a flag says that it is constant", place);
  }
  return GPULOSS_OK;
}

static gpuloss_status check_bins(const gl_job *job) {
  const double bins = job->call->parameters[0];
  if (bins <= GPULOSS_MAX_BINS) return GPULOSS_OK;
  return gl_fail(job->report, GPULOSS_UNSUPPORTED, "num_bins is %g, past the limit of %d", bins,
                 GPULOSS_MAX_BINS);
}

static gpuloss_status check_diagonal(const gl_job *job) {
  const gpuloss_call *call = job->call;
  const bool labelled = is_labelled(job), has_target = !labelled && count_of(call, VECTOR) > 0;
  const double option = last_parameter(call);
  if (!labelled && option != 0 && (has_target || call->reduction == GPULOSS_NONE))
    return INVALID("symmetric needs a reduction and no target");
  const int64_t rows = job->shape.sizes[0],
                columns = sizes_of(call, MATRIX, count_of(call, MATRIX) - 1)[0];
  if (columns < rows && (labelled ? option != 0 : !has_target))
    return INVALID("the diagonal needs %" PRId64 " rows in the second matrix, which has %" PRId64,
                   rows, columns);
  return GPULOSS_OK;
}

gpuloss_status gl_check_pairs(const gl_job *job) {
  GL_TRY(check_kinds(job));
  GL_TRY(check_sides(job));
  if (job->loss->formula != GL_SIGLIP) GL_TRY(check_diagonal(job));
  if (!job->call->multiply) return INVALID("%s needs multiply", job->call->loss);
  return job->loss->formula == GL_FAST_AP ? check_bins(job) : GPULOSS_OK;
}

int64_t gl_saved_pair_numbers(const gpuloss_call *call) {
  const int sides = call->flags & GPULOSS_SECOND_IS_CONSTANT ? 1 : count_of(call, MATRIX);
  int64_t numbers = GL_TOTALS;
  for (int side = 0; side < sides; side++) {
    const int64_t *sizes = sizes_of(call, MATRIX, side);
    numbers += gl_padded(sizes[0]) * gl_padded(sizes[1]);
  }
  return numbers;
}

static gl_view view_of(const gpuloss_tensor *tensor) {
  if (tensor->dtype == GPULOSS_ABSENT) return (gl_view){0};
  return (gl_view){tensor->data, tensor->ndim > 0 && tensor->sizes[0] > 1 ? tensor->strides[0] : 0,
                   tensor->ndim > 1 ? tensor->strides[1] : 0, tensor->dtype};
}

static gl_view input_view(const gl_job *job, int ndim, int earlier) {
  const int place = place_of(job->call, ndim, earlier);
  return place < 0 ? (gl_view){0} : view_of(&job->call->inputs[place]);
}

static gl_view gradient_view(const gl_job *job, int ndim, int earlier) {
  const int place = place_of(job->call, ndim, earlier);
  return place < 0 || !job->backward ? (gl_view){0} : view_of(&job->call->gradients[place]);
}

static gl_side describe_side(const gl_job *job, int index, bool wants_gradient) {
  const int64_t rows = sizes_of(job->call, MATRIX, index)[0];
  const uint32_t constant = index ? GPULOSS_SECOND_IS_CONSTANT : GPULOSS_FIRST_IS_CONSTANT;
  gl_side side = {.matrix = input_view(job, MATRIX, index),
                  .labels = input_view(job, VECTOR, index),
                  .gradient = gradient_view(job, MATRIX, index),
                  .rows = rows,
                  .padded_rows = gl_padded(rows)};
  side.trained = job->backward ? side.gradient.dtype != GPULOSS_ABSENT
                               : wants_gradient && !(job->call->flags & constant);
  return side;
}

gl_pairs gl_describe_pairs(const gl_job *job) {
  const gpuloss_call *call = job->call;
  const int loss = job->loss->formula;
  gl_pairs pairs = {
      .side_count = count_of(call, MATRIX),
      .depth = job->shape.sizes[1],
      .padded_depth = gl_padded(job->shape.sizes[1]),
      .loss = loss,
      .bins = loss == GL_FAST_AP ? (int32_t)call->parameters[0] : 0,
      .centers = loss == GL_FAST_AP && call->parameters[1] != 0,
      .symmetric = loss == GL_INFO_NCE && last_parameter(call) != 0,
      .labelled = is_labelled(job),
      .scale = loss == GL_FAST_AP ? 1 : call->parameters[0],
      .bias = loss == GL_SIGLIP ? call->parameters[1] : 0,
      .scale_input = input_view(job, NUMBER, 0),
      .bias_input = input_view(job, NUMBER, 1),
      .scale_gradient = gradient_view(job, NUMBER, 0),
      .bias_gradient = gradient_view(job, NUMBER, 1),
      .mask = view_of(&call->mask),
      .divisor = view_of(&call->divisor),
      .output = view_of(&call->output),
      .host_divisor = call->host_divisor ? *call->host_divisor : 0,
      .has_host_divisor = call->host_divisor != NULL,
      .reduction = call->reduction,
      .backward = job->backward,
      .real_dtype = gl_real_dtype(job->wide),
      .strip_dtype = gl_real_dtype(job->wide),
      .wants_gradient = job->backward || (call->saved && call->reduction != GPULOSS_NONE)};
  pairs.drops_itself = pairs.labelled && (pairs.side_count == 1 || last_parameter(call) != 0);
  pairs.counts_terms = (pairs.labelled && !pairs.centers) || pairs.mask.dtype != GPULOSS_ABSENT;
  pairs.sides[GL_LEFT] = describe_side(job, GL_LEFT, pairs.wants_gradient);
  pairs.sides[GL_RIGHT] = describe_side(job, pairs.side_count - 1, pairs.wants_gradient);
  return pairs;
}
