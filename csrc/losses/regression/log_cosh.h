/* log cosh(input - target). */
#include "formulas/logarithms.h"

/* For a size below 1. Float32 takes a minimax polynomial, with a relative error of 1e-7. */
FORMULA real small_log_cosh(real size) {
  const double fitted[] = {-0.000301434203, 0.00179858878, -0.00657219639,
                           0.022186761,     -0.0833309332, 0.5};
  if (REAL_IS_FLOAT) return size * size * POLYNOMIAL(size * size, fitted);
  return log1p(2 * sinh(size / 2) * sinh(size / 2));
}

FORMULA real log_cosh_term(const real *x, const real *parameter) {
  const real size = fabs(x[0] - x[1]), half = (real)0.5, near = small_log_cosh(size);
  const real far = size + normal_log(half + half * softmax_exp(size, (real)-2));
  return size < 1 ? near : far;
}

FORMULA real log_cosh_derivative(int input, const real *x, const real *parameter) {
  return by_prediction_or_target(input, tanh(x[0] - x[1]));
}

LOSS(log_cosh) = {
    .loss = {.engine = GL_POINTWISE,
             .inputs = {INPUT(input), INPUT(target)},
             .steepest = slope_of_one},
    .element = {.term = log_cosh_term, .derivative = log_cosh_derivative},
};
