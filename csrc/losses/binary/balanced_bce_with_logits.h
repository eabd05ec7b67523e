/* The cross-entropy of sigmoid(input), with a weight on the positive class. */
#pragma once

#include "formulas/logistic.h"

FORMULA real balanced_bce_with_logits_term(const real *x, const real *parameter) {
  return logistic_loss(x[0], 1 - x[1], product(x[1], x[2]));
}

FORMULA real balanced_bce_with_logits_derivative(int input, const real *x, const real *parameter) {
  if (input == 0) return logistic_slope(x[0], 1 - x[1], product(x[1], x[2]));
  return input == 1 ? logistic_loss(x[0], -1, x[2]) : logistic_loss(x[0], 0, x[1]);
}

LOSS(balanced_bce_with_logits) = {
    .loss = {.engine = GL_POINTWISE,
             .inputs = {INPUT(input), INPUT(target), INPUT(pos_weight), TERM_WEIGHT(weight)}},
    .element = {.term = balanced_bce_with_logits_term,
                .derivative = balanced_bce_with_logits_derivative},
};
