/* The contrastive losses for one anchor. Include prelude.h and define `real` first.
 *
 * NT-Xent sets each positive against the softmax of the negatives, and InfoNCE is its case of one
 * positive. SupCon's softmax holds the positives too. */

/* Returns log(1 + exp(x)), and its derivative in `slope`. */
FORMULA real softplus(real x, real *slope) {
  const real small = softmax_exp(-fabs(x), (real)1);
  *slope = (x >= 0 ? 1 : small) * reciprocal(1 + small);
  return (x < 0 ? 0 : x) + unit_log1p(small);
}

/* Returns one pair's share of SigLIP's term, and its derivative by the logit in `slope`. */
FORMULA real sigmoid_share(real logit, int positive, real *slope) {
  const real share = softplus(positive ? -logit : logit, slope);
  if (positive) *slope = -*slope;
  return share;
}

typedef struct anchor_softmax {
  int holds_positives;
  real peak, sum, log_sum; /* the largest logit, and the sum of exp(logit - peak) */
  real weight;             /* of exp(logit - peak) in the gradient */
  real pull;               /* of a positive's own part of it */
} anchor_softmax;

/* Returns a positive's share of the term, and its derivative by logsumexp in `slope`. */
FORMULA real positive_share(const anchor_softmax *row, real logit, real *slope) {
  const real gap = (row->peak - logit) + row->log_sum;
  *slope = 1;
  return row->holds_positives ? gap : softplus(gap, slope);
}

/* Takes the number of positives and the sums of their shares and slopes. Returns the term, with
 * what it counts in a mean, and completes the row. */
FORMULA double softmax_term(anchor_softmax *row, double positives, double shares, double slopes,
                            int has_negative, double upstream, double *count) {
  double weight = 1;
  *count = positives;
  if (row->holds_positives) {
    *count = positives > 0 && has_negative;
    weight = *count == 0 ? 0 : 1 / positives;
  }
  row->pull = (real)(upstream * weight);
  row->weight = row->sum == 0 ? 0 : (real)(upstream * weight * slopes / (double)row->sum);
  return isnan(row->sum) ? (double)row->sum : shares * weight;
}

/* The same for a term that is the negatives' logsumexp alone. */
FORMULA double negatives_term(anchor_softmax *row, double upstream, double *count) {
  return softmax_term(row, 1, (double)row->peak + (double)row->log_sum, 1, 1, upstream, count);
}

FORMULA real negative_gradient(const anchor_softmax *row, real logit) {
  return softmax_exp(logit - row->peak, (real)1) * row->weight;
}

FORMULA real positive_gradient(const anchor_softmax *row, real logit) {
  real slope;
  positive_share(row, logit, &slope);
  return (row->holds_positives ? negative_gradient(row, logit) : 0) - slope * row->pull;
}

/* Joins a part of a softmax to the rest. */
FORMULA void merge_softmax(real *peak, real *sum, real other_peak, real other_sum) {
  const real both = fmax(*peak, other_peak);
  *sum = *sum * softmax_exp(*peak - both, (real)1) +
         other_sum * softmax_exp(other_peak - both, (real)1);
  *peak = both;
}

/* InfoNCE's term for a column, given the softmax of its negatives. A negative's gradient is then
 * exp(logit - logsumexp), and the positive's is -pull. */
FORMULA real column_term(real peak, real sum, real positive, real *logsumexp, real *pull) {
  const real term = softplus((peak - positive) + log(sum), pull);
  merge_softmax(&peak, &sum, positive, 1);
  *logsumexp = peak + log(sum);
  return term;
}
