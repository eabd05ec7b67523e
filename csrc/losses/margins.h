/* Hinges. At the margin the pointwise ones are clamps and the others are flat, as in torch. */

/* x: distance, label. parameter: margin. A label other than 1 or -1 takes both terms. */

FORMULA real hinge_embedding_term(const real *x, const real *parameter) {
  const real distance = x[0], label = x[1];
  const real push = label == 1 ? 0 : at_least(parameter[0] - distance, 0);
  const real pull = label == -1 ? 0 : distance;
  return isnan(label) ? label : push + pull;
}

FORMULA real hinge_embedding_derivative(int input, const real *x, const real *parameter) {
  const real distance = x[0], label = x[1];
  const real push = label != 1 && clamp_passes(distance, parameter[0]) ? (real)-1 : 0;
  const real pull = label != -1 ? (real)1 : 0;
  return input == 0 ? push + pull : 0;
}

/* x: first score, second score, sign. parameter: margin. */

FORMULA real ranking_shortfall(const real *x, const real *parameter) {
  return parameter[0] - x[2] * (x[0] - x[1]);
}

FORMULA real margin_ranking_term(const real *x, const real *parameter) {
  return at_least(ranking_shortfall(x, parameter), 0);
}

FORMULA real margin_ranking_derivative(int input, const real *x, const real *parameter) {
  const real slope = input == 0 ? -x[2] : input == 1 ? x[2] : x[1] - x[0];
  return clamp_passes(0, ranking_shortfall(x, parameter)) || isnan(slope) ? slope : 0;
}

/* Rowwise. x: score. parameter: p (1 or 2), margin. saved: the label's score, the slopes' sum. */

WITHOUT_PEAKS(multi_margin)

FORMULA real multi_margin_shortfall(real score, real picked, const row_state *row) {
  return at_least(row->parameter[1] - picked + score, 0);
}

FORMULA real multi_margin_slope(real shortfall, const row_state *row) {
  return row->parameter[0] == 2 ? 2 * shortfall : shortfall > 0 ? (real)1 : 0;
}

FORMULA void multi_margin_accumulate(const real *x, bool at_label, const row_state *row,
                                     real *sum) {
  const real shortfall = at_label ? 0 : multi_margin_shortfall(x[0], row->picked, row);
  const real factor = row->weight * row->inverse_width;
  sum[0] += (row->parameter[0] == 2 ? factor * shortfall : factor) * shortfall;
  sum[1] += factor * multi_margin_slope(shortfall, row);
}

FORMULA double multi_margin_term(const row_state *row, real *saved) {
  saved[0] = row->picked;
  saved[1] = row->sum[1];
  return (double)(isnan(row->picked) ? row->picked : row->sum[0]);
}

FORMULA real multi_margin_derivative(int input, const real *x, bool at_label,
                                     const row_state *row) {
  const real slope = multi_margin_slope(multi_margin_shortfall(x[0], row->saved[0], row), row);
  return at_label ? -row->saved[1] : row->weight * row->inverse_width * slope;
}

/* Over a list. x: an unlisted class's score, a listed one's. parameter: 1 / width. */

FORMULA real multilabel_margin_term(const real *x, const real *parameter) {
  return parameter[0] * at_least(1 - x[1] + x[0], 0);
}

FORMULA real multilabel_margin_derivative(int input, const real *x, const real *parameter) {
  return 1 - x[1] + x[0] > 0 ? parameter[0] : 0;
}
