/* Negative log-likelihoods over classes. */

/* A logit that was masked with the lowest float must survive its class's weight. */
FORMULA double wide_product(real factor, real value) {
  return (double)factor * (double)(factor == 0 && isinf(value) ? 0 : value);
}

/* x: log-probability. parameter: ignore_index. */

WITHOUT_PEAKS(nll)

FORMULA void nll_accumulate(const real *x, bool at_label, const row_state *row, real *sum) {}

FORMULA double nll_term(const row_state *row, real *saved) {
  return wide_product(row->weight, -row->picked);
}

FORMULA real nll_derivative(int input, const real *x, bool at_label, const row_state *row) {
  return at_label ? -row->weight : 0;
}

/* The cross-entropies put a mass of share * unit on each class. With the largest logit as the peak
 * and gap = peak - logit, they sum exp(-gap), mass * gap and share. So no logit is ever added to a
 * logarithm, where a huge one would swallow it. */
enum { EXP_SUM, GAP_SUM, SHARE_SUM };

FORMULA void add_class(real gap, real share, real weighted_gap, real *sum) {
  sum[EXP_SUM] += softmax_exp(-gap);
  sum[GAP_SUM] += weighted_gap;
  sum[SHARE_SUM] += share;
}

FORMULA void raise_largest_logit(real rise, real unit, real *sum) {
  sum[EXP_SUM] *= softmax_exp(-rise);
  sum[GAP_SUM] += product(unit * sum[SHARE_SUM], rise);
}

/* x: logit. parameter: ignore_index, label_smoothing. saved: peak, all mass / sum of exp. */

FORMULA real smoothing_unit(const row_state *row) { return row->parameter[1] * row->inverse_width; }

FORMULA real label_mass(const row_state *row) { return (1 - row->parameter[1]) * row->weight; }

FORMULA void cross_entropy_peaks(const real *x, const row_state *row, real *peak) {
  peak[0] = x[0];
}

FORMULA void cross_entropy_rebase(const row_state *row, const real *peak, real *sum) {
  raise_largest_logit(peak[0] - row->peak[0], smoothing_unit(row), sum);
}

FORMULA void cross_entropy_accumulate(const real *x, bool at_label, const row_state *row,
                                      real *sum) {
  const real gap = row->peak[0] - x[0];
  add_class(gap, 1, smoothing_unit(row) * gap, sum);
}

FORMULA double cross_entropy_term(const row_state *row, real *saved) {
  const real log_sum = log(row->sum[EXP_SUM]), spread = smoothing_unit(row) * row->sum[SHARE_SUM];
  saved[0] = row->peak[0];
  saved[1] = (label_mass(row) + spread) / row->sum[EXP_SUM];
  const real smoothing = row->parameter[1] == 0 ? 0 : spread * log_sum + row->sum[GAP_SUM];
  return wide_product(label_mass(row), row->peak[0] - row->picked + log_sum) + (double)smoothing;
}

FORMULA real smoothed_slope(real logit, real share, bool at_label, const row_state *row) {
  const real mass = smoothing_unit(row) * share + (at_label ? label_mass(row) : 0);
  return softmax_exp(logit - row->saved[0]) * row->saved[1] - mass;
}

FORMULA real cross_entropy_derivative(int input, const real *x, bool at_label,
                                      const row_state *row) {
  return smoothed_slope(x[0], 1, at_label, row);
}

/* The same with both smoothing and class weights, which then need reading. x: logit, weight. */

#define weighted_smoothing_peaks cross_entropy_peaks
#define weighted_smoothing_rebase cross_entropy_rebase
#define weighted_smoothing_term cross_entropy_term

FORMULA void weighted_smoothing_accumulate(const real *x, bool at_label, const row_state *row,
                                           real *sum) {
  const real gap = row->peak[0] - x[0];
  add_class(gap, x[1], smoothing_unit(row) * x[1] * (x[1] == 0 ? 0 : gap), sum);
}

FORMULA real weighted_smoothing_derivative(int input, const real *x, bool at_label,
                                           const row_state *row) {
  return smoothed_slope(x[0], x[1], at_label, row);
}

/* x: logit, probability, weight. parameter: label_smoothing. saved: as above, then log_sum. */

FORMULA real smoothed_probability(const real *x, const row_state *row) {
  return x[1] * (1 - row->parameter[0]) + row->parameter[0] * row->inverse_width;
}

/* An infinite weight may belong to a class that never occurs. */
FORMULA real class_mass(const real *x, const row_state *row) {
  const real probability = smoothed_probability(x, row);
  return probability * (probability == 0 && isinf(x[2]) ? 0 : x[2]);
}

#define soft_cross_entropy_peaks cross_entropy_peaks

FORMULA void soft_cross_entropy_rebase(const row_state *row, const real *peak, real *sum) {
  raise_largest_logit(peak[0] - row->peak[0], 1, sum);
}

FORMULA void soft_cross_entropy_accumulate(const real *x, bool at_label, const row_state *row,
                                           real *sum) {
  const real gap = row->peak[0] - x[0], mass = class_mass(x, row);
  add_class(gap, mass, mass * (mass == 0 ? 0 : gap), sum);
}

FORMULA double soft_cross_entropy_term(const row_state *row, real *saved) {
  const real mass = row->sum[SHARE_SUM];
  saved[0] = row->peak[0];
  saved[1] = product(mass, 1 / row->sum[EXP_SUM]);
  saved[2] = log(row->sum[EXP_SUM]);
  return (double)(product(mass, saved[2]) + row->sum[GAP_SUM]);
}

FORMULA real soft_cross_entropy_derivative(int input, const real *x, bool at_label,
                                           const row_state *row) {
  const real gap = row->saved[0] - x[0], probability = smoothed_probability(x, row);
  if (input == 0) return softmax_exp(-gap) * row->saved[1] - class_mass(x, row);
  return product(input == 1 ? x[2] * (1 - row->parameter[0]) : probability, gap + row->saved[2]);
}
