/* x: rate or its logarithm, count. parameter: log_input, full, eps. */

FORMULA real poisson_nll_log_rate(const real *x, const real *parameter) {
  return parameter[0] != 0 ? x[0] : log(x[0] + parameter[2]);
}

FORMULA real poisson_nll_term(const real *x, const real *parameter) {
  const real count = x[1];
  const real rate = parameter[0] != 0 ? exp(x[0]) : x[0];
  const real log_rate = poisson_nll_log_rate(x, parameter);
  real term = rate - count * (count == 0 ? 0 : log_rate);
  if (parameter[1] != 0 && count > 1) {
    const real half_log_two_pi = (real)0.91893853320467274178;
    term += (count + (real)0.5) * log(count) - count + half_log_two_pi;
  }
  return term;
}

FORMULA real poisson_nll_derivative(int input, const real *x, const real *parameter) {
  const real count = x[1];
  if (input == 1) {
    const real stirling = parameter[1] != 0 && count > 1 ? log(count) + (real)0.5 / count : 0;
    return stirling - poisson_nll_log_rate(x, parameter);
  }
  if (parameter[0] != 0) return exp(x[0]) - count;
  const real rate = x[0] + parameter[2];
  return 1 - (count == 0 && !isnan(rate) ? 0 : count / rate);
}
