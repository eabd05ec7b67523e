/* The distance from the returns of values that stay within `clip` of the old ones. If
 * `pessimistic`, it is at least that of the values themselves. */
#pragma once

enum { CLIP, PESSIMISTIC, DISTANCE };

enum { L2_DISTANCE, L1_DISTANCE, SMOOTH_L1_DISTANCE };

/* Written out, since calling those losses makes the backward kernel spill registers. */
FORMULA real distance_of(real error, real kind) {
  const real size = fabs(error), knee = fmin(size, (real)1);
  const real smooth = knee * (size - (real)0.5 * knee);
  return kind == L2_DISTANCE ? error * error : kind == L1_DISTANCE ? size : smooth;
}

FORMULA real distance_slope(real error, real kind) {
  const real smooth = error > 1 ? 1 : at_least(error, -1);
  return kind == L2_DISTANCE ? 2 * error : kind == L1_DISTANCE ? sign_of(error) : smooth;
}

FORMULA bool value_is_clipped(const real *x, const real *parameter) {
  return clamp_stops(fabs(x[0] - x[2]), parameter[CLIP], parameter);
}

FORMULA real clipped_error(const real *x, const real *parameter) {
  const real step = x[0] - x[2], unclipped = isnan(step) ? step : x[0];
  return (value_is_clipped(x, parameter) ? x[2] + copysign(parameter[CLIP], step) : unclipped) -
         x[1];
}

FORMULA real clipped_value_term(const real *x, const real *parameter) {
  const real error = x[0] - x[1], clipped = clipped_error(x, parameter);
  const bool worse = parameter[PESSIMISTIC] != 0 && fabs(error) > fabs(clipped);
  return distance_of(worse ? error : clipped, parameter[DISTANCE]);
}

FORMULA real clipped_value_derivative(int input, const real *x, const real *parameter) {
  const real error = x[0] - x[1], clipped = clipped_error(x, parameter);
  const bool pessimistic = parameter[PESSIMISTIC] != 0;
  const bool worse = pessimistic && fabs(error) > fabs(clipped);
  const bool ties = pessimistic && fabs(error) == fabs(clipped);
  const real slope = distance_slope(worse ? error : clipped, parameter[DISTANCE]);
  if (!value_is_clipped(x, parameter))
    return input == 2 ? 0 : by_prediction_or_target(input, slope);
  /* In a tie the two errors are opposite, unless rounding has made them equal. */
  const real half = (real)0.5 * slope, other_half = error == clipped ? half : -half;
  const real by_value = ties ? other_half : worse ? slope : 0;
  const real by_old = ties ? half : worse ? 0 : slope;
  return input == 0 ? by_value : input == 2 ? by_old : -(by_value + by_old);
}

FORMULA void clipped_value_statistics(const real *x, const real *parameter, real *statistic) {
  statistic[0] = fabs(x[0] - x[2]) > parameter[CLIP] ? 1 : 0;
}

LOSS(clipped_value) = {
    .loss = {.engine = GL_POINTWISE,
             .inputs = {INPUT(values), INPUT(returns), INPUT(old_values)},
             .parameters = {FROM_ZERO(clip), FLAG(pessimistic), ONE_OF_THREE(distance)},
             .statistics = {"clip_fraction"}},
    .element = {.term = clipped_value_term,
                .derivative = clipped_value_derivative,
                .statistics = clipped_value_statistics},
};
