/* Describes a checked call on pairs to the backend. */
#include "core/products/pairs_driver.h"

static gl_view view_of(const gpuloss_tensor *tensor) {
  if (tensor->dtype == GPULOSS_ABSENT) return (gl_view){0};
  return (gl_view){tensor->data, tensor->ndim > 0 && tensor->sizes[0] > 1 ? tensor->strides[0] : 0,
                   tensor->ndim > 1 ? tensor->strides[1] : 0, tensor->dtype};
}

static gl_view input_view(const gl_job *job, int ndim, int earlier) {
  const int place = gl_place_of(job->call, ndim, earlier);
  return place < 0 ? (gl_view){0} : view_of(&job->call->inputs[place]);
}

static gl_view gradient_view(const gl_job *job, int ndim, int earlier) {
  const int place = gl_place_of(job->call, ndim, earlier);
  return place < 0 || !(job->backward || job->expects) ? (gl_view){0}
                                                       : view_of(&job->call->gradients[place]);
}

static gl_side describe_side(const gl_job *job, int index, bool wants_gradient) {
  const int64_t rows = job->call->inputs[gl_place_of(job->call, GL_MATRIX_AXES, index)].sizes[0];
  const uint32_t constant = index ? GPULOSS_SECOND_IS_CONSTANT : GPULOSS_FIRST_IS_CONSTANT;
  gl_side side = {.matrix = input_view(job, GL_MATRIX_AXES, index),
                  .labels = input_view(job, GL_VECTOR_AXES, index),
                  .gradient = gradient_view(job, GL_MATRIX_AXES, index),
                  .rows = rows,
                  .padded_rows = gl_padded(rows)};
  side.trained = job->backward || job->expects ? side.gradient.dtype != GPULOSS_ABSENT
                                               : wants_gradient && !(job->call->flags & constant);
  return side;
}

static gl_margins describe_margins(const gl_job *job) {
  const double margin = gl_parameter_named(job, "margin", 0);
  const double angle = job->loss->declared->pairs.turns ? margin : 0;
  return (gl_margins){margin - angle, cos(angle), sin(angle), angle * sin(angle),
                      gl_parameter_named(job, "soft", 0) != 0};
}

static gl_similarities describe_similarities(const gl_job *job) {
  return (gl_similarities){gl_parameter_named(job, "alpha", 1), gl_parameter_named(job, "beta", 1),
                           gl_parameter_named(job, "base", 0),
                           gl_parameter_named(job, "epsilon", 0),
                           gl_parameter_named(job, "mines", 0) != 0};
}

gl_pairs gl_describe_pairs(const gl_job *job) {
  const gpuloss_call *call = job->call;
  const gl_pair_traits traits = job->loss->declared->pairs;
  gl_pairs pairs = {
      .side_count = gl_count_of(call, GL_MATRIX_AXES),
      .depth = job->shape.sizes[1],
      .padded_depth = gl_padded(job->shape.sizes[1]),
      .ranking = traits.ranking,
      .bins = (int32_t)gl_parameter_named(job, "num_bins", 0),
      .centers = gl_parameter_named(job, "centers", 0) != 0,
      .symmetric = gl_parameter_named(job, "symmetric", 0) != 0,
      .normalizes = gl_parameter_named(job, "normalize", traits.normalizes) != 0,
      .labelled = gl_is_labelled(job),
      .shard = gl_parameter_named(job, "shard", 0) != 0,
      .margins = describe_margins(job),
      .similarities = describe_similarities(job),
      .partners.per_anchor =
          traits.ranking == GL_HARDEST_PAIRS ? 2 : traits.ranking == GL_SOFTMAX_WITH_MARGIN,
      .scale = gl_parameter_named(job, "scale", 1),
      .bias = gl_parameter_named(job, "bias", 0),
      .scale_input = input_view(job, GL_SCALAR_AXES, 0),
      .bias_input = input_view(job, GL_SCALAR_AXES, 1),
      .scale_gradient = gradient_view(job, GL_SCALAR_AXES, 0),
      .bias_gradient = gradient_view(job, GL_SCALAR_AXES, 1),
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
  pairs.drops_itself =
      pairs.labelled && (pairs.side_count == 1 || gl_parameter_named(job, "own", 0) != 0);
  pairs.counts_terms = (pairs.labelled && !pairs.centers) || pairs.mask.dtype != GPULOSS_ABSENT;
  pairs.sides[GL_LEFT] = describe_side(job, GL_LEFT, pairs.wants_gradient);
  pairs.sides[GL_RIGHT] = describe_side(job, pairs.side_count - 1, pairs.wants_gradient);
  return pairs;
}
