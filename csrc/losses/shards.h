/* What one shard of the classes adds to a cross-entropy; gpuloss.h lists the outputs. x: logit,
 * mass. parameter: as for cross_entropy. saved: the peak, 1 / the sum of the exponentials. */

#define shard_sums_options cross_entropy_options
#define shard_sums_peaks cross_entropy_peaks

FORMULA void shard_sums_rebase(const row_state *row, const real *peak, real *sum) {
  raise_largest_logit(shard_sums_options(row), peak[0] - row->peak[0], 1, sum);
}

FORMULA void shard_sums_accumulate(const real *x, bool at_label, const row_state *row, real *sum) {
  const real gap = row->peak[0] - x[0];
  add_class(shard_sums_options(row), gap, x[1], x[1] * (x[1] == 0 ? 0 : gap), sum);
}

/* Unlike a whole row, a shard may hold nothing but -inf. */
FORMULA double shard_sums_term(const row_state *row, real *saved) {
  const real unit = logit_unit(shard_sums_options(row)), exp_sum = row->sum[EXP_SUM];
  saved[0] = row->peak[0];
  saved[1] = exp_sum == 0 ? 0 : 1 / exp_sum;
  saved[2] = log(exp_sum);
  saved[3] = row->sum[GAP_SUM] * unit;
  saved[4] = row->sum[SHARE_SUM];
  saved[5] = row->peak[0];
  return (double)((row->peak[0] - row->picked) * unit);
}

FORMULA real shard_sums_derivative(int input, const real *x, bool at_label, const row_state *row) {
  const real *upstream = row->upstream, unit = logit_unit(shard_sums_options(row));
  const real gap = row->saved[0] - x[0];
  if (input == 1) return product(upstream[2], gap * unit) + upstream[3];
  const real mass = upstream[2] * unit * x[1] + (at_label ? upstream[0] * unit : 0);
  return softmax_exp(-gap, unit) * (row->saved[1] * upstream[1] * unit) - mass;
}

CAPPED(shard_sums, 2)
