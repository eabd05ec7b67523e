/* The Poisson negative log-likelihood itself, by Stirling's series at target + 1. */
#pragma once

#include "formulas/counts.h"

enum { EXACT_LOG_INPUT, EXACT_EPS };

FORMULA real exact_poisson_nll_term(const real *x, const real *parameter) {
  const bool log_input = parameter[EXACT_LOG_INPUT] != 0;
  const real count = x[1], next = count + 1, eps = parameter[EXACT_EPS];
  const rate_ratio ratio = compare_rate(x, log_input, eps, next);
  const real stirling = (real)0.5 * normal_log(next) + lgamma_remainder(next, reciprocal(next)) +
                        (HALF_LOG_TWO_PI - (log_input ? 0 : eps));
  const real term = count * log_shortfall(ratio.excess, ratio.far_log) + (ratio.excess + stirling);
  return count == 0 ? poisson_rate(x, log_input) : term;
}

FORMULA real exact_poisson_nll_derivative(int input, const real *x, const real *parameter) {
  const bool log_input = parameter[EXACT_LOG_INPUT] != 0;
  if (input == 0) return poisson_slope(x, log_input, parameter[EXACT_EPS]);
  const real next = x[1] + 1, inverse = reciprocal(next);
  const rate_ratio ratio = compare_rate(x, log_input, parameter[EXACT_EPS], next);
  return digamma_remainder(next, inverse) - (real)0.5 * inverse -
         log_of_one_plus(ratio.excess, ratio.far_log);
}

LOSS(exact_poisson_nll) = {
    .loss = {.engine = GL_POINTWISE,
             .inputs = {INPUT(input), INPUT(target)},
             .parameters = {FLAG(log_input), ANY(eps)},
             .switches = 1},
    .element = {.term = exact_poisson_nll_term,
                .derivative = exact_poisson_nll_derivative,
                .fault = negative_count},
};
