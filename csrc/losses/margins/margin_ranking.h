/* max(0, margin - target (input1 - input2)). At the margin it is a clamp, as in torch. */
#pragma once

enum { RANKING_MARGIN };

FORMULA real ranking_shortfall(const real *x, const real *parameter) {
  return parameter[RANKING_MARGIN] - x[2] * (x[0] - x[1]);
}

FORMULA real margin_ranking_term(const real *x, const real *parameter) {
  return at_least(ranking_shortfall(x, parameter), 0);
}

FORMULA real margin_ranking_derivative(int input, const real *x, const real *parameter) {
  const real slope = input == 0 ? -x[2] : input == 1 ? x[2] : x[1] - x[0];
  return clamp_passes(0, ranking_shortfall(x, parameter), parameter) || isnan(slope) ? slope : 0;
}

LOSS(margin_ranking) = {
    .loss = {.engine = GL_POINTWISE,
             .inputs = {INPUT(input1), INPUT(input2), INPUT(target)},
             .parameters = {ANY(margin)}},
    .element = {.term = margin_ranking_term, .derivative = margin_ranking_derivative},
};
