/* Connectionist temporal classification: -log of the sum over alignments with one class per frame.
 */
#pragma once

enum { BLANK, FROM_LOGITS };

/* Nothing holds a given log-probability under 0. */
PLANNING double ctc_steepest(int input, const double *parameter) {
  return parameter[FROM_LOGITS] != 0 ? 1 : HUGE_VAL;
}

LOSS(ctc) = {
    .loss = {.engine = GL_LATTICE,
             .inputs = {INPUT(log_probs), INPUT(targets), INPUT(input_lengths),
                        INPUT(target_lengths)},
             .parameters = {INDEX(blank), FLAG(from_logits), FLAG(zero_infinity)},
             .lattice = {.topology = GL_LABEL_PER_FRAME},
             .steepest = ctc_steepest},
};
