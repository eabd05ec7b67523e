/* What the likelihoods of counts share. x[0] is a rate or its logarithm, and x[1] the count. */
#pragma once

#include "formulas/logarithms.h"

FORMULA const char *negative_count(const real *x) {
  return x[1] < 0 ? "target has a negative count" : NULL;
}

FORMULA real poisson_rate(const real *x, bool log_input) { return log_input ? exp(x[0]) : x[0]; }

FORMULA real poisson_log_rate(const real *x, bool log_input, real eps) {
  return log_input ? x[0] : log(x[0] + eps);
}

FORMULA real poisson_slope(const real *x, bool log_input, real eps) {
  if (log_input) return exp(x[0]) - x[1];
  const real rate = x[0] + eps;
  return 1 - (x[1] == 0 && !isnan(rate) ? 0 : x[1] / rate);
}

/* The rate, with any eps, against a number of at least 1 that is near the count. */
typedef struct rate_ratio {
  real excess, far_log; /* as log_shortfall takes them */
} rate_ratio;

FORMULA rate_ratio compare_rate(const real *x, bool log_input, real eps, real number) {
  const real rate = poisson_rate(x, log_input), inverse = reciprocal(number);
  const real quotient = (log_input ? rate : rate + eps) * inverse;
  rate_ratio ratio = {(log_input ? rate - number : rate - number + eps) * inverse,
                      normal_log(quotient)};
  if (!REAL_IS_FLOAT && log_input && !(quotient >= REAL_MIN && quotient <= REAL_MAX))
    ratio.far_log = x[0] - log(number);
  return ratio;
}
