/* The transducer loss of a joint network. Its steepest slope is that by the logits. */
#pragma once

#include "losses/sequences/rnnt.h"

LOSS(linear_rnnt) = {
    .loss = {.engine = GL_LATTICE,
             .inputs = {INPUT(encoded), TRANSCRIPTS, INPUT(predicted), INPUT(linear_weight),
                        OPTIONAL_INPUT(linear_bias)},
             .parameters = {OF_TRANSDUCERS, FLAG(relu)},
             .lattice = {.topology = GL_TRANSDUCER, .has_joint = true},
             .steepest = rnnt_steepest},
};
