/* 1 - (2 I + s) / (P + Y + s). */
#pragma once

#include "formulas/overlap_parameters.h"

LOSS(dice) = {
    .loss = {.engine = GL_OVERLAPS,
             .inputs = {INPUT(input), INPUT(target), LABEL_WEIGHT(weight)},
             .parameters = {OF_OVERLAP_RATIOS},
             .overlaps = {.hit = 2}},
};
