/* The pinball loss. The caller gives 1 - quantile too, since float32 would lose its digits. */

enum { QUANTILE, COMPLEMENT };

FORMULA real quantile_term(const real *x, const real *parameter) {
  const real size = fabs(x[1] - x[0]);
  const real share = x[0] < x[1] ? parameter[QUANTILE] : parameter[COMPLEMENT];
  /* Zero times infinity is computed again in float64, so only that pays to guard against it. */
  return REAL_IS_FLOAT ? share * size : product(share, size);
}

/* At the kink it is the mean of both sides, as for torch's maximum. */
FORMULA real quantile_derivative(int input, const real *x, const real *parameter) {
  const real below = -parameter[QUANTILE], above = parameter[COMPLEMENT];
  const real slope = x[0] < x[1] ? below : x[0] > x[1] ? above : (real)0.5 * (below + above);
  return by_prediction_or_target(input, slope);
}

LOSS(quantile) = {
    .loss = {.engine = GL_POINTWISE,
             .inputs = {INPUT(input), INPUT(target)},
             .parameters = {SHARE(quantile), SHARE(complement)},
             .steepest = slope_of_one},
    .element = {.term = quantile_term, .derivative = quantile_derivative},
};
