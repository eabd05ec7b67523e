/* Not a loss: a head's own scale and softcap, for a loss that has no place for them. */

enum { SCALE, SOFTCAP };

FORMULA real squashed_logits_term(const real *x, const real *parameter) {
  const real cap = parameter[SOFTCAP], scaled = x[0] * parameter[SCALE];
  return cap == 0 ? scaled : cap * tanh(scaled * reciprocal(cap));
}

FORMULA real squashed_logits_derivative(int input, const real *x, const real *parameter) {
  const real cap = parameter[SOFTCAP], scaled = x[0] * parameter[SCALE];
  const real squashed = cap == 0 ? 0 : tanh(scaled * reciprocal(cap));
  return (1 - squashed * squashed) * parameter[SCALE];
}

LOSS(squashed_logits) = {
    .loss = {.engine = GL_POINTWISE,
             .inputs = {INPUT(logits)},
             .parameters = {FACTOR(scale), CAP(softcap)},
             .is_internal = true},
    .element = {.term = squashed_logits_term, .derivative = squashed_logits_derivative},
};
