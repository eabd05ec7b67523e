/* Jensen-Shannon for a beta of 1/2. */
#pragma once

#include "losses/divergences/js_divergence.h"

FORMULA class_share symmetric_js_share(class_pair pair, const real *parameter) {
  const real larger = unit_log1p(fabs(pair.difference) * reciprocal(pair.p + pair.q + REAL_MIN));
  const real smaller = larger - fmin(fabs(pair.log_ratio), REAL_MAX);
  return mixture_share((real)0.5 * pair.p * (pair.difference > 0 ? larger : smaller),
                       (real)0.5 * pair.q * (pair.difference > 0 ? smaller : larger));
}

FROM_SHARE(symmetric_js)

LOSS(symmetric_js) = {
    .loss = {OF_SOFTMAXES, .parameters = {FACTOR(scale), INNER_SHARE(beta)}, .sums = 3, .saved = 7,
             .takes_logs = true, .is_internal = true},
    .row = {SECOND_PASS(symmetric_js)},
};
