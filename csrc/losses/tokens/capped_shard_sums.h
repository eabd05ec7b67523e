/* A shard's sums under a softcap. */
#pragma once

#include "losses/tokens/shard_sums.h"

LOSS(capped_shard_sums) = {
    .loss = {OF_SHARD_SUMS, .is_internal = true},
    .row = {.transform = cross_entropy_cap,
            .transform_slope = cross_entropy_cap_slope,
            .peaks = largest_logit,
            .rebase = shard_sums_rebase,
            .accumulate = shard_sums_accumulate,
            .term = shard_sums_term,
            .derivative = shard_sums_derivative},
};
