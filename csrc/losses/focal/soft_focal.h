/* The focal loss of softmax(input) against probabilities: the sum of each class's term, times its
 * target and its weight. A first pass finds the softmax. */
#pragma once

#include "formulas/cross_entropies.h"
#include "formulas/focusing.h"

enum { SOFT_GAMMA };
enum { SOFT_PEAK, LOG_SUM, SLOPE_SUM }; /* the saved numbers */

FORMULA void softmax_accumulate(const real *x, place at, const row_state *row, real *sum) {
  sum[0] += softmax_exp(x[0] - row->peak[0], 1);
}

FORMULA double softmax_term(const row_state *row, real *saved) {
  saved[SOFT_PEAK] = row->peak[0];
  saved[LOG_SUM] = log(row->sum[0]);
  return 0;
}

LOSS(softmax_of_input) = {
    .loss = {.engine = GL_ROWS, .inputs = {INPUT(input)}, .peaks = 1, .sums = 1, .saved = 2},
    .row = {.peaks = largest_logit,
            .rebase = rebase_exponentials,
            .accumulate = softmax_accumulate,
            .term = softmax_term},
};

typedef struct focal_class {
  real probability;
  real term, slope; /* for a mass of 1. The slope is by the class's surprise */
} focal_class;

FORMULA focal_class class_of(real logit, const row_state *row) {
  const real gamma = row->parameter[SOFT_GAMMA];
  const real surprise = row->saved[SOFT_PEAK] - logit + row->saved[LOG_SUM];
  const real probability = softmax_exp(-surprise, 1), near = -small_expm1(-surprise);
  const real miss = surprise < (real)0.25 ? near : 1 - probability;
  const focal_class found = {probability, focus_on(miss, gamma) * surprise,
                             focused_slope(probability, surprise, miss, gamma)};
  return found;
}

FORMULA void soft_focal_accumulate(const real *x, place at, const row_state *row, real *sum) {
  const focal_class own = class_of(x[0], row);
  const real mass = product(x[1], x[2]);
  sum[0] += product(mass, own.term);
  sum[1] += mass * own.slope;
}

FORMULA double soft_focal_term(const row_state *row, real *saved) {
  saved[SOFT_PEAK] = row->saved[SOFT_PEAK];
  saved[LOG_SUM] = row->saved[LOG_SUM];
  saved[SLOPE_SUM] = row->sum[1];
  return (double)row->sum[0];
}

FORMULA real soft_focal_derivative(int input, const real *x, place at, const row_state *row) {
  const focal_class own = class_of(x[0], row);
  if (input > 0) return product(x[3 - input], own.term);
  return own.probability * row->saved[SLOPE_SUM] - product(x[1], x[2]) * own.slope;
}

LOSS(soft_focal) = {
    .loss = {.engine = GL_ROWS,
             .inputs = {INPUT(input), INPUT(target), ELEMENT_WEIGHT(weight)},
             .parameters = {FROM_ZERO(gamma)},
             .sums = 2,
             .saved = 3},
    .row = {.first_pass = &softmax_of_input,
            .accumulate = soft_focal_accumulate,
            .term = soft_focal_term,
            .derivative = soft_focal_derivative},
};
