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

/* Rowwise, as softmaxes.h describes. Every share but the total variation's is of second order in p
 * - q, so an error in a softmax's sum hardly reaches the value. */

/* parameter: eps. The ratio is never squared on its own, which could overflow. */
FORMULA class_share chi_square_share(class_pair pair, const real *parameter) {
  const real gap = pair.p - pair.q;
  /* A class that both sides rule out adds 0 even without eps, which only float64 takes. */
  const real ratio = !REAL_IS_FLOAT && gap == 0 ? 0 : gap * reciprocal(pair.q + parameter[0]);
  const class_share share = {gap * ratio, 2 * pair.p * ratio, pair.q * ratio * (-2 - ratio)};
  return share;
}

/* Jensen-Shannon, with m the mixture. One of log(p / m) and log(q / m) is found by log1p, and the
 * other from log(p / q). That is made finite, so that a probability of 0 cancels it. */
FORMULA class_share mixture_share(real by_p, real by_q) {
  const class_share share = {by_p + by_q, by_p, by_q};
  return share;
}

/* parameter: beta, best at most 1/2. The side that makes up most of m has the smaller logarithm. */
FORMULA class_share js_divergence_share(class_pair pair, const real *parameter) {
  const real beta = parameter[0], p_part = beta * pair.p, q_part = (1 - beta) * pair.q;
  const real m = p_part + q_part, m_less_q = beta * pair.difference;
  const bool from_p = m_less_q > pair.q, q_below_m = m_less_q > 0 && !from_p;
  const real lead = from_p ? (1 - beta) * pair.difference : fabs(m_less_q);
  const real excess = lead * reciprocal((q_below_m ? pair.q : m) + REAL_MIN);
  const real near = unit_log1p(excess), far = normal_log(1 + excess);
  const real size = excess <= 1 ? near : far, found = q_below_m ? -size : size;
  const real log_ratio = fmin(fmax(pair.log_ratio, -REAL_MAX), REAL_MAX);
  return mixture_share(p_part * (from_p ? found : found + log_ratio),
                       q_part * (from_p ? found - log_ratio : found));
}

/* The same for a beta of 1/2. */
FORMULA class_share symmetric_js_share(class_pair pair, const real *parameter) {
  const real larger = unit_log1p(fabs(pair.difference) * reciprocal(pair.p + pair.q + REAL_MIN));
  const real smaller = larger - fmin(fabs(pair.log_ratio), REAL_MAX);
  return mixture_share((real)0.5 * pair.p * (pair.difference > 0 ? larger : smaller),
                       (real)0.5 * pair.q * (pair.difference > 0 ? smaller : larger));
}

FORMULA class_share total_variation_share(class_pair pair, const real *parameter) {
  const real half = (real)0.5 * sign_of(pair.difference);
  const class_share share = {half * pair.difference, half * pair.p, -half * pair.q};
  return share;
}

FORMULA class_share hellinger_share(class_pair pair, const real *parameter) {
  const real first = rough_sqrt(pair.p), second = rough_sqrt(pair.q);
  const real gap = pair.difference * reciprocal(first + second + REAL_MIN), half = (real)0.5 * gap;
  const class_share share = {half * gap, half * first, -half * second};
  return share;
}

GL_DIVERGENCE_FORMULAS(DIVERGENCE)
