/* 1 - (I + s) / (P + Y - I + s). */
#pragma once

#include "formulas/overlap_parameters.h"

LOSS(jaccard) = {
    .loss = {.engine = GL_OVERLAPS,
             .inputs = {INPUT(input), INPUT(target), LABEL_WEIGHT(weight)},
             .parameters = {OF_OVERLAP_RATIOS},
             .overlaps = {.hit = 1}},
};
