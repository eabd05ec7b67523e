/* The triplet loss for p = 2, over two distances or, with swap, three. It saves each slope over its
 * distance. */
#pragma once

#include "formulas/triplets.h"

FORMULA void rebase_squares(int pairs, const row_state *row, const real *peak, real *sum) {
  for (int pair = 0; pair < pairs; pair++) {
    const real factor = rescaling(row->peak[pair], peak[pair]);
    sum[pair] = sum[pair] * factor * factor;
  }
}

FORMULA void add_squares(int pairs, const real *x, const row_state *row, real *sum) {
  for (int pair = 0; pair < pairs; pair++) {
    const real gap = triplet_gap(pair, x, row) * binary_scale(row->peak[pair]);
    sum[pair] += gap * gap;
  }
}

FORMULA double term_of_squares(int pairs, const row_state *row, real *saved) {
  double distance[3] = {0, 0, 0};
  real inverse[3];
  for (int pair = 0; pair < pairs; pair++) {
    const double root = sqrt(row->wide_sum[pair]);
    const real scale = binary_scale(row->peak[pair]);
    distance[pair] = root * (double)reciprocal(scale);
    inverse[pair] = reciprocal((real)root) * scale;
  }
  const real term = triplet_hinge(distance, pairs == 3, row, saved);
  for (int pair = 0; pair < pairs; pair++) {
    const bool flat = (saved[pair] == 0) | (distance[pair] < (double)REAL_MIN);
    saved[pair] = flat ? 0 : saved[pair] * inverse[pair];
  }
  return (double)term;
}

FORMULA real slope_of_squares(int pairs, int input, const real *x, const row_state *row) {
  real by_gap[3] = {0, 0, 0};
  for (int pair = 0; pair < pairs; pair++) {
    const real slope = row->saved[pair] * triplet_gap(pair, x, row);
    by_gap[pair] = row->saved[pair] == 0 ? 0 : slope;
  }
  return triplet_chain(input, by_gap);
}

#define EUCLIDEAN_TRIPLET(name, pairs)                                                       \
  FORMULA void name##_rebase(const row_state *row, const real *peak, real *sum) {            \
    rebase_squares(pairs, row, peak, sum);                                                   \
  }                                                                                          \
  FORMULA void name##_accumulate(const real *x, place at, const row_state *row, real *sum) { \
    add_squares(pairs, x, row, sum);                                                         \
  }                                                                                          \
  FORMULA double name##_term(const row_state *row, real *saved) {                            \
    return term_of_squares(pairs, row, saved);                                               \
  }                                                                                          \
  FORMULA real name##_derivative(int input, const real *x, place at, const row_state *row) { \
    return slope_of_squares(pairs, input, x, row);                                           \
  }                                                                                          \
  LOSS(name) = {.loss = {OF_TRIPLETS, .peaks = (pairs), .sums = (pairs), .saved = 6,         \
                         .cancels = true, .is_internal = true},                              \
                .row = {.peaks = largest_gaps,                                               \
                        .rebase = name##_rebase,                                             \
                        .accumulate = name##_accumulate,                                     \
                        .term = name##_term,                                                 \
                        .derivative = name##_derivative}}
