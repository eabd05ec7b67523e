/* Cross-entropy with smoothing and class weights, under a softcap. */
#pragma once

#include "losses/classes/weighted_smoothing.h"

LOSS(capped_weighted_smoothing) = {
    .loss = {OF_CROSS_ENTROPY(CLASS_WEIGHT(weight)), .is_internal = true},
    .row = {.transform = cross_entropy_cap,
            .transform_slope = cross_entropy_cap_slope,
            .peaks = largest_logit,
            .rebase = weighted_smoothing_rebase,
            .accumulate = weighted_smoothing_accumulate,
            .term = weighted_smoothing_term,
            .derivative = weighted_smoothing_derivative,
            .scale_slopes = scale_class_slopes},
};
