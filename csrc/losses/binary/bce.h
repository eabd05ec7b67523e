/* The cross-entropy of a probability. */
#pragma once

#include "formulas/logarithms.h"

FORMULA const char *not_a_probability(const real *x) {
  const bool input = fmin(x[0], 1 - x[0]) >= 0, target = fmin(x[1], 1 - x[1]) >= 0;
  return (input & target) ? NULL : "all elements of input and target should be between 0 and 1";
}

/* The logarithms of the smaller and the larger of p and 1 - p. The smaller is always exact. */
FORMULA real log_of_unlikely(real p) { return rough_log(fmin(p, 1 - p)); }

FORMULA real log_of_likely(real p) { return log_of_one_minus(fmin(p, 1 - p)); }

/* The floors are torch's. */
FORMULA real bce_term(const real *x, const real *parameter) {
  const real unlikely = x[0] < (real)0.5 ? x[1] : 1 - x[1], likely = 1 - unlikely;
  return fma(-unlikely, fmax(log_of_unlikely(x[0]), (real)-100), -likely * log_of_likely(x[0]));
}

FORMULA real bce_derivative(int input, const real *x, const real *parameter) {
  if (input == 1) return log1p(-x[0]) - log(x[0]);
  return (x[0] - x[1]) * reciprocal(at_least((1 - x[0]) * x[0], (real)1e-12F));
}

LOSS(bce) = {
    .loss = {.engine = GL_POINTWISE, .inputs = {INPUT(input), INPUT(target), TERM_WEIGHT(weight)}},
    .element = {.term = bce_term, .derivative = bce_derivative, .fault = not_a_probability},
};
