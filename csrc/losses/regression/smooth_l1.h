/* Huber's loss, divided by its beta. */
#pragma once

enum { BETA };

FORMULA real smooth_l1_term(const real *x, const real *parameter) {
  const real size = fabs(x[0] - x[1]), beta = parameter[BETA];
  const real quadratic = size * (size * ((real)0.5 / beta));
  return size < beta ? quadratic : size - (real)0.5 * beta;
}

FORMULA real smooth_l1_derivative(int input, const real *x, const real *parameter) {
  const real error = x[0] - x[1], beta = parameter[BETA];
  const real within = error * (1 / beta);
  return by_prediction_or_target(input, fabs(error) >= beta ? sign_of(error) : within);
}

LOSS(smooth_l1) = {
    .loss = {.engine = GL_POINTWISE,
             .inputs = {INPUT(input), INPUT(target)},
             .parameters = {POSITIVE(beta)},
             .steepest = slope_of_one},
    .element = {.term = smooth_l1_term, .derivative = smooth_l1_derivative},
};
