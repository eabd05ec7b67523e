/* What one shard of the classes adds to a cross-entropy; gpuloss.h describes the outputs. It saves
 * the peak, and 1 / the sum of the exponentials. */
#pragma once

#include "losses/classes/cross_entropy.h"

FORMULA void shard_sums_rebase(const row_state *row, const real *peak, real *sum) {
  raise_largest_logit(cross_entropy_options(row), peak[0] - row->peak[0], 1, sum);
}

FORMULA void shard_sums_accumulate(const real *x, place at, const row_state *row, real *sum) {
  const real gap = row->peak[0] - x[0];
  add_class(cross_entropy_options(row), gap, x[1], x[1] * (x[1] == 0 ? 0 : gap), sum);
}

/* Unlike a whole row, a shard may hold nothing but -inf. */
FORMULA double shard_sums_term(const row_state *row, real *saved) {
  const real unit = logit_unit(cross_entropy_options(row)), exp_sum = row->sum[EXP_SUM];
  saved[0] = row->peak[0];
  saved[1] = exp_sum == 0 ? 0 : 1 / exp_sum;
  saved[2] = log(exp_sum);
  saved[3] = row->sum[GAP_SUM] * unit;
  saved[4] = row->sum[SHARE_SUM];
  saved[5] = row->peak[0];
  return (double)((row->peak[0] - row->picked) * unit);
}

FORMULA real shard_sums_derivative(int input, const real *x, place at, const row_state *row) {
  const real *upstream = row->upstream, unit = logit_unit(cross_entropy_options(row));
  const real gap = row->saved[0] - x[0];
  if (input == 1) return product(upstream[2], gap * unit) + upstream[3];
  const real mass = upstream[2] * unit * x[1] + (at.is_label ? upstream[0] * unit : 0);
  return softmax_exp(-gap, unit) * (row->saved[1] * upstream[1] * unit) - mass;
}

PLANNING const char *special_shard_sums(const double *parameter, bool weighted) {
  return parameter[1 + SOFTCAP] != 0 ? "capped_shard_sums" : NULL;
}

#define OF_SHARD_SUMS                                                                   \
  .engine = GL_ROWS, .inputs = {INPUT(input), INPUT(masses), CLASS_OR_IGNORED(target)}, \
  .parameters = {ANY(ignore_index), OF_LOGITS},                                         \
  .outputs = {"gap", "log_sum", "gap_sum", "mass", "peak"}, .peaks = 1, .sums = 3, .saved = 2

LOSS(shard_sums) = {
    .loss = {OF_SHARD_SUMS, .takes_heads = true, .choose = special_shard_sums},
    .row = {.peaks = largest_logit,
            .rebase = shard_sums_rebase,
            .accumulate = shard_sums_accumulate,
            .term = shard_sums_term,
            .derivative = shard_sums_derivative},
};
