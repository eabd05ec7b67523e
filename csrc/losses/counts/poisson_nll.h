/* torch's Poisson loss. `full` adds Stirling's approximation of log(target!). */
#pragma once

#include "formulas/counts.h"

enum { LOG_INPUT, FULL, EPS };

FORMULA real poisson_nll_term(const real *x, const real *parameter) {
  const bool log_input = parameter[LOG_INPUT] != 0;
  const real count = x[1], eps = parameter[EPS];
  const real log_rate = poisson_log_rate(x, log_input, eps);
  /* Left to the compiler, a step would fuse another product than forward does, and round apart. */
  const real partial = fma(-count, count == 0 ? 0 : log_rate, poisson_rate(x, log_input));
  if (parameter[FULL] == 0) return partial;
  const rate_ratio ratio = compare_rate(x, log_input, eps, count);
  const real stirling = (real)0.5 * normal_log(count) + (HALF_LOG_TWO_PI - (log_input ? 0 : eps));
  const real full = count * log_shortfall(ratio.excess, ratio.far_log) + stirling;
  return count > 1 ? full : partial;
}

FORMULA real poisson_nll_derivative(int input, const real *x, const real *parameter) {
  const bool log_input = parameter[LOG_INPUT] != 0;
  const real count = x[1], eps = parameter[EPS];
  if (input == 0) return poisson_slope(x, log_input, eps);
  const real stirling = parameter[FULL] != 0 && count > 1 ? log(count) + (real)0.5 / count : 0;
  return stirling - poisson_log_rate(x, log_input, eps);
}

LOSS(poisson_nll) = {
    .loss = {.engine = GL_POINTWISE,
             .inputs = {INPUT(input), INPUT(target)},
             .parameters = {FLAG(log_input), FLAG(full), ANY(eps)},
             .switches = 2},
    .element = {.term = poisson_nll_term, .derivative = poisson_nll_derivative},
};
