/* Half the squared error up to delta, and linear beyond. */
#pragma once

enum { DELTA };

FORMULA real huber_term(const real *x, const real *parameter) {
  const real size = fabs(x[0] - x[1]), slope = fmin(size, parameter[DELTA]);
  return slope * (size - (real)0.5 * slope);
}

FORMULA real huber_derivative(int input, const real *x, const real *parameter) {
  const real error = x[0] - x[1], delta = parameter[DELTA];
  return by_prediction_or_target(input, error > delta ? delta : at_least(error, -delta));
}

PLANNING double huber_steepest(int input, const double *parameter) { return parameter[DELTA]; }

LOSS(huber) = {
    .loss = {.engine = GL_POINTWISE,
             .inputs = {INPUT(input), INPUT(target), TERM_WEIGHT(weight)},
             .parameters = {POSITIVE(delta)},
             .steepest = huber_steepest},
    .element = {.term = huber_term, .derivative = huber_derivative},
};
