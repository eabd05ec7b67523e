/* Half the sum of |p - q|. */
#pragma once

#include "formulas/softmaxes.h"

FORMULA class_share total_variation_share(class_pair pair, const real *parameter) {
  const real half = (real)0.5 * sign_of(pair.difference);
  const class_share share = {half * pair.difference, half * pair.p, -half * pair.q};
  return share;
}

FROM_SHARE(total_variation)

LOSS(total_variation) = {
    .loss = {OF_SOFTMAXES, .parameters = {FACTOR(scale)}, .sums = 3, .saved = 7, .takes_logs = true,
             .takes_heads = true, .steepest = slope_of_scale},
    .row = {SECOND_PASS(total_variation)},
};
