/* (input - target)^2. */
#pragma once

FORMULA real mse_term(const real *x, const real *parameter) {
  const real error = x[0] - x[1];
  return error * error;
}

FORMULA real mse_derivative(int input, const real *x, const real *parameter) {
  return by_prediction_or_target(input, 2 * (x[0] - x[1]));
}

LOSS(mse) = {
    .loss = {.engine = GL_POINTWISE, .inputs = {INPUT(input), INPUT(target), MEAN_WEIGHT(weight)}},
    .element = {.term = mse_term, .derivative = mse_derivative},
};
