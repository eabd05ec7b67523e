/* Jensen-Shannon, with m = beta p + (1 - beta) q. One of log(p / m) and log(q / m) is found by
 * log1p, and the other from log(p / q). That is made finite, so that a probability of 0 cancels it.
 */
#pragma once

#include "formulas/softmaxes.h"

enum { BETA = SCALE + 1 };

FORMULA class_share mixture_share(real by_p, real by_q) {
  const class_share share = {by_p + by_q, by_p, by_q};
  return share;
}

/* beta is best at most 1/2. The side that makes up most of m has the smaller logarithm. */
FORMULA class_share js_divergence_share(class_pair pair, const real *parameter) {
  const real beta = parameter[BETA], p_part = beta * pair.p, q_part = (1 - beta) * pair.q;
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

PLANNING const char *faster_js(const double *parameter, bool weighted) {
  return parameter[BETA] == 0.5 ? "symmetric_js" : NULL;
}

FROM_SHARE(js_divergence)

LOSS(js_divergence) = {
    .loss = {OF_SOFTMAXES, .parameters = {FACTOR(scale), INNER_SHARE(beta)}, .sums = 3, .saved = 7,
             .takes_logs = true, .takes_heads = true, .choose = faster_js,
             .steepest = slope_of_scale},
    .row = {SECOND_PASS(js_divergence)},
};
