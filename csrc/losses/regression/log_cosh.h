/* log cosh(input - target), from exp(-size), which cannot overflow. */

/* 1 - exp(-size), with all its digits. */
FORMULA real fall_of(real size) {
  const real near = -small_expm1(-size), far = 1 - softmax_exp(size, (real)-1);
  return size < (real)0.25 ? near : far;
}

FORMULA real log_cosh_term(const real *x, const real *parameter) {
  const real size = fabs(x[0] - x[1]), left = softmax_exp(size, (real)-1), fall = fall_of(size);
  const real cosh_less_one = (real)0.5 * fall * fall * reciprocal(left);
  const real line = size < 1 ? 0 : size - (real)0.69314718055994531;
  return line + unit_log1p(size < 1 ? cosh_less_one : left * left);
}

FORMULA real log_cosh_derivative(int input, const real *x, const real *parameter) {
  const real size = fabs(x[0] - x[1]), left = softmax_exp(size, (real)-1);
  const real slope = fall_of(size) * (1 + left) * reciprocal(1 + left * left);
  return by_prediction_or_target(input, copysign(slope, x[0] - x[1]));
}

LOSS(log_cosh) = {
    .loss = {.engine = GL_POINTWISE,
             .inputs = {INPUT(input), INPUT(target)},
             .steepest = slope_of_one},
    .element = {.term = log_cosh_term, .derivative = log_cosh_derivative},
};
