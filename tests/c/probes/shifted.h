/* Cross-entropy after a transform that reads both the column and the label. */
#include "losses/classes/cross_entropy.h"

FORMULA real shift_slope(real seen, place at, const row_state *row) {
  return 1 + (real)(at.column % 5) / 4;
}

FORMULA real shift(real logit, place at, const row_state *row) {
  return logit * shift_slope(0, at, row) - (at.is_label ? 2 : 0);
}

LOSS(shifted) = {
    .loss = {OF_CROSS_ENTROPY(LABEL_WEIGHT(weight)), .takes_images = true},
    .row = {.transform = shift,
            .transform_slope = shift_slope,
            .peaks = largest_logit,
            .rebase = cross_entropy_rebase,
            .accumulate = cross_entropy_accumulate,
            .term = cross_entropy_term,
            .derivative = cross_entropy_derivative},
};
