/* |input - target|. */
#pragma once

FORMULA real l1_term(const real *x, const real *parameter) { return fabs(x[0] - x[1]); }

FORMULA real l1_derivative(int input, const real *x, const real *parameter) {
  return by_prediction_or_target(input, sign_of(x[0] - x[1]));
}

LOSS(l1) = {
    .loss = {.engine = GL_POINTWISE,
             .inputs = {INPUT(input), INPUT(target), MEAN_WEIGHT(weight)},
             .steepest = slope_of_one},
    .element = {.term = l1_term, .derivative = l1_derivative},
};
