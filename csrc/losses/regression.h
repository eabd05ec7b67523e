/* x: prediction, target. */

FORMULA real by_prediction_or_target(int input, real slope) { return input == 0 ? slope : -slope; }

FORMULA real l1_term(const real *x, const real *parameter) { return fabs(x[0] - x[1]); }

FORMULA real l1_derivative(int input, const real *x, const real *parameter) {
  return by_prediction_or_target(input, sign_of(x[0] - x[1]));
}

FORMULA real mse_term(const real *x, const real *parameter) {
  const real error = x[0] - x[1];
  return error * error;
}

FORMULA real mse_derivative(int input, const real *x, const real *parameter) {
  return by_prediction_or_target(input, 2 * (x[0] - x[1]));
}

/* parameter: beta. */

FORMULA real smooth_l1_term(const real *x, const real *parameter) {
  const real size = fabs(x[0] - x[1]), beta = parameter[0];
  const real quadratic = size * (size * ((real)0.5 / beta));
  return size < beta ? quadratic : size - (real)0.5 * beta;
}

FORMULA real smooth_l1_derivative(int input, const real *x, const real *parameter) {
  const real error = x[0] - x[1], beta = parameter[0];
  const real within = error * (1 / beta);
  return by_prediction_or_target(input, fabs(error) >= beta ? sign_of(error) : within);
}

/* parameter: delta. */

FORMULA real huber_term(const real *x, const real *parameter) {
  const real size = fabs(x[0] - x[1]), slope = fmin(size, parameter[0]);
  return slope * (size - (real)0.5 * slope);
}

FORMULA real huber_derivative(int input, const real *x, const real *parameter) {
  const real error = x[0] - x[1], delta = parameter[0];
  return by_prediction_or_target(input, error > delta ? delta : at_least(error, -delta));
}

/* x: mean, target, variance. parameter: full, eps. As in torch, a variance that is raised to eps
 * still gets the gradient at eps. */

FORMULA const char *negative_variance(const real *x) {
  return x[2] < 0 ? "var has negative entry/entries" : NULL;
}

/* 4 / variance, which is a normal number even for the largest variance. */
FORMULA real four_over(real variance) { return reciprocal((real)0.25 * variance); }

FORMULA real gaussian_nll_term(const real *x, const real *parameter) {
  const real error = x[0] - x[1], variance = at_least(x[2], parameter[1]);
  const real half_square = error * (error * four_over(variance)) * (real)0.125;
  return (real)0.5 * log(variance) + (half_square + parameter[0] * HALF_LOG_TWO_PI);
}

FORMULA real gaussian_nll_derivative(int input, const real *x, const real *parameter) {
  const real precision = (real)0.25 * four_over(at_least(x[2], parameter[1]));
  const real slope = (x[0] - x[1]) * precision;
  if (input == 2) return (real)0.5 * (precision - slope * slope);
  return by_prediction_or_target(input, slope);
}
