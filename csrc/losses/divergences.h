/* x: p, q. parameter: eps. With f = (p - q)^2 / (q + eps), the sums are of f, and half those of
 * p df/dp and of q df/dq; the last two carry the gradient back through the softmaxes. */

FORMULA real chi_square_ratio(const real *x, const real *parameter) {
  const real gap = x[0] - x[1];
  /* A class that both sides rule out adds 0 even without eps, which only float64 takes. */
  return sizeof(real) == sizeof(double) && gap == 0 ? 0 : gap * reciprocal(x[1] + parameter[0]);
}

/* Half of x[input] df/dx[input], ordered so that the ratio is never squared on its own. */
FORMULA real chi_square_weighted_slope(int input, const real *x, real ratio) {
  return input == 0 ? x[0] * ratio : x[1] * ratio * (-1 - (real)0.5 * ratio);
}

FORMULA void chi_square_accumulate(const real *x, const real *parameter, real *sum) {
  const real ratio = chi_square_ratio(x, parameter);
  sum[0] += (x[0] - x[1]) * ratio;
  sum[1] += chi_square_weighted_slope(0, x, ratio);
  sum[2] += chi_square_weighted_slope(1, x, ratio);
}

FORMULA real chi_square_term(const real *sum, const real *parameter) {
  (void)parameter;
  return sum[0];
}

FORMULA real chi_square_derivative(int input, const real *x, const real *parameter,
                                   const real *sum) {
  const real ratio = chi_square_ratio(x, parameter);
  return 2 * (chi_square_weighted_slope(input, x, ratio) - x[input] * sum[1 + input]);
}
