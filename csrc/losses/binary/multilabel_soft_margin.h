/* The mean over a row of the cross-entropy of sigmoid(input), times a factor that is usually 1. */
#pragma once

#include "losses/binary/bce_with_logits.h"

enum { MEAN_FACTOR };

FORMULA void multilabel_soft_margin_accumulate(const real *x, place at, const row_state *row,
                                               real *sum) {
  sum[0] += x[2] * row->inverse_width * bce_with_logits_term(x, NULL);
}

FORMULA double multilabel_soft_margin_term(const row_state *row, real *saved) {
  return (double)(isinf(row->inverse_width) ? (real)NAN
                                            : row->parameter[MEAN_FACTOR] * row->sum[0]);
}

FORMULA real multilabel_soft_margin_derivative(int input, const real *x, place at,
                                               const row_state *row) {
  const real slope = input == 2 ? bce_with_logits_term(x, NULL)
                                : x[2] * bce_with_logits_derivative(input, x, NULL);
  return row->parameter[MEAN_FACTOR] * row->inverse_width * slope;
}

LOSS(multilabel_soft_margin) = {
    .loss = {.engine = GL_ROWS,
             .inputs = {INPUT(input), INPUT(target), ELEMENT_WEIGHT(weight)},
             .parameters = {ANY(factor)},
             .sums = 1,
             .sums_gradients = true},
    .row = {.accumulate = multilabel_soft_margin_accumulate,
            .term = multilabel_soft_margin_term,
            .derivative = multilabel_soft_margin_derivative},
};
