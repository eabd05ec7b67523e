/* The sums of an image and a class: I of the intersection, P of the probabilities and Y of the
 * targets. */
#pragma once

#include "formulas/overlap_parameters.h"

LOSS(overlap_sums) = {
    .loss = {.engine = GL_OVERLAPS,
             .inputs = {INPUT(input), INPUT(target)},
             .parameters = {OF_OVERLAP_SUMS},
             .outputs = {"intersection", "predicted", "actual"}},
};
