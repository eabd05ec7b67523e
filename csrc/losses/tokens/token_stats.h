/* Statistics of softmax(logits unit). With gap = peak - logit and share = exp(-gap unit), the sums
 * are of the share and of gap share. The class's own stays out of them until the end,
 * or a confident token would lose its digits. */
#pragma once

enum { IGNORE_INDEX, SCALE, CAP };
enum { PEAK, INVERSE_SUM, MEAN_GAP, OTHERS, ENTROPY, LOGSUMEXP }; /* it saves the first four */

/* Under a softcap, x[0] is the tanh. */
FORMULA real unit_of(const row_state *row) {
  return row->parameter[CAP] != 0 ? row->parameter[CAP] : row->parameter[SCALE];
}

/* Past this the share is 0, which must cancel an infinite gap. */
FORMULA real finite_gap(real gap, const row_state *row) {
  return fmin(gap, 1000 * reciprocal(unit_of(row)));
}

/* A NaN counts as the largest, as in torch's argmax. */
FORMULA void token_stats_peaks(const real *x, const row_state *row, real *peak) {
  peak[0] = fmin(x[0], (real)INFINITY);
}

FORMULA void token_stats_rebase(const row_state *row, const real *peak, real *sum) {
  const real rise = peak[0] - row->peak[0], decay = softmax_exp(-rise, unit_of(row));
  sum[1] = (sum[1] + finite_gap(rise, row) * sum[0]) * decay;
  sum[0] *= decay;
}

FORMULA void token_stats_accumulate(const real *x, place at, const row_state *row, real *sum) {
  const real gap = row->peak[0] - x[0], share = at.is_label ? 0 : softmax_exp(-gap, unit_of(row));
  sum[0] += share;
  sum[1] += share * finite_gap(gap, row);
}

FORMULA double token_stats_term(const row_state *row, real *saved) {
  const real unit = unit_of(row), gap = row->peak[0] - row->picked, own = softmax_exp(-gap, unit);
  const real log_sum = log1p(own - 1 + row->sum[0]);
  saved[PEAK] = row->peak[0];
  saved[INVERSE_SUM] = 1 / (own + row->sum[0]);
  saved[MEAN_GAP] = (row->sum[1] + own * finite_gap(gap, row)) * saved[INVERSE_SUM];
  saved[OTHERS] = row->sum[0] * saved[INVERSE_SUM];
  saved[ENTROPY] = log_sum + saved[MEAN_GAP] * unit;
  saved[LOGSUMEXP] = row->peak[0] * unit + log_sum;
  return (double)(-gap * unit - log_sum);
}

FORMULA real token_stats_derivative(int input, const real *x, place at, const row_state *row) {
  const real *upstream = row->upstream, *saved = row->saved;
  const real unit = unit_of(row), gap = saved[PEAK] - x[0];
  const real pull = upstream[1] * unit * (finite_gap(gap, row) - saved[MEAN_GAP]) +
                    (at.is_label ? upstream[2] : upstream[2] - upstream[0]);
  return softmax_exp(-gap, unit) * (saved[INVERSE_SUM] * unit) * pull +
         (at.is_label ? upstream[0] * unit * saved[OTHERS] : 0);
}

PLANNING double token_stats_steepest(int input, const double *parameter) {
  return parameter[SCALE];
}

#define OF_TOKEN_STATS(...)                                                                     \
  .engine = GL_ROWS, .inputs = {INPUT(logits), CLASS_OR_IGNORED(target)},                       \
  .parameters = {ANY(ignore_index), __VA_ARGS__},                                               \
  .outputs = {"log_prob", "entropy", "logsumexp", "argmax"}, .peaks = 1, .sums = 2, .saved = 4, \
  .locates = true, .takes_heads = true, .softmax = GL_STATISTICS_OF_CLASS
#define STEPS_OF_TOKEN_STATS                                                                      \
  .peaks = token_stats_peaks, .rebase = token_stats_rebase, .accumulate = token_stats_accumulate, \
  .term = token_stats_term, .derivative = token_stats_derivative

LOSS(token_stats) = {
    .loss = {OF_TOKEN_STATS(FACTOR(scale)), .steepest = token_stats_steepest},
    .row = {STEPS_OF_TOKEN_STATS},
};
