/* max(0, 1 - a listed class's score + an unlisted one's), which is flat at the margin. */
#pragma once

FORMULA real multilabel_margin_term(const real *x, const real *parameter) {
  return parameter[0] * at_least(1 - x[1] + x[0], 0);
}

FORMULA real multilabel_margin_derivative(int input, const real *x, const real *parameter) {
  return 1 - x[1] + x[0] > 0 ? parameter[0] : 0;
}

LOSS(multilabel_margin) = {
    .loss = {.engine = GL_LISTS, .inputs = {INPUT(input), CLASS_LIST(target)}},
    .element = {.term = multilabel_margin_term, .derivative = multilabel_margin_derivative},
};
