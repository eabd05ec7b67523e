/* Poisson losses. x: rate or its logarithm, count. The first parameter is log_input. */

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
  const real rate = poisson_rate(x, log_input), added = log_input ? 0 : eps;
  const real inverse = reciprocal(number);
  const real quotient = (rate + added) * inverse;
  rate_ratio ratio = {(rate - number + added) * inverse, normal_log(quotient)};
  if (!REAL_IS_FLOAT && log_input && !(quotient >= REAL_MIN && quotient <= REAL_MAX))
    ratio.far_log = x[0] - log(number);
  return ratio;
}

/* parameter: log_input, full, eps. */

FORMULA real poisson_nll_term(const real *x, const real *parameter) {
  const bool log_input = parameter[0] != 0;
  const real count = x[1], eps = parameter[2];
  const real log_rate = poisson_log_rate(x, log_input, eps);
  const real partial = poisson_rate(x, log_input) - count * (count == 0 ? 0 : log_rate);
  if (parameter[1] == 0) return partial;
  const rate_ratio ratio = compare_rate(x, log_input, eps, count);
  const real stirling = (real)0.5 * normal_log(count) + (HALF_LOG_TWO_PI - (log_input ? 0 : eps));
  const real full = count * log_shortfall(ratio.excess, ratio.far_log) + stirling;
  return count > 1 ? full : partial;
}

FORMULA real poisson_nll_derivative(int input, const real *x, const real *parameter) {
  const bool log_input = parameter[0] != 0;
  const real count = x[1], eps = parameter[2];
  if (input == 0) return poisson_slope(x, log_input, eps);
  const real stirling = parameter[1] != 0 && count > 1 ? log(count) + (real)0.5 / count : 0;
  return stirling - poisson_log_rate(x, log_input, eps);
}

/* parameter: log_input, eps. This is Stirling's series at count + 1. */

FORMULA real exact_poisson_nll_term(const real *x, const real *parameter) {
  const bool log_input = parameter[0] != 0;
  const real count = x[1], next = count + 1, eps = parameter[1];
  const rate_ratio ratio = compare_rate(x, log_input, eps, next);
  const real stirling = (real)0.5 * normal_log(next) + lgamma_remainder(next, reciprocal(next)) +
                        (HALF_LOG_TWO_PI - (log_input ? 0 : eps));
  const real term = count * log_shortfall(ratio.excess, ratio.far_log) + (ratio.excess + stirling);
  return count == 0 ? poisson_rate(x, log_input) : term;
}

FORMULA real exact_poisson_nll_derivative(int input, const real *x, const real *parameter) {
  const bool log_input = parameter[0] != 0;
  if (input == 0) return poisson_slope(x, log_input, parameter[1]);
  const real next = x[1] + 1, inverse = reciprocal(next);
  const rate_ratio ratio = compare_rate(x, log_input, parameter[1], next);
  return digamma_remainder(next, inverse) - (real)0.5 * inverse -
         log_of_one_plus(ratio.excess, ratio.far_log);
}
