/* What the cross-entropies share. */
#pragma once

#define OF_LOGITS SHARE(smoothing), FROM_ZERO(z_loss), FACTOR(scale), CAP(softcap)

/* Their parameters end with those options. A softcap of 0 means none. */
enum { SMOOTHING, Z_LOSS, LOGIT_SCALE, SOFTCAP };

/* What x[0] is multiplied by to give the logit. Under a softcap, x[0] is the tanh. */
FORMULA real logit_unit(const real *option) {
  return option[SOFTCAP] != 0 ? option[SOFTCAP] : option[LOGIT_SCALE];
}

/* They put a mass of share * unit on each class. With the largest x[0] as the peak and
 * gap = peak - x[0], they sum exp(-gap * logit_unit), mass * gap and share. So no logit is ever
 * added to a logarithm, where a huge one would swallow it. */
enum { EXP_SUM, GAP_SUM, SHARE_SUM };

FORMULA void add_class(const real *option, real gap, real share, real weighted_gap, real *sum) {
  sum[EXP_SUM] += softmax_exp(-gap, logit_unit(option));
  sum[GAP_SUM] += weighted_gap;
  sum[SHARE_SUM] += share;
}

FORMULA void raise_largest_logit(const real *option, real rise, real unit, real *sum) {
  sum[EXP_SUM] *= softmax_exp(-rise, logit_unit(option));
  sum[GAP_SUM] += product(unit * sum[SHARE_SUM], rise);
}

/* Saves the peak, and what exp(-gap * logit_unit) is multiplied by in the derivative. Returns the
 * z-loss. */
FORMULA double close_softmax(const real *option, const row_state *row, real mass, real log_sum,
                             real *saved) {
  const real logsumexp = option[Z_LOSS] == 0 ? 0 : row->peak[0] * logit_unit(option) + log_sum;
  const real z_mass = option[Z_LOSS] * logsumexp;
  saved[0] = row->peak[0];
  saved[1] = product((mass + 2 * z_mass) * logit_unit(option), 1 / row->sum[EXP_SUM]);
  return (double)z_mass * (double)logsumexp;
}

FORMULA real softmax_slope(const real *option, real logit, real mass, const row_state *row) {
  return softmax_exp(logit - row->saved[0], logit_unit(option)) * row->saved[1] - mass;
}

/* The transform of a softcap. It leaves the factor of that softcap to logit_unit. */
FORMULA real squash(const real *option, real logit) {
  return tanh(logit * (option[LOGIT_SCALE] / option[SOFTCAP]));
}

FORMULA real squash_slope(const real *option, real squashed) {
  return (1 - squashed * squashed) * (option[LOGIT_SCALE] / option[SOFTCAP]);
}

FORMULA void largest_logit(const real *x, const row_state *row, real *peak) { peak[0] = x[0]; }

/* For a target whose masses add up to 1. logsumexp is at most the largest float16, scaled, plus the
 * logarithm of the widest row. */
PLANNING double steepest_softmax(const double *option) {
  return option[LOGIT_SCALE] * (1 + 2 * option[Z_LOSS] * (65504 * option[LOGIT_SCALE] + 40));
}
