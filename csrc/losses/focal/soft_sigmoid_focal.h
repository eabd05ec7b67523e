/* The sigmoid focal loss with two other misses, which differ from its own only for a soft target.
 * They are 1 - exp(-the logistic loss), and if `signed`, sigmoid(logit (1 - 2 target)). */
#pragma once

#include "formulas/hard_focal.h"
#include "formulas/logistic.h"

enum { IS_SIGNED = NEGATIVE_FACTOR + 1 };

typedef struct soft_parts {
  real loss, hit, miss, focus, factor;
} soft_parts;

FORMULA soft_parts soft_parts_of(real logit, real target, const real *parameter) {
  const real loss = logistic_loss(logit, 1 - target, target);
  const real against = product(1 - 2 * target, logit);
  const bool is_signed = parameter[IS_SIGNED] != 0;
  const real odds = exp(is_signed ? -fabs(against) : -loss), likelier = reciprocal(1 + odds);
  const real hit = is_signed ? (against > 0 ? odds : 1) * likelier : odds;
  const real unsigned_miss = fabs(loss) < (real)0.25 ? -small_expm1(-loss) : 1 - odds;
  const real miss = is_signed ? (against > 0 ? 1 : odds) * likelier : unsigned_miss;
  const real factor =
      parameter[POSITIVE_FACTOR] * target + parameter[NEGATIVE_FACTOR] * (1 - target);
  const soft_parts parts = {loss, hit, miss, focus_on(fabs(miss), parameter[GAMMA]), factor};
  return parts;
}

FORMULA real soft_sigmoid_focal_term(const real *x, const real *parameter) {
  const soft_parts parts = soft_parts_of(x[0], x[1], parameter);
  return product(parts.factor * parts.focus, parts.loss);
}

/* `pull` is the loss times the derivative of the miss's logarithm. */
FORMULA real soft_sigmoid_focal_derivative(int input, const real *x, const real *parameter) {
  const soft_parts parts = soft_parts_of(x[0], x[1], parameter);
  const real slope = input == 0 ? logistic_slope(x[0], 1 - x[1], x[1]) : -x[0];
  const real pull =
      parameter[IS_SIGNED] != 0
          ? product(parts.hit, product(parts.loss, input == 0 ? 1 - 2 * x[1] : -2 * x[0]))
          : product(parts.hit, slope * loss_per_miss(parts.loss, parts.miss));
  const real tilt = input == 0 ? 0 : parameter[POSITIVE_FACTOR] - parameter[NEGATIVE_FACTOR];
  const real focus =
      input == 0 ? parts.focus : lasting_focus(parts.focus, parts.miss, x[0], parameter[GAMMA]);
  return product(focus, product(tilt, parts.loss) +
                            product(parts.factor, slope + product(parameter[GAMMA], pull)));
}

LOSS(soft_sigmoid_focal) = {
    .loss = {.engine = GL_POINTWISE,
             .inputs = {INPUT(inputs), INPUT(targets), TERM_WEIGHT(weight)},
             .parameters = {OF_SIGMOID_FOCAL, FLAG(signed)}},
    .element = {.term = soft_sigmoid_focal_term, .derivative = soft_sigmoid_focal_derivative},
};
