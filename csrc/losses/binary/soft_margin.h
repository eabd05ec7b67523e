/* log(1 + exp(-target input)). */
#pragma once

#include "formulas/logistic.h"

FORMULA real soft_margin_term(const real *x, const real *parameter) {
  const real margin = x[0] * x[1];
  return unit_log1p(exp(-fabs(margin))) + fmax(-margin, (real)0);
}

FORMULA real soft_margin_derivative(int input, const real *x, const real *parameter) {
  const real slope = logistic_slope(x[0] * x[1], 0, 1);
  return input == 0 ? slope * x[1] : product(slope, x[0]);
}

LOSS(soft_margin) = {
    .loss = {.engine = GL_POINTWISE, .inputs = {INPUT(input), INPUT(target)}},
    .element = {.term = soft_margin_term, .derivative = soft_margin_derivative},
};
