/* The triplet loss for p = 2. It saves each slope over its distance. */
#pragma once

#include "formulas/triplets.h"

FORMULA void euclidean_triplet_rebase(const row_state *row, const real *peak, real *sum) {
  for (int pair = 0; pair < 3; pair++) {
    const real factor = rescaling(row->peak[pair], peak[pair]);
    sum[pair] = sum[pair] * factor * factor;
  }
}

FORMULA void euclidean_triplet_accumulate(const real *x, place at, const row_state *row,
                                          real *sum) {
  for (int pair = 0; pair < 3; pair++) {
    const real gap = triplet_gap(pair, x, row) * binary_scale(row->peak[pair]);
    sum[pair] += gap * gap;
  }
}

FORMULA double euclidean_triplet_term(const row_state *row, real *saved) {
  double distance[3];
  for (int pair = 0; pair < 3; pair++)
    distance[pair] = sqrt(row->wide_sum[pair]) * (double)reciprocal(binary_scale(row->peak[pair]));
  const real term = triplet_hinge(distance, row, saved);
  for (int pair = 0; pair < 3; pair++) {
    const bool flat = saved[pair] == 0 || distance[pair] < (double)REAL_MIN;
    saved[pair] = flat ? 0 : (real)((double)saved[pair] / distance[pair]);
  }
  return (double)term;
}

FORMULA real euclidean_triplet_derivative(int input, const real *x, place at,
                                          const row_state *row) {
  real by_gap[3];
  for (int pair = 0; pair < 3; pair++)
    by_gap[pair] = row->saved[pair] == 0 ? 0 : row->saved[pair] * triplet_gap(pair, x, row);
  return triplet_chain(input, by_gap);
}

LOSS(euclidean_triplet) = {
    .loss = {OF_TRIPLETS, .peaks = 3, .sums = 3, .saved = 6, .cancels = true, .is_internal = true},
    .row = {.peaks = largest_gaps,
            .rebase = euclidean_triplet_rebase,
            .accumulate = euclidean_triplet_accumulate,
            .term = euclidean_triplet_term,
            .derivative = euclidean_triplet_derivative},
};
