/* Half the sum of (sqrt(p) - sqrt(q))^2. */
#pragma once

#include "formulas/softmaxes.h"

FORMULA class_share hellinger_share(class_pair pair, const real *parameter) {
  const real first = rough_sqrt(pair.p), second = rough_sqrt(pair.q);
  const real gap = pair.difference * reciprocal(first + second + REAL_MIN), half = (real)0.5 * gap;
  const class_share share = {half * gap, half * first, -half * second};
  return share;
}

FROM_SHARE(hellinger)

LOSS(hellinger) = {
    .loss = {OF_SOFTMAXES, .parameters = {FACTOR(scale)}, .sums = 3, .saved = 7, .takes_logs = true,
             .takes_heads = true, .steepest = slope_of_scale},
    .row = {SECOND_PASS(hellinger)},
};
