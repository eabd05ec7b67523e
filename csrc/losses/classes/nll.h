/* Minus the label's log-probability, times its weight. */
#pragma once

#include "formulas/classes.h"

FORMULA double nll_term(const row_state *row, real *saved) {
  return wide_product(row->weight, -row->picked);
}

FORMULA real nll_derivative(int input, const real *x, place at, const row_state *row) {
  return at.is_label ? -row->weight : 0;
}

LOSS(nll) = {
    .loss = {.engine = GL_ROWS,
             .inputs = {INPUT(input), CLASS_OR_IGNORED(target), LABEL_WEIGHT(weight)},
             .parameters = {ANY(ignore_index)},
             .steepest = slope_of_one},
    .row = {.term = nll_term, .derivative = nll_derivative, .scale_slopes = scale_class_slopes},
};
