/* Cross-entropy with both smoothing and class weights, which then need reading. The shares hold the
 * smoothing's unit, since the weights' own sum may overflow. */
#pragma once

#include "losses/classes/cross_entropy.h"

FORMULA void weighted_smoothing_rebase(const row_state *row, const real *peak, real *sum) {
  raise_largest_logit(cross_entropy_options(row), peak[0] - row->peak[0], 1, sum);
}

FORMULA void weighted_smoothing_accumulate(const real *x, place at, const row_state *row,
                                           real *sum) {
  const real gap = row->peak[0] - x[0], mass = smoothing_unit(row) * x[1];
  add_class(cross_entropy_options(row), gap, mass, mass * (x[1] == 0 ? 0 : gap), sum);
}

FORMULA double weighted_smoothing_term(const row_state *row, real *saved) {
  return smoothed_term(row, row->sum[SHARE_SUM], saved);
}

FORMULA real weighted_smoothing_derivative(int input, const real *x, place at,
                                           const row_state *row) {
  return smoothed_slope(x[0], x[1], at, row);
}

LOSS(weighted_smoothing) = {
    .loss = {OF_CROSS_ENTROPY(CLASS_WEIGHT(weight)), .takes_images = true, .is_internal = true},
    .row = {.peaks = largest_logit,
            .rebase = weighted_smoothing_rebase,
            .accumulate = weighted_smoothing_accumulate,
            .term = weighted_smoothing_term,
            .derivative = weighted_smoothing_derivative,
            .scale_slopes = scale_class_slopes},
};
