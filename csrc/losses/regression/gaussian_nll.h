/* The negative log-likelihood of a normal distribution. As in torch, a variance that is raised to
 * eps still gets the gradient at eps. */
#pragma once

#include "formulas/logarithms.h"

enum { FULL, EPS };

FORMULA const char *negative_variance(const real *x) {
  return x[2] < 0 ? "var has negative entry/entries" : NULL;
}

/* 4 / variance, which is a normal number even for the largest variance. */
FORMULA real four_over(real variance) { return reciprocal((real)0.25 * variance); }

FORMULA real gaussian_nll_term(const real *x, const real *parameter) {
  const real error = x[0] - x[1], variance = at_least(x[2], parameter[EPS]);
  const real half_square = error * (error * four_over(variance)) * (real)0.125;
  return (real)0.5 * log(variance) + (half_square + parameter[FULL] * HALF_LOG_TWO_PI);
}

FORMULA real gaussian_nll_derivative(int input, const real *x, const real *parameter) {
  const real precision = (real)0.25 * four_over(at_least(x[2], parameter[EPS]));
  const real slope = (x[0] - x[1]) * precision;
  if (input == 2) return (real)0.5 * (precision - slope * slope);
  return by_prediction_or_target(input, slope);
}

LOSS(gaussian_nll) = {
    .loss = {.engine = GL_POINTWISE,
             .inputs = {INPUT(input), INPUT(target), INPUT(var)},
             .parameters = {FLAG(full), ANY(eps)}},
    .element = {.term = gaussian_nll_term,
                .derivative = gaussian_nll_derivative,
                .fault = negative_variance},
};
