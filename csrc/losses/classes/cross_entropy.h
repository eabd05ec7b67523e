/* The cross-entropy of softmax(input) against a class, with smoothing and a z-loss. */
#pragma once

#include "formulas/classes.h"
#include "formulas/cross_entropies.h"

FORMULA const real *cross_entropy_options(const row_state *row) { return row->parameter + 1; }

FORMULA real smoothing_unit(const row_state *row) {
  return cross_entropy_options(row)[SMOOTHING] * row->inverse_width;
}

FORMULA real label_mass(const row_state *row) {
  return (1 - cross_entropy_options(row)[SMOOTHING]) * row->weight;
}

FORMULA void cross_entropy_rebase(const row_state *row, const real *peak, real *sum) {
  raise_largest_logit(cross_entropy_options(row), peak[0] - row->peak[0], smoothing_unit(row), sum);
}

FORMULA void cross_entropy_accumulate(const real *x, place at, const row_state *row, real *sum) {
  const real gap = row->peak[0] - x[0];
  add_class(cross_entropy_options(row), gap, 1, smoothing_unit(row) * gap, sum);
}

/* `spread` is the mass that smoothing puts on all classes together. */
FORMULA double smoothed_term(const row_state *row, real spread, real *saved) {
  const real *option = cross_entropy_options(row);
  const real log_sum = log(row->sum[EXP_SUM]);
  const real smoothing =
      option[SMOOTHING] == 0 ? 0 : spread * log_sum + row->sum[GAP_SUM] * logit_unit(option);
  const real surprise = (row->peak[0] - row->picked) * logit_unit(option) + log_sum;
  return wide_product(label_mass(row), surprise) + (double)smoothing +
         close_softmax(option, row, label_mass(row) + spread, log_sum, saved);
}

FORMULA double cross_entropy_term(const row_state *row, real *saved) {
  return smoothed_term(row, smoothing_unit(row) * row->sum[SHARE_SUM], saved);
}

FORMULA real smoothed_slope(real logit, real share, place at, const row_state *row) {
  const real *option = cross_entropy_options(row), unit = logit_unit(option);
  const real spread = smoothing_unit(row) * unit * share;
  return softmax_slope(option, logit, at.is_label ? spread + label_mass(row) * unit : spread, row);
}

FORMULA real cross_entropy_derivative(int input, const real *x, place at, const row_state *row) {
  return smoothed_slope(x[0], 1, at, row);
}

FORMULA real cross_entropy_cap(real logit, place at, const row_state *row) {
  return squash(cross_entropy_options(row), logit);
}

FORMULA real cross_entropy_cap_slope(real seen, place at, const row_state *row) {
  return squash_slope(cross_entropy_options(row), seen);
}

PLANNING const char *special_cross_entropy(const double *parameter, bool weighted) {
  const double *option = parameter + 1;
  if (weighted && option[SMOOTHING] != 0)
    return option[SOFTCAP] != 0 ? "capped_weighted_smoothing" : "weighted_smoothing";
  return option[SOFTCAP] != 0 ? "capped_cross_entropy" : NULL;
}

PLANNING double cross_entropy_steepest(int input, const double *parameter) {
  return steepest_softmax(parameter + 1);
}

#define OF_CROSS_ENTROPY(weight)                                                 \
  .engine = GL_ROWS, .inputs = {INPUT(input), CLASS_OR_IGNORED(target), weight}, \
  .parameters = {ANY(ignore_index), OF_LOGITS}, .peaks = 1, .sums = 3, .saved = 2

LOSS(cross_entropy) = {
    .loss = {OF_CROSS_ENTROPY(LABEL_WEIGHT(weight)), .takes_images = true, .takes_heads = true,
             .softmax = GL_SURPRISE_OF_CLASS, .statistics_by = "capped_token_stats",
             .choose = special_cross_entropy, .steepest = cross_entropy_steepest},
    .row = {.peaks = largest_logit,
            .rebase = cross_entropy_rebase,
            .accumulate = cross_entropy_accumulate,
            .term = cross_entropy_term,
            .derivative = cross_entropy_derivative,
            .scale_slopes = scale_class_slopes},
};
