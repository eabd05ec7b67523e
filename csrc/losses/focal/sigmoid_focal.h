/* The logistic loss, times miss^gamma and its target's factor. The miss is the probability that
 * sigmoid(logit) disagrees with the target. */
#pragma once

#include "formulas/hard_focal.h"
#include "formulas/logistic.h"

typedef struct focal_parts {
  real odds, likelier; /* exp(-|logit|), and the likelier side's probability */
  real miss, focus, factor;
} focal_parts;

FORMULA focal_parts parts_of(real logit, real target, const real *parameter) {
  const real odds = exp(-fabs(logit)), likelier = reciprocal(1 + odds), no = 1 - target;
  const real wrong = logit > 0 ? no : target, right = logit > 0 ? target : no;
  const real miss = (wrong + right * odds) * likelier;
  const real factor = parameter[POSITIVE_FACTOR] * target + parameter[NEGATIVE_FACTOR] * no;
  const focal_parts parts = {odds, likelier, miss, focus_on(fabs(miss), parameter[GAMMA]), factor};
  return parts;
}

FORMULA real sigmoid_focal_term(const real *x, const real *parameter) {
  const focal_parts parts = parts_of(x[0], x[1], parameter);
  return product(parts.factor * parts.focus, logistic_loss(x[0], 1 - x[1], x[1]));
}

/* It takes the focus's slope relative to the focus, which is finite for any gamma. */
FORMULA real sigmoid_focal_derivative(int input, const real *x, const real *parameter) {
  const focal_parts parts = parts_of(x[0], x[1], parameter);
  const real loss = logistic_loss(x[0], 1 - x[1], x[1]);
  const real pull = product(parameter[GAMMA], loss_per_miss(loss, parts.miss));
  if (input == 0) {
    const real by_logit = (1 - 2 * x[1]) * parts.odds * parts.likelier * parts.likelier;
    return parts.factor * parts.focus *
           (logistic_slope(x[0], 1 - x[1], x[1]) + product(by_logit, pull));
  }
  const real by_target = copysign((1 - parts.odds) * parts.likelier, -x[0]);
  const real tilt = parameter[POSITIVE_FACTOR] - parameter[NEGATIVE_FACTOR];
  const real focus = lasting_focus(parts.focus, parts.miss, x[0], parameter[GAMMA]);
  return product(focus, product(tilt, loss) + product(parts.factor, by_target * pull - x[0]));
}

LOSS(sigmoid_focal) = {
    .loss = {.engine = GL_POINTWISE,
             .inputs = {INPUT(inputs), INPUT(targets)},
             .parameters = {OF_SIGMOID_FOCAL}},
    .element = {.term = sigmoid_focal_term, .derivative = sigmoid_focal_derivative},
};
