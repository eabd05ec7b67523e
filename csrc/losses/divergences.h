/* Pointwise. x: log-probability, target probability or its logarithm. parameter: log_target. */

FORMULA real kl_div_term(const real *x, const real *parameter) {
  const bool log_target = parameter[0] != 0;
  const real p = log_target ? exp(x[1]) : x[1], log_p = log_target ? x[1] : log(x[1]);
  return log_p == -(real)INFINITY && !isnan(x[0]) ? 0 : p * (log_p - x[0]);
}

/* By a target of zero it is NaN, as in torch. */
FORMULA real kl_div_derivative(int input, const real *x, const real *parameter) {
  if (parameter[0] != 0) return exp(x[1]) * (input == 0 ? -1 : x[1] - x[0] + 1);
  return input == 0 ? -x[1] : x[1] == 0 ? (real)NAN : log(x[1]) - x[0] + 1;
}

/* Rowwise. x: p, q. parameter: eps. With f = (p - q)^2 / (q + eps), the sums are of f, and half
 * those of p df/dp and of q df/dq. The last two are saved: they carry the gradient back through
 * the softmaxes. */

FORMULA real chi_square_ratio(const real *x, const row_state *row) {
  const real gap = x[0] - x[1];
  /* A class that both sides rule out adds 0 even without eps, which only float64 takes. */
  return !REAL_IS_FLOAT && gap == 0 ? 0 : gap * reciprocal(x[1] + row->parameter[0]);
}

/* Half of x[input] df/dx[input], ordered so that the ratio is never squared on its own. */
FORMULA real chi_square_weighted_slope(int input, const real *x, real ratio) {
  return input == 0 ? x[0] * ratio : x[1] * ratio * (-1 - (real)0.5 * ratio);
}

FORMULA void chi_square_accumulate(const real *x, bool at_label, const row_state *row, real *sum) {
  const real ratio = chi_square_ratio(x, row);
  sum[0] += (x[0] - x[1]) * ratio;
  sum[1] += chi_square_weighted_slope(0, x, ratio);
  sum[2] += chi_square_weighted_slope(1, x, ratio);
}

FORMULA double chi_square_term(const row_state *row, real *saved) {
  saved[0] = row->sum[1];
  saved[1] = row->sum[2];
  return (double)row->sum[0];
}

FORMULA real chi_square_derivative(int input, const real *x, bool at_label, const row_state *row) {
  const real ratio = chi_square_ratio(x, row);
  return 2 * (chi_square_weighted_slope(input, x, ratio) - x[input] * row->saved[input]);
}
