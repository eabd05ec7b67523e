/* Not a loss. The heads compute terms and gradients themselves, then have the pointwise engine
 * reduce the former, scale the latter and convert factors, so masks, divisors and dtypes are
 * handled in one place. A gradient may replace its input. */

FORMULA real precomputed_term(const real *x, const real *parameter) { return x[0]; }

FORMULA real precomputed_derivative(int input, const real *x, const real *parameter) {
  return x[0];
}
