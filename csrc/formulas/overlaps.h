/* What one class of one pixel adds to the overlap sums, where p is its probability and y its
 * target. Include prelude.h, and define `real`, first. */

FORMULA real odds_of(real logit) { return softmax_exp(-fabs(logit), (real)1); }

FORMULA real sigmoid_of(real logit, real odds) {
  return (logit > 0 ? 1 : odds) * reciprocal(1 + odds);
}

/* 1 - p, for the sigmoid of this logit. */
FORMULA real complement_of(real logit, real p) {
  const real small = odds_of(logit) * p;
  return logit > 0 ? small : 1 - p;
}

/* A factor of 0 cancels whatever the other is. */
FORMULA real unless_zero(real factor, real value) { return factor == 0 ? 0 : factor * value; }

FORMULA real binary_surprise(real logit, real odds, real y) {
  return unit_log1p(odds) + unless_zero(logit > 0 ? 1 - y : y, fabs(logit));
}

/* p - y, without cancelling. */
FORMULA real binary_surprise_slope(real p, real complement, real y) {
  return p * (1 - y) - complement * y;
}

/* The minimum's, by `own`. At a tie it is y, so a hard target gives the product's, and a soft one
 * an optimum. */
FORMULA real lesser_slope(real own, real other) { return own < other ? 1 : own == other ? own : 0; }

/* The fourth power of how far a target's size is past 1. A sum of those bounds the largest. */
FORMULA real excess_of(real y) {
  const real past = fmax(fabs(y) - 1, (real)0);
  return past * past * past * past;
}
