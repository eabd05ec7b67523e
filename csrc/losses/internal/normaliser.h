/* Not a loss: the rows of a lattice. The term is the log of the sum of exp(logit - peak), and the
 * derivative is the softmax, up to a bound. Between the two, the lattice multiplies the saved
 * factor by how often its paths visit the row. */
#pragma once

enum { BOUND };
enum { PEAK, SHARE_FACTOR };

FORMULA void normaliser_peaks(const real *x, const row_state *row, real *peak) { peak[0] = x[0]; }

FORMULA void normaliser_rebase(const row_state *row, const real *peak, real *sum) {
  sum[0] *= softmax_exp(row->peak[0] - peak[0], (real)1);
}

FORMULA void normaliser_accumulate(const real *x, place at, const row_state *row, real *sum) {
  sum[0] += softmax_exp(x[0] - row->peak[0], (real)1);
}

FORMULA double normaliser_term(const row_state *row, real *saved) {
  saved[PEAK] = row->peak[0];
  saved[SHARE_FACTOR] = 1 / row->sum[0];
  return (double)log(row->sum[0]);
}

FORMULA real normaliser_derivative(int input, const real *x, place at, const row_state *row) {
  const real factor = row->saved[SHARE_FACTOR], bound = row->parameter[BOUND];
  const real slope = factor == 0 ? 0 : softmax_exp(x[0] - row->saved[PEAK], (real)1) * factor;
  return slope > bound ? bound : slope;
}

LOSS(normaliser) = {
    .loss = {.engine = GL_ROWS,
             .inputs = {INPUT(logits)},
             .parameters = {POSITIVE(bound)},
             .peaks = 1,
             .sums = 1,
             .saved = 2,
             .is_internal = true,
             .never_steps = true},
    .row = {.peaks = normaliser_peaks,
            .rebase = normaliser_rebase,
            .accumulate = normaliser_accumulate,
            .term = normaliser_term,
            .derivative = normaliser_derivative},
};
