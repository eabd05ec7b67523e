/* The clipped losses of proximal policy optimisation. Gradients are torch's for the formulas as
 * they are usually written: a tie of two branches halves, and GL_OPEN_BOUNDS rules at a bound. */

/* x: log-probability, the old one, advantage. parameter: the ratio's bounds, and its dual bound or
 * infinity. The loss is -advantage times this ratio. */
FORMULA real clipped_ratio(real ratio, real advantage, const real *parameter) {
  const real floor = advantage < 0 ? parameter[0] : 0;
  const real ceiling = advantage < 0 ? parameter[2] : parameter[1];
  return ratio > ceiling ? ceiling : at_least(ratio, floor);
}

FORMULA real ppo_policy_term(const real *x, const real *parameter) {
  return -x[2] * clipped_ratio(exp(x[0] - x[1]), x[2], parameter);
}

FORMULA real ppo_policy_derivative(int input, const real *x, const real *parameter) {
  const real ratio = exp(x[0] - x[1]), advantage = x[2];
  const real clipped = clipped_ratio(ratio, advantage, parameter);
  if (input == 2) {
    const real clamped = at_least(clipped, parameter[0]);
    return advantage == 0 ? (real)-0.5 * (ratio + clamped) : -clipped;
  }
  const bool ties = advantage < 0 && ratio == parameter[2];
  /* At an open bound the clamped branch is flat, and ties with the other. */
  const bool halves = GL_OPEN_BOUNDS && (ratio == parameter[0] || ratio == parameter[1]);
  const real slope = (ties ? (real)-0.5 : -1) * (halves ? (real)0.5 : 1) * advantage * clipped;
  return by_prediction_or_target(input, ratio < clipped || ratio > clipped ? 0 : slope);
}

FORMULA void ppo_policy_statistics(const real *x, const real *parameter, real *statistic) {
  const real log_ratio = x[0] - x[1], ratio = exp(log_ratio);
  statistic[0] = ratio < parameter[0] || ratio > parameter[1] ? 1 : 0;
  statistic[1] = exp_excess(log_ratio, ratio);
}

/* x: value, return, the old value. parameter: clip, pessimistic, distance. */

enum { L2_DISTANCE, L1_DISTANCE, SMOOTH_L1_DISTANCE };

/* Written out, since calling regression.h makes the backward kernel spill registers. */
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
  return clamp_stops(fabs(x[0] - x[2]), parameter[0]);
}

FORMULA real clipped_error(const real *x, const real *parameter) {
  const real step = x[0] - x[2], unclipped = isnan(step) ? step : x[0];
  return (value_is_clipped(x, parameter) ? x[2] + copysign(parameter[0], step) : unclipped) - x[1];
}

FORMULA real clipped_value_term(const real *x, const real *parameter) {
  const real error = x[0] - x[1], clipped = clipped_error(x, parameter);
  const bool worse = parameter[1] != 0 && fabs(error) > fabs(clipped);
  return distance_of(worse ? error : clipped, parameter[2]);
}

FORMULA real clipped_value_derivative(int input, const real *x, const real *parameter) {
  const real error = x[0] - x[1], clipped = clipped_error(x, parameter);
  const bool pessimistic = parameter[1] != 0;
  const bool worse = pessimistic && fabs(error) > fabs(clipped);
  const bool ties = pessimistic && fabs(error) == fabs(clipped);
  const real slope = distance_slope(worse ? error : clipped, parameter[2]);
  if (!value_is_clipped(x, parameter))
    return input == 2 ? 0 : by_prediction_or_target(input, slope);
  /* In a tie the two errors are opposite, unless rounding has made them equal. */
  const real half = (real)0.5 * slope, other_half = error == clipped ? half : -half;
  const real by_value = ties ? other_half : worse ? slope : 0;
  const real by_old = ties ? half : worse ? 0 : slope;
  return input == 0 ? by_value : input == 2 ? by_old : -(by_value + by_old);
}

FORMULA void clipped_value_statistics(const real *x, const real *parameter, real *statistic) {
  statistic[0] = fabs(x[0] - x[2]) > parameter[0] ? 1 : 0;
}
