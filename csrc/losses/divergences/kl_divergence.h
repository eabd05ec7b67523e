/* KL(p || q) of two softmaxes, which unlike the other divergences takes one pass. Its first saved
 * numbers are those of softmaxes.h.
 *
 * Here p and q are relative to the peaks, and not normalised. With d = log(p / q) and the lead
 * d / scale, the sums are of p, q, p - q, p lead, and the excess p d - (p - q). The excess is of
 * second order in d, so it gives the value where the distributions are close. Elsewhere it may
 * cancel, and the leads give it. */
#pragma once

#include "formulas/softmaxes.h"

enum { P_SUM, Q_SUM, DIFFERENCE_SUM, LEAD_SUM, EXCESS_SUM };
enum { MEAN_LEAD = LOG_RATIO_OFFSET + 1 };

/* The sum of the leads is scaled by this, since a logit may be masked with the lowest float. */
#define LEAD_UNIT ((real)0x1p-32)

typedef struct kl_pair {
  real p, q, lead, weighted, difference, excess;
  bool close;
} kl_pair;

/* (exp(x) - 1 - x) / x^2 for x within 1/4 of zero, by Taylor's series. */
FORMULA real exp_curvature(real x) {
  const double factorials[] = {2,     6,      24,      120,      720,       5040,
                               40320, 362880, 3628800, 39916800, 479001600, 6227020800};
  const int last = REAL_IS_FLOAT ? 4 : 11;
  real sum = (real)(1 / factorials[last]);
  for (int i = last - 1; i >= 0; i--) sum = sum * x + (real)(1 / factorials[i]);
  return sum;
}

/* log(p / q) is `lead` times `scale`. */
FORMULA kl_pair kl_pair_of(real p, real q, real lead, real scale) {
  const real log_ratio = lead * scale;
  const real linear = q * log_ratio, bend = linear * exp_curvature(log_ratio);
  kl_pair pair = {p, q, lead, p * (p == 0 ? 0 : lead), p - q, 0, fabs(log_ratio) < (real)0.25};
  if (pair.close) pair.difference = bend * log_ratio + linear;
  pair.excess =
      pair.close ? log_ratio * (pair.difference - bend) : pair.weighted * scale - pair.difference;
  return pair;
}

FORMULA kl_pair below_peaks(const real *x, const real *peak, real scale) {
  const real first = x[0] - peak[0], second = x[1] - peak[1];
  return kl_pair_of(softmax_exp(first, scale), softmax_exp(second, scale), first - second, scale);
}

/* The sum of the excesses, once every p and q is multiplied by those of `factor`. */
FORMULA real rescaled_excess(kl_pair factor, real scale, const real *sum) {
  return factor.p * (factor.p == 0 ? 0 : sum[EXCESS_SUM]) +
         factor.weighted * scale * sum[DIFFERENCE_SUM] + factor.excess * sum[Q_SUM];
}

FORMULA void kl_divergence_rebase(const row_state *row, const real *peak, real *sum) {
  const real scale = row->parameter[SCALE];
  const kl_pair factor = below_peaks(row->peak, peak, scale);
  const real excess = rescaled_excess(factor, scale, sum);
  const real difference = factor.p * sum[DIFFERENCE_SUM] + factor.difference * sum[Q_SUM];
  sum[LEAD_SUM] = factor.p * (factor.p == 0 ? 0 : sum[LEAD_SUM]) +
                  sum[P_SUM] * (sum[P_SUM] == 0 ? 0 : factor.weighted * LEAD_UNIT);
  sum[P_SUM] *= factor.p;
  sum[Q_SUM] *= factor.q;
  sum[DIFFERENCE_SUM] = factor.close ? difference : sum[P_SUM] - sum[Q_SUM];
  sum[EXCESS_SUM] =
      factor.close ? excess : sum[LEAD_SUM] * (1 / LEAD_UNIT) * scale - sum[DIFFERENCE_SUM];
}

FORMULA void kl_divergence_accumulate(const real *x, place at, const row_state *row, real *sum) {
  const kl_pair pair = below_peaks(x, row->peak, row->parameter[SCALE]);
  sum[P_SUM] += pair.p;
  sum[Q_SUM] += pair.q;
  sum[DIFFERENCE_SUM] += pair.difference;
  sum[LEAD_SUM] += pair.weighted * LEAD_UNIT;
  sum[EXCESS_SUM] += pair.excess;
}

FORMULA double kl_divergence_term(const row_state *row, real *saved) {
  const real *sum = row->sum, scale = row->parameter[SCALE];
  if (isinf(row->inverse_width)) return 0; /* no classes */
  softmaxes_term(row, saved);
  const real *inverse = saved + INVERSE_SUMS, shortfall = sum[DIFFERENCE_SUM] * inverse[0];
  const bool close = fabs(shortfall) < (real)0.5;
  if (close) saved[LOG_RATIO_OFFSET] = log1p(-shortfall);
  const real offset = saved[LOG_RATIO_OFFSET];
  const real mean = sum[LEAD_SUM] / sum[P_SUM] * (1 / LEAD_UNIT);
  saved[MEAN_LEAD] = isnan(offset) ? offset : mean;
  const real excess = rescaled_excess(kl_pair_of(inverse[0], inverse[1], offset, 1), 1, sum);
  return (double)(close && fabs(excess) < 1 ? excess : mean * scale + offset);
}

FORMULA real kl_divergence_derivative(int input, const real *x, place at, const row_state *row) {
  const class_pair pair = pair_of(x, row);
  const real *peak = row->saved + LARGEST_LOGITS, scale = row->parameter[SCALE];
  if (input == 1) return -pair.difference * scale;
  const real lead = pair.p == 0 ? 0 : below_peaks(x, peak, scale).lead;
  const real surplus = lead - row->saved[MEAN_LEAD];
  /* A certain class's lead and the mean are rounded apart, which would drown a tiny gradient. */
  const bool is_noise = pair.p == 1 && fabs(surplus) < 2 * REAL_EPSILON * fabs(lead);
  return is_noise ? 0 : pair.p * (surplus * scale) * scale;
}

PLANNING double kl_divergence_steepest(int input, const double *parameter) {
  return input == 1 ? parameter[SCALE] : HUGE_VAL;
}

LOSS(kl_divergence) = {
    .loss = {OF_SOFTMAXES, .parameters = {FACTOR(scale)}, .peaks = 2, .sums = 5, .saved = 6,
             .takes_heads = true, .softmax = GL_RELATIVE_ENTROPY,
             .steepest = kl_divergence_steepest},
    .row = {.peaks = softmaxes_peaks,
            .rebase = kl_divergence_rebase,
            .accumulate = kl_divergence_accumulate,
            .term = kl_divergence_term,
            .derivative = kl_divergence_derivative},
};
