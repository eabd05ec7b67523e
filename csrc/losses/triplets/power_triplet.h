/* The triplet loss for a p between 1 and 32 without swap, which needs two sums and no special case.
 */
#pragma once

#include "losses/triplets/triplet_margin.h"

FORMULA void power_triplet_rebase(const row_state *row, const real *peak, real *sum) {
  for (int pair = 0; pair < 2; pair++)
    sum[pair] *= rough_pow(rescaling(row->peak[pair], peak[pair]), row->parameter[NORM]);
}

FORMULA void power_triplet_accumulate(const real *x, place at, const row_state *row, real *sum) {
  for (int pair = 0; pair < 2; pair++) {
    const real scale = binary_scale(row->peak[pair]);
    sum[pair] += rough_pow(fabs(triplet_gap(pair, x, row)) * scale, row->parameter[NORM]);
  }
}

FORMULA double power_triplet_term(const row_state *row, real *saved) {
  return term_of_norms(false, row, saved);
}

FORMULA real power_triplet_derivative(int input, const real *x, place at, const row_state *row) {
  real by_gap[3] = {0, 0, 0};
  for (int pair = 0; pair < 2; pair++) {
    const real gap = triplet_gap(pair, x, row);
    const real power =
        rough_pow(fabs(gap) * reciprocal(row->saved[3 + pair]), row->parameter[NORM] - 1);
    by_gap[pair] = product(row->saved[pair], copysign(power, gap));
  }
  return triplet_chain(input, by_gap);
}

LOSS(power_triplet) = {
    .loss = {OF_TRIPLETS, .peaks = 2, .sums = 2, .saved = 6, .cancels = true, .is_internal = true},
    .row = {.peaks = largest_gaps,
            .rebase = power_triplet_rebase,
            .accumulate = power_triplet_accumulate,
            .term = power_triplet_term,
            .derivative = power_triplet_derivative},
};
