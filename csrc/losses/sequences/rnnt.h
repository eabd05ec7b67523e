/* The transducer loss: -log of the sum over paths through a grid of frames and labels. */
#pragma once

enum { RNNT_BLANK, CLAMP, FASTEMIT };

PLANNING double rnnt_steepest(int input, const double *parameter) {
  return 1 + parameter[FASTEMIT];
}

#define TRANSCRIPTS INPUT(targets), INPUT(logit_lengths), INPUT(target_lengths)
#define OF_TRANSDUCERS INDEX(blank), FROM_ZERO(clamp), FROM_ZERO(fastemit)

LOSS(rnnt) = {
    .loss = {.engine = GL_LATTICE,
             .inputs = {INPUT(logits), TRANSCRIPTS},
             .parameters = {OF_TRANSDUCERS, FLAG(from_logits)},
             .lattice = {.topology = GL_TRANSDUCER},
             .steepest = rnnt_steepest},
};
