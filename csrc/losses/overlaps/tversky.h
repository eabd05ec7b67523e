/* 1 - (I + s) / (I + alpha (P - I) + beta (Y - I) + s). */
#pragma once

#include "formulas/overlap_parameters.h"

LOSS(tversky) = {
    .loss = {.engine = GL_OVERLAPS,
             .inputs = {INPUT(input), INPUT(target), LABEL_WEIGHT(weight)},
             .parameters = {OF_OVERLAP_RATIOS, FROM_ZERO(alpha), FROM_ZERO(beta)},
             .overlaps = {.hit = 1}},
};
