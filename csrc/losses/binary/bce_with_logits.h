/* The cross-entropy of sigmoid(input). */
#pragma once

#include "formulas/logistic.h"

FORMULA real bce_with_logits_term(const real *x, const real *parameter) {
  return logistic_loss(x[0], 1 - x[1], x[1]);
}

FORMULA real bce_with_logits_derivative(int input, const real *x, const real *parameter) {
  return input == 0 ? logistic_slope(x[0], 1 - x[1], x[1]) : -x[0];
}

LOSS(bce_with_logits) = {
    .loss = {.engine = GL_POINTWISE, .inputs = {INPUT(input), INPUT(target), TERM_WEIGHT(weight)}},
    .element = {.term = bce_with_logits_term, .derivative = bce_with_logits_derivative},
};
