/* log(1 + exp(-target input)). */
#pragma once

FORMULA real soft_margin_term(const real *x, const real *parameter) {
  const real margin = x[0] * x[1];
  return unit_log1p(exp(-fabs(margin))) + fmax(-margin, (real)0);
}

/* The inputs' signs stand for the margin's, for which a step has no registers left. */
FORMULA real soft_margin_derivative(int input, const real *x, const real *parameter) {
  const real odds = exp(-fabs(x[0] * x[1])), wrong = (x[0] > 0) == (x[1] > 0) ? odds : 1;
  const real slope = -wrong * reciprocal(1 + odds);
  return input == 0 ? slope * x[1] : product(slope, x[0]);
}

LOSS(soft_margin) = {
    .loss = {.engine = GL_POINTWISE, .inputs = {INPUT(input), INPUT(target)}},
    .element = {.term = soft_margin_term, .derivative = soft_margin_derivative},
};
