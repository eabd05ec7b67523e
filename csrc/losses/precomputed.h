/* Not a loss. The strips engine computes terms and gradients itself, then has the pointwise engine
 * reduce the former, scale the latter and convert factors, so masks, divisors and dtypes are
 * handled in one place. A gradient may replace its input. */

FORMULA real precomputed_term(const real *x, const real *parameter) { return x[0]; }

FORMULA real precomputed_derivative(int input, const real *x, const real *parameter) {
  return x[0];
}
