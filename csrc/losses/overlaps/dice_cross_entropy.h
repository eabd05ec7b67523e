/* The reduced Dice loss and the reduced cross-entropy, each times its factor. */
#pragma once

#include "formulas/overlap_parameters.h"

LOSS(dice_cross_entropy) = {
    .loss = {.engine = GL_OVERLAPS,
             .inputs = {INPUT(input), INPUT(target), LABEL_WEIGHT(weight)},
             .parameters = {OF_OVERLAP_RATIOS, FROM_ZERO(ratio_factor), FROM_ZERO(surprise_factor)},
             .overlaps = {.hit = 2, .adds_surprise = true}},
};
