/* Jensen-Shannon for a beta of 1/2. */
#pragma once

#include "formulas/logarithms.h"
#include "losses/divergences/js_divergence.h"

/* Half of log(1 + tanh(size / 2)), which is log(p / m) of the larger side for a `size` of
 * |log(p / q)|. Near 0 that is size / 2 - log cosh(size / 2), by a minimax polynomial with a
 * relative error of 1e-7. */
FORMULA real half_log_of_larger(real size) {
  if (!REAL_IS_FLOAT) return log1p(tanh(size / 2)) / 2;
  const double bend[] = {1.37688805e-06 / 2, -2.50052637e-05 / 2, 0.000346195237 / 2,
                         -0.00520805337 / 2, 0.124999988 / 2};
  const real near = size * ((real)0.25 - size * POLYNOMIAL(size * size, bend));
  const real far = normal_log(fma(softmax_exp(-size, 1), (real)0.5, (real)0.5)) * (real)-0.5;
  return size < (real)1.5 ? near : far;
}

FORMULA class_share symmetric_js_share(class_pair pair, const real *parameter) {
  const real size = fmin(fabs(pair.log_ratio), REAL_MAX);
  const real larger = half_log_of_larger(size), smaller = larger - (real)0.5 * size;
  return mixture_share(pair.p * (pair.log_ratio > 0 ? larger : smaller),
                       pair.q * (pair.log_ratio > 0 ? smaller : larger));
}

FROM_SHARE(symmetric_js)

LOSS(symmetric_js) = {
    .loss = {OF_SOFTMAXES, .parameters = {FACTOR(scale), INNER_SHARE(beta)}, .sums = 3, .saved = 7,
             .takes_logs = true, .is_internal = true},
    .row = {SECOND_PASS(symmetric_js)},
};
