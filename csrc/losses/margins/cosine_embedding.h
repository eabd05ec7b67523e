/* 1 - cosine where the target is 1, and max(0, cosine - margin) where it is -1. It saves both
 * inverse norms, the cosine and the term's slope. */
#pragma once

#include "formulas/norms.h"

enum { MARGIN };

FORMULA void cosine_embedding_peaks(const real *x, const row_state *row, real *peak) {
  peak[0] = fabs(x[0]);
  peak[1] = fabs(x[1]);
}

/* Small elements are not scaled up: eps hides what their squares lose. */
FORMULA real cosine_peak(real peak) { return fmax(peak, (real)1); }

FORMULA void cosine_embedding_rebase(const row_state *row, const real *peak, real *sum) {
  const real first = rescaling(cosine_peak(row->peak[0]), cosine_peak(peak[0]));
  const real second = rescaling(cosine_peak(row->peak[1]), cosine_peak(peak[1]));
  sum[0] = sum[0] * first * first;
  sum[1] = sum[1] * second * second;
  sum[2] = sum[2] * first * second;
}

FORMULA void cosine_embedding_accumulate(const real *x, place at, const row_state *row, real *sum) {
  const real first = x[0] * binary_scale(cosine_peak(row->peak[0]));
  const real second = x[1] * binary_scale(cosine_peak(row->peak[1]));
  sum[0] += first * first;
  sum[1] += second * second;
  sum[2] += first * second;
}

FORMULA double cosine_embedding_term(const row_state *row, real *saved) {
  const real eps = (real)1e-12F; /* torch's, on each squared norm */
  real squares[2];
  for (int i = 0; i < 2; i++) {
    const real scale = binary_scale(cosine_peak(row->peak[i]));
    squares[i] = row->sum[i] + eps * scale * scale;
    saved[i] = scale / sqrt(squares[i]);
  }
  const real cosine = row->sum[2] / sqrt(squares[0] * squares[1]);
  const real excess = cosine - row->parameter[MARGIN];
  const bool pushes = row->label == -1 && clamp_passes(0, excess, row->parameter);
  saved[2] = cosine;
  saved[3] = row->label == 1 ? (real)-1 : pushes ? (real)1 : 0;
  if (isnan(cosine + row->label)) return (double)NAN;
  return (double)(row->label == 1 ? 1 - cosine : pushes ? excess : 0);
}

FORMULA real cosine_embedding_derivative(int input, const real *x, place at, const row_state *row) {
  const real *saved = row->saved;
  const real own = x[input] * saved[input], other = x[1 - input] * saved[1 - input];
  return saved[3] * saved[input] * (other - saved[2] * own);
}

LOSS(cosine_embedding) = {
    .loss = {.engine = GL_ROWS,
             .inputs = {INPUT(input1), INPUT(input2), ROW_NUMBER(target)},
             .parameters = {ANY(margin)},
             .peaks = 2,
             .sums = 3,
             .saved = 4},
    .row = {.peaks = cosine_embedding_peaks,
            .rebase = cosine_embedding_rebase,
            .accumulate = cosine_embedding_accumulate,
            .term = cosine_embedding_term,
            .derivative = cosine_embedding_derivative},
};
