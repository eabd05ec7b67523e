/* Cross-entropy's term against a class, times (1 - its probability)^gamma. The class's own
 * exponential stays out of the sum, or a confident row would lose its digits. */
#pragma once

#include "formulas/classes.h"
#include "formulas/cross_entropies.h"
#include "formulas/focusing.h"

enum { IGNORE_INDEX, CLASS_GAMMA };
enum { PEAK, BY_EXPONENTIAL, BY_CLASS }; /* the saved numbers */

FORMULA void focal_accumulate(const real *x, place at, const row_state *row, real *sum) {
  sum[0] += at.is_label ? 0 : softmax_exp(x[0] - row->peak[0], 1);
}

FORMULA double focal_term(const row_state *row, real *saved) {
  const real gamma = row->parameter[CLASS_GAMMA], gap = row->peak[0] - row->picked;
  const real own = softmax_exp(-gap, 1), inverse = 1 / (own + row->sum[0]);
  const real miss = row->sum[0] * inverse, surprise = gap + log1p(own - 1 + row->sum[0]);
  const real slope = row->weight * focused_slope(own * inverse, surprise, miss, gamma);
  saved[PEAK] = row->peak[0];
  saved[BY_EXPONENTIAL] = slope * inverse;
  saved[BY_CLASS] = -slope * miss;
  return wide_product(row->weight, focus_on(miss, gamma) * surprise);
}

FORMULA real focal_derivative(int input, const real *x, place at, const row_state *row) {
  const real by_other = softmax_exp(x[0] - row->saved[PEAK], 1) * row->saved[BY_EXPONENTIAL];
  return at.is_label ? row->saved[BY_CLASS] : by_other;
}

FORMULA void scale_focal_slopes(row_state *row, real factor) {
  row->saved[BY_EXPONENTIAL] *= factor;
  row->saved[BY_CLASS] *= factor;
}

LOSS(focal) = {
    .loss = {.engine = GL_ROWS,
             .inputs = {INPUT(input), CLASS_OR_IGNORED(target), LABEL_WEIGHT(weight)},
             .parameters = {ANY(ignore_index), FROM_ZERO(gamma)},
             .peaks = 1,
             .sums = 1,
             .saved = 3},
    .row = {.peaks = largest_logit,
            .rebase = rebase_exponentials,
            .accumulate = focal_accumulate,
            .term = focal_term,
            .derivative = focal_derivative,
            .scale_slopes = scale_focal_slopes},
};
