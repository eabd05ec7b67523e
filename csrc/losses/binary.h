/* Losses of two classes. x: probability or logit, target. */

FORMULA const char *not_a_probability(const real *x) {
  const bool input = fmin(x[0], 1 - x[0]) >= 0, target = fmin(x[1], 1 - x[1]) >= 0;
  return (input & target) ? NULL : "all elements of input and target should be between 0 and 1";
}

/* The logarithms of the smaller and the larger of p and 1 - p. The smaller is always exact. */
FORMULA real log_of_unlikely(real p) { return rough_log(fmin(p, 1 - p)); }
FORMULA real log_of_likely(real p) {
  return -unit_log1p(fmin(p, 1 - p) * reciprocal(fmax(p, 1 - p)));
}

/* The floors are torch's. */
FORMULA real bce_term(const real *x, const real *parameter) {
  const real unlikely = x[0] < (real)0.5 ? x[1] : 1 - x[1], likely = 1 - unlikely;
  return -unlikely * fmax(log_of_unlikely(x[0]), (real)-100) - likely * log_of_likely(x[0]);
}

FORMULA real bce_derivative(int input, const real *x, const real *parameter) {
  if (input == 1) return log1p(-x[0]) - log(x[0]);
  return (x[0] - x[1]) * reciprocal(at_least((1 - x[0]) * x[0], (real)1e-12F));
}

/* -no log sigmoid(-logit) - yes log sigmoid(logit), as a sum that cannot cancel. */
FORMULA real logistic_loss(real logit, real no, real yes) {
  const real wrong = logit > 0 ? no : yes;
  return (no + yes) * unit_log1p(exp(-fabs(logit))) + wrong * (wrong == 0 ? 0 : fabs(logit));
}

FORMULA real logistic_slope(real logit, real no, real yes) {
  const real odds = exp(-fabs(logit));
  return (logit > 0 ? no - yes * odds : no * odds - yes) * reciprocal(1 + odds);
}

FORMULA real bce_with_logits_term(const real *x, const real *parameter) {
  return logistic_loss(x[0], 1 - x[1], x[1]);
}

FORMULA real bce_with_logits_derivative(int input, const real *x, const real *parameter) {
  return input == 0 ? logistic_slope(x[0], 1 - x[1], x[1]) : -x[0];
}

/* x: logit, target, pos_weight. */

FORMULA real balanced_bce_with_logits_term(const real *x, const real *parameter) {
  return logistic_loss(x[0], 1 - x[1], product(x[1], x[2]));
}

FORMULA real balanced_bce_with_logits_derivative(int input, const real *x, const real *parameter) {
  if (input == 0) return logistic_slope(x[0], 1 - x[1], product(x[1], x[2]));
  return input == 1 ? logistic_loss(x[0], -1, x[2]) : logistic_loss(x[0], 0, x[1]);
}

/* x: logit, sign. */

FORMULA real soft_margin_term(const real *x, const real *parameter) {
  const real margin = x[0] * x[1];
  return unit_log1p(exp(-fabs(margin))) + fmax(-margin, (real)0);
}

FORMULA real soft_margin_derivative(int input, const real *x, const real *parameter) {
  const real slope = logistic_slope(x[0] * x[1], 0, 1);
  return input == 0 ? slope * x[1] : product(slope, x[0]);
}

/* Rowwise. x: logit, target, weight. parameter: a factor on the row's mean. */

WITHOUT_PEAKS(multilabel_soft_margin)

FORMULA void multilabel_soft_margin_accumulate(const real *x, bool at_label, const row_state *row,
                                               real *sum) {
  sum[0] += x[2] * row->inverse_width * bce_with_logits_term(x, NULL);
}

FORMULA double multilabel_soft_margin_term(const row_state *row, real *saved) {
  return (double)(isinf(row->inverse_width) ? (real)NAN : row->parameter[0] * row->sum[0]);
}

FORMULA real multilabel_soft_margin_derivative(int input, const real *x, bool at_label,
                                               const row_state *row) {
  const real slope = input == 2 ? bce_with_logits_term(x, NULL)
                                : x[2] * bce_with_logits_derivative(input, x, NULL);
  return row->parameter[0] * row->inverse_width * slope;
}
