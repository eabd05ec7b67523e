/* All that dice_cross_entropy adds up, for a caller that adds other ranks' sums to some. */
#pragma once

#include "formulas/overlap_parameters.h"

LOSS(dice_cross_entropy_sums) = {
    .loss = {.engine = GL_OVERLAPS,
             .inputs = {INPUT(input), INPUT(target), LABEL_WEIGHT(weight)},
             .parameters = {OF_OVERLAP_SUMS},
             .outputs = {"intersection", "predicted", "actual", "surprise", "count"},
             .overlaps = {.adds_surprise = true}},
};
