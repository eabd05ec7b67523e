/* Statistics of softmax(logits scale). With gap = peak - logit and share = exp(-gap scale), the
 * sums are of the share and of gap share. It saves the peak, 1 / the first sum, and the mean gap.
 */
#pragma once

enum { IGNORE_INDEX, SCALE };

/* Past this the share is 0, which must cancel an infinite gap. */
FORMULA real finite_gap(real gap, const row_state *row) {
  return fmin(gap, 1000 * reciprocal(row->parameter[SCALE]));
}

/* A NaN counts as the largest, as in torch's argmax. */
FORMULA void token_stats_peaks(const real *x, const row_state *row, real *peak) {
  peak[0] = fmin(x[0], (real)INFINITY);
}

FORMULA void token_stats_rebase(const row_state *row, const real *peak, real *sum) {
  const real rise = peak[0] - row->peak[0], decay = softmax_exp(-rise, row->parameter[SCALE]);
  sum[1] = (sum[1] + finite_gap(rise, row) * sum[0]) * decay;
  sum[0] *= decay;
}

FORMULA void token_stats_accumulate(const real *x, place at, const row_state *row, real *sum) {
  const real gap = row->peak[0] - x[0], share = softmax_exp(-gap, row->parameter[SCALE]);
  sum[0] += share;
  sum[1] += share * finite_gap(gap, row);
}

FORMULA double token_stats_term(const row_state *row, real *saved) {
  const real log_sum = log(row->sum[0]), scale = row->parameter[SCALE];
  saved[0] = row->peak[0];
  saved[1] = 1 / row->sum[0];
  saved[2] = row->sum[1] * saved[1];
  saved[3] = log_sum + saved[2] * scale;
  saved[4] = row->peak[0] * scale + log_sum;
  return (double)((row->picked - row->peak[0]) * scale - log_sum);
}

FORMULA real token_stats_derivative(int input, const real *x, place at, const row_state *row) {
  const real *upstream = row->upstream, scale = row->parameter[SCALE], gap = row->saved[0] - x[0];
  const real pull =
      upstream[1] * scale * (finite_gap(gap, row) - row->saved[2]) + (upstream[2] - upstream[0]);
  return softmax_exp(-gap, scale) * (row->saved[1] * scale) * pull +
         (at.is_label ? upstream[0] * scale : 0);
}

LOSS(token_stats) = {
    .loss = {.engine = GL_ROWS,
             .inputs = {INPUT(logits), CLASS_OR_IGNORED(target)},
             .parameters = {ANY(ignore_index), FACTOR(scale)},
             .outputs = {"log_prob", "entropy", "logsumexp", "argmax"},
             .peaks = 1,
             .sums = 2,
             .saved = 3,
             .locates = true,
             .takes_heads = true},
    .row = {.peaks = token_stats_peaks,
            .rebase = token_stats_rebase,
            .accumulate = token_stats_accumulate,
            .term = token_stats_term,
            .derivative = token_stats_derivative},
};
