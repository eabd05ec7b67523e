/* The cross-entropy of softmax(input) against probabilities. It saves what close_softmax does, then
 * the logarithm of the sum. */
#pragma once

#include "formulas/cross_entropies.h"

FORMULA real smoothed_probability(const real *x, const row_state *row) {
  return x[1] * (1 - row->parameter[SMOOTHING]) + row->parameter[SMOOTHING] * row->inverse_width;
}

/* An infinite weight may belong to a class that never occurs. */
FORMULA real class_mass(const real *x, const row_state *row) {
  const real probability = smoothed_probability(x, row);
  return probability * (probability == 0 && isinf(x[2]) ? 0 : x[2]);
}

FORMULA void soft_cross_entropy_rebase(const row_state *row, const real *peak, real *sum) {
  raise_largest_logit(row->parameter, peak[0] - row->peak[0], 1, sum);
}

FORMULA void soft_cross_entropy_accumulate(const real *x, place at, const row_state *row,
                                           real *sum) {
  const real gap = row->peak[0] - x[0], mass = class_mass(x, row);
  add_class(row->parameter, gap, mass, mass * (mass == 0 ? 0 : gap), sum);
}

FORMULA double soft_cross_entropy_term(const row_state *row, real *saved) {
  const real *option = row->parameter, mass = row->sum[SHARE_SUM];
  saved[2] = log(row->sum[EXP_SUM]);
  return (double)(product(mass, saved[2]) + row->sum[GAP_SUM] * logit_unit(option)) +
         close_softmax(option, row, mass, saved[2], saved);
}

FORMULA real soft_cross_entropy_derivative(int input, const real *x, place at,
                                           const row_state *row) {
  const real *option = row->parameter, unit = logit_unit(option);
  if (input == 0) return softmax_slope(option, x[0], class_mass(x, row) * unit, row);
  return product(input == 1 ? x[2] * (1 - option[SMOOTHING]) : smoothed_probability(x, row),
                 (row->saved[0] - x[0]) * unit + row->saved[2]);
}

PLANNING const char *special_soft_cross_entropy(const double *parameter, bool weighted) {
  return parameter[SOFTCAP] != 0 ? "capped_soft_cross_entropy" : NULL;
}

#define OF_SOFT_CROSS_ENTROPY                                                         \
  .engine = GL_ROWS, .inputs = {INPUT(input), INPUT(target), ELEMENT_WEIGHT(weight)}, \
  .parameters = {OF_LOGITS}, .peaks = 1, .sums = 3, .saved = 3

LOSS(soft_cross_entropy) = {
    .loss = {OF_SOFT_CROSS_ENTROPY, .takes_images = true, .takes_heads = true,
             .choose = special_soft_cross_entropy},
    .row = {.peaks = largest_logit,
            .rebase = soft_cross_entropy_rebase,
            .accumulate = soft_cross_entropy_accumulate,
            .term = soft_cross_entropy_term,
            .derivative = soft_cross_entropy_derivative},
};
