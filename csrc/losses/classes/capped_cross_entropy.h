/* Cross-entropy under a softcap. */
#pragma once

#include "losses/classes/cross_entropy.h"

LOSS(capped_cross_entropy) = {
    .loss = {OF_CROSS_ENTROPY(LABEL_WEIGHT(weight)), .is_internal = true},
    .row = {.transform = cross_entropy_cap,
            .transform_slope = cross_entropy_cap_slope,
            .peaks = largest_logit,
            .rebase = cross_entropy_rebase,
            .accumulate = cross_entropy_accumulate,
            .term = cross_entropy_term,
            .derivative = cross_entropy_derivative,
            .scale_slopes = scale_class_slopes},
};
