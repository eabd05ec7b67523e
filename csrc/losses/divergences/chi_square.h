/* The sum of (p - q)^2 / (q + eps). */
#pragma once

#include "formulas/softmaxes.h"

enum { EPS = SCALE + 1 };

/* The ratio is never squared on its own, which could overflow. */
FORMULA class_share chi_square_share(class_pair pair, const real *parameter) {
  const real gap = pair.p - pair.q;
  /* A class that both sides rule out adds 0 even without eps, which only float64 takes. */
  const real ratio = !REAL_IS_FLOAT && gap == 0 ? 0 : gap * reciprocal(pair.q + parameter[EPS]);
  const class_share share = {gap * ratio, 2 * pair.p * ratio, pair.q * ratio * (-2 - ratio)};
  return share;
}

FROM_SHARE(chi_square)

LOSS(chi_square) = {
    .loss = {OF_SOFTMAXES, .parameters = {FACTOR(scale), FROM_ZERO(eps)}, .sums = 3, .saved = 7,
             .takes_heads = true},
    .row = {SECOND_PASS(chi_square)},
};
