/* What the negative log-likelihoods of class indices share. */
#pragma once

/* A logit that was masked with the lowest float must survive its class's weight. */
FORMULA double wide_product(real factor, real value) {
  return (double)factor * (double)(factor == 0 && isinf(value) ? 0 : value);
}

/* Multiplies the derivatives of NLL, and of each cross-entropy of class indices. */
FORMULA void scale_class_slopes(row_state *row, real factor) {
  row->weight *= factor;
  row->inverse_width *= factor;
  row->saved[1] *= factor;
}
