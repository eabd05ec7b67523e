/* A distance where the target is 1, and its shortfall from the margin where that is -1. Any other
 * target takes both. At the margin it is a clamp, as in torch. */
#pragma once

enum { HINGE_MARGIN };

FORMULA real hinge_embedding_term(const real *x, const real *parameter) {
  const real distance = x[0], label = x[1];
  const real push = label == 1 ? 0 : at_least(parameter[HINGE_MARGIN] - distance, 0);
  const real pull = label == -1 ? 0 : distance;
  return isnan(label) ? label : push + pull;
}

FORMULA real hinge_embedding_derivative(int input, const real *x, const real *parameter) {
  const real distance = x[0], label = x[1];
  const real push =
      label != 1 && clamp_passes(distance, parameter[HINGE_MARGIN], parameter) ? (real)-1 : 0;
  const real pull = label != -1 ? (real)1 : 0;
  return input == 0 ? push + pull : 0;
}

LOSS(hinge_embedding) = {
    .loss = {.engine = GL_POINTWISE,
             .inputs = {INPUT(input), INPUT(target)},
             .parameters = {ANY(margin)},
             .steepest = slope_of_one},
    .element = {.term = hinge_embedding_term, .derivative = hinge_embedding_derivative},
};
