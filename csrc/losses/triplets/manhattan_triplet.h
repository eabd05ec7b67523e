/* The triplet loss for p = 1. It saves the slopes. */
#pragma once

#include "formulas/triplets.h"

FORMULA void manhattan_triplet_accumulate(const real *x, place at, const row_state *row,
                                          real *sum) {
  /* Scaled down, so that 2^32 of the largest gaps add up to a finite number. */
  for (int pair = 0; pair < 3; pair++) sum[pair] += fabs(triplet_gap(pair, x, row)) * (real)0x1p-32;
}

FORMULA double manhattan_triplet_term(const row_state *row, real *saved) {
  double distance[3];
  for (int pair = 0; pair < 3; pair++) distance[pair] = row->wide_sum[pair] * 0x1p32;
  return (double)triplet_hinge(distance, triplet_swaps(row), row, saved);
}

FORMULA real manhattan_triplet_derivative(int input, const real *x, place at,
                                          const row_state *row) {
  real by_gap[3];
  for (int pair = 0; pair < 3; pair++)
    by_gap[pair] = row->saved[pair] * sign_of(triplet_gap(pair, x, row));
  return triplet_chain(input, by_gap);
}

LOSS(manhattan_triplet) = {
    .loss = {OF_TRIPLETS, .sums = 3, .saved = 6, .cancels = true, .is_internal = true},
    .row = {.accumulate = manhattan_triplet_accumulate,
            .term = manhattan_triplet_term,
            .derivative = manhattan_triplet_derivative},
};
