#include "core/call/pair_inputs.h"

#include <inttypes.h>

#define INVALID(...) GL_INVALID(job, __VA_ARGS__)

int gl_place_of(const gpuloss_call *call, int axes, int earlier) {
  for (int i = 0; i < call->input_count; i++) {
    if (call->inputs[i].ndim == axes && earlier-- == 0) return i;
  }
  return -1;
}

int gl_count_of(const gpuloss_call *call, int axes) {
  int count = 0;
  for (int i = 0; i < call->input_count; i++) count += call->inputs[i].ndim == axes;
  return count;
}

static const int64_t *sizes_of(const gpuloss_call *call, int axes, int earlier) {
  return call->inputs[gl_place_of(call, axes, earlier)].sizes;
}

static gpuloss_status check_kinds(const gl_job *job) {
  const gpuloss_call *call = job->call;
  int given[3], least[3] = {0}, most[3] = {0};
  for (int i = 0; i < job->loss->info.most_inputs; i++) {
    const gl_input *input = &job->loss->declared->inputs[i];
    least[input->axes] += !input->optional;
    most[input->axes]++;
  }
  bool fits = true;
  for (int axes = GL_SCALAR_AXES; axes <= GL_MATRIX_AXES; axes++) {
    given[axes] = gl_count_of(call, axes);
    fits &= given[axes] >= least[axes] && given[axes] <= most[axes];
  }
  if (gl_is_labelled(job)) fits &= given[GL_VECTOR_AXES] == given[GL_MATRIX_AXES];
  if (fits &&
      given[GL_MATRIX_AXES] + given[GL_VECTOR_AXES] + given[GL_SCALAR_AXES] == call->input_count)
    return GPULOSS_OK;
  return INVALID("%s cannot take %d inputs with %d matrices, %d vectors and %d numbers", call->loss,
                 call->input_count, given[GL_MATRIX_AXES], given[GL_VECTOR_AXES],
                 given[GL_SCALAR_AXES]);
}

static gpuloss_status check_sides(const gl_job *job) {
  const gpuloss_call *call = job->call;
  for (int side = 0; side < gl_count_of(call, GL_MATRIX_AXES); side++) {
    const int place = gl_place_of(call, GL_MATRIX_AXES, side),
              labels = gl_place_of(call, GL_VECTOR_AXES, side);
    const int64_t *sizes = call->inputs[place].sizes;
    if (sizes[1] != job->shape.sizes[1])
      return INVALID("the matrices have %" PRId64 " and %" PRId64 " columns", job->shape.sizes[1],
                     sizes[1]);
    if (labels >= 0 && call->inputs[labels].sizes[0] != sizes[0])
      return INVALID("input %d must have shape [%" PRId64 "]", labels, sizes[0]);
    if (labels >= 0 && !gl_is_labelled(job) && gl_is_floating(call->inputs[labels].dtype))
      return INVALID("target must have an integer dtype, not %d", call->inputs[labels].dtype);
    if (sizes[0] > GPULOSS_MAX_SIDE || sizes[1] > GPULOSS_MAX_SIDE)
      return gl_fail(job->report, GPULOSS_UNSUPPORTED, "input %d has a side past the limit of 2^28",
                     place);
    const uint32_t constant = side ? GPULOSS_SECOND_IS_CONSTANT : GPULOSS_FIRST_IS_CONSTANT;
    if ((job->backward || gl_scales_later(job)) && call->flags & constant && call->gradients &&
        call->gradients[place].dtype != GPULOSS_ABSENT)
      return INVALID("input %d has a gradient, but a flag says that it is constant", place);
  }
  return GPULOSS_OK;
}

static gpuloss_status check_bins(const gl_job *job) {
  const double bins = gl_parameter_named(job, "num_bins", 0);
  if (bins <= GPULOSS_MAX_BINS) return GPULOSS_OK;
  return gl_fail(job->report, GPULOSS_UNSUPPORTED, "num_bins is %g, past the limit of %d", bins,
                 GPULOSS_MAX_BINS);
}

static gpuloss_status check_diagonal(const gl_job *job) {
  const gpuloss_call *call = job->call;
  const bool labelled = gl_is_labelled(job),
             has_target = !labelled && gl_count_of(call, GL_VECTOR_AXES) > 0;
  if (gl_parameter_named(job, "symmetric", 0) != 0 &&
      (has_target || call->reduction == GPULOSS_NONE))
    return INVALID("symmetric needs a reduction and no target");
  const int64_t rows = job->shape.sizes[0],
                columns = sizes_of(call, GL_MATRIX_AXES, gl_count_of(call, GL_MATRIX_AXES) - 1)[0];
  if (columns < rows && (labelled ? gl_parameter_named(job, "own", 0) != 0 : !has_target))
    return INVALID("the diagonal needs %" PRId64 " rows in the second matrix, which has %" PRId64,
                   rows, columns);
  return GPULOSS_OK;
}

gpuloss_status gl_check_pairs(const gl_job *job) {
  GL_TRY(check_kinds(job));
  GL_TRY(check_sides(job));
  if (job->loss->declared->pairs.ranking != GL_SIGMOIDS) GL_TRY(check_diagonal(job));
  if (!job->call->multiply) return INVALID("%s needs multiply", job->call->loss);
  return check_bins(job);
}

int64_t gl_saved_pair_numbers(const gpuloss_call *call) {
  if (call->flags & GPULOSS_SCALED_LATER) return GL_TOTALS;
  const int sides =
      call->flags & GPULOSS_SECOND_IS_CONSTANT ? 1 : gl_count_of(call, GL_MATRIX_AXES);
  int64_t numbers = GL_TOTALS;
  for (int side = 0; side < sides; side++) {
    const int64_t *sizes = sizes_of(call, GL_MATRIX_AXES, side);
    numbers += gl_padded(sizes[0]) * gl_padded(sizes[1]);
  }
  return numbers;
}
