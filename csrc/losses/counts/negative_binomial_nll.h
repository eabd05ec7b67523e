/* The negative binomial's negative log-likelihood. theta is the inverse dispersion.
 *
 * With k the count, let p = mean / (theta + mean), q = 1 - p, a = k + 1, b = theta + 1 and
 * m = k + theta + 1. Stirling's series at a, b and m leaves a sum of terms that do not cancel:
 *
 *   k shortfall(m p / a) + theta shortfall(m q / b) + q (mean / a + k / b)
 *     + log(a b / m) / 2 + log(1 + k / theta) + log(2 pi) / 2 - 1 + the series' remainders
 *
 * where shortfall(r) = r - 1 - log r. */
#pragma once

#include "formulas/counts.h"

typedef struct binomial_parts {
  real count, gap, theta, p, q, a, b, m; /* the gap is the mean less the count */
  real inverse_total, inverse_sum, inverse_a, inverse_b, inverse_m;
} binomial_parts;

/* Within these logarithms no product overflows. Past the first, float32 gives way to float64. Past
 * the second, the loss is linear in a logarithm. */
enum { FLOAT_LOG_RANGE = 40, DOUBLE_LOG_RANGE = 300 };

FORMULA real within_log_range(real logarithm) {
  if (REAL_IS_FLOAT) return logarithm;
  return logarithm > DOUBLE_LOG_RANGE ? DOUBLE_LOG_RANGE : at_least(logarithm, -DOUBLE_LOG_RANGE);
}

FORMULA binomial_parts binomial_parts_of(const real *x) {
  const bool too_wide = REAL_IS_FLOAT && fmax(fabs(x[0]), fabs(x[2])) > FLOAT_LOG_RANGE;
  binomial_parts the;
  const real mean = normal_exp(x[0] > 0 ? within_log_range(x[0]) : x[0]);
  the.count = x[1];
  the.gap = mean - the.count;
  the.theta = normal_exp(too_wide ? (real)NAN : within_log_range(x[2]));
  the.inverse_total = reciprocal(the.theta + mean);
  the.inverse_sum = reciprocal(the.theta + the.count);
  the.p = mean * the.inverse_total;
  the.q = the.theta * the.inverse_total;
  the.a = the.count + 1;
  the.b = the.theta + 1;
  the.m = the.count + the.b;
  the.inverse_a = reciprocal(the.a);
  the.inverse_b = reciprocal(the.b);
  the.inverse_m = reciprocal(the.m);
  return the;
}

/* m p / a */
FORMULA rate_ratio count_ratio(const real *x, binomial_parts the) {
  const real scale = the.m * the.inverse_a;
  const rate_ratio ratio = {fma(the.q, the.gap, -the.q) * the.inverse_a,
                            REAL_IS_FLOAT || x[0] > -DOUBLE_LOG_RANGE
                                ? normal_log(scale * the.p)
                                : log(scale * the.inverse_total) + x[0]};
  return ratio;
}

/* shortfall(m q / b) */
FORMULA real theta_shortfall(binomial_parts the) {
  const real excess = -fma(the.q, the.gap, the.p) * the.inverse_b;
  return log_shortfall(excess, normal_log(the.m * the.inverse_b * the.q));
}

/* Gives back what float64's range has cut from a logarithm. */
FORMULA real with_excess_of(real value, real logarithm) {
  const bool beyond = !REAL_IS_FLOAT && logarithm > DOUBLE_LOG_RANGE;
  return beyond ? value + (logarithm - DOUBLE_LOG_RANGE) : value;
}

/* The terms that remain for a count of zero. */
FORMULA real loss_of_zero(const real *x, binomial_parts the) {
  const real shortfall = theta_shortfall(the) + the.p * the.inverse_a;
  return the.theta * with_excess_of(shortfall, x[0]);
}

FORMULA real loss_of_count(const real *x, binomial_parts the) {
  const rate_ratio ratio = count_ratio(x, the);
  const real share = the.theta * the.inverse_sum;
  const real density = the.m * the.inverse_a * the.inverse_b * share * share;
  const real rest = (HALF_LOG_TWO_PI - 1) - (real)0.5 * normal_log(density) +
                    lgamma_remainder(the.a, the.inverse_a) +
                    lgamma_remainder(the.b, the.inverse_b) - lgamma_remainder(the.m, the.inverse_m);
  return the.count * (log_shortfall(ratio.excess, ratio.far_log) + the.q * the.inverse_b) +
         with_excess_of(rest, -x[2]);
}

FORMULA real negative_binomial_nll_term(const real *x, const real *parameter) {
  const binomial_parts the = binomial_parts_of(x);
  const real counted = loss_of_count(x, the);
  return loss_of_zero(x, the) + (the.count == 0 ? 0 : counted);
}

FORMULA real negative_binomial_nll_derivative(int input, const real *x, const real *parameter) {
  const binomial_parts the = binomial_parts_of(x);
  if (input == 0) return the.q * the.gap;
  const real at_m = digamma_remainder(the.m, the.inverse_m);
  if (input == 1) {
    const rate_ratio ratio = count_ratio(x, the);
    return digamma_remainder(the.a, the.inverse_a) - at_m + the.inverse_sum +
           (real)0.5 * (the.inverse_m - the.inverse_a) -
           log_of_one_plus(ratio.excess, ratio.far_log);
  }
  const real curved = theta_shortfall(the) + (digamma_remainder(the.b, the.inverse_b) - at_m);
  const real each =
      (the.q - (real)0.5 * the.theta * the.inverse_m) * the.inverse_b - the.inverse_sum;
  return the.theta * with_excess_of(curved, x[0]) + the.count * each;
}

LOSS(negative_binomial_nll) = {
    .loss = {.engine = GL_POINTWISE,
             .inputs = {INPUT(log_mean), INPUT(target), INPUT(log_inverse_dispersion)},
             .is_long = true,
             .apart = 1,
             .sums_gradients = true},
    .element = {.term = negative_binomial_nll_term,
                .derivative = negative_binomial_nll_derivative,
                .fault = negative_count},
};
