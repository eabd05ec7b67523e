/* The cross-entropy against probabilities, under a softcap. */
#pragma once

#include "losses/classes/soft_cross_entropy.h"

FORMULA real soft_cross_entropy_cap(real logit, place at, const row_state *row) {
  return squash(row->parameter, logit);
}

FORMULA real soft_cross_entropy_cap_slope(real seen, place at, const row_state *row) {
  return squash_slope(row->parameter, seen);
}

LOSS(capped_soft_cross_entropy) = {
    .loss = {OF_SOFT_CROSS_ENTROPY, .is_internal = true},
    .row = {.transform = soft_cross_entropy_cap,
            .transform_slope = soft_cross_entropy_cap_slope,
            .peaks = largest_logit,
            .rebase = soft_cross_entropy_rebase,
            .accumulate = soft_cross_entropy_accumulate,
            .term = soft_cross_entropy_term,
            .derivative = soft_cross_entropy_derivative},
};
