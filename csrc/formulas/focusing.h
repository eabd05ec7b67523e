/* What the focal losses share. A miss is a probability of being wrong. Their slopes have a bound,
 * but declare none: an easy example's lie too far below it for float16. */
#pragma once

FORMULA real focus_on(real miss, real gamma) {
  const real power = rough_pow(miss, gamma);
  return gamma == 2 ? miss * miss : gamma == 0 ? 1 : power;
}

/* For the slope by a sigmoid's target, which outlasts a miss that underflows if gamma is small. */
FORMULA real lasting_focus(real focus, real miss, real logit, real gamma) {
  const bool underflows = fabs(miss) < REAL_MIN && exp(-fabs(logit)) < REAL_MIN;
  return underflows ? exp(-product(gamma, fabs(logit))) : focus;
}

/* A log loss and its miss vanish together. */
FORMULA real loss_per_miss(real loss, real miss) {
  return fabs(miss) < REAL_MIN ? 1 : loss * reciprocal(miss);
}

/* The derivative of focus * surprise by the surprise of a class with this probability. */
FORMULA real focused_slope(real probability, real surprise, real miss, real gamma) {
  return focus_on(miss, gamma) * (1 + gamma * product(probability, loss_per_miss(surprise, miss)));
}

/* For a softmax whose first sum is of exp(logit - the largest). */
FORMULA void rebase_exponentials(const row_state *row, const real *peak, real *sum) {
  sum[0] *= softmax_exp(row->peak[0] - peak[0], 1);
}
