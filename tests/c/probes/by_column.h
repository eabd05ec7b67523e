/* The sum of p times its column's factor times q. Its derivative by q is what an overlap loss sums
 * over the pixels of an image. */
#include "formulas/softmaxes.h"

FORMULA real factor_at(place at) { return (real)(1 + at.column % 7); }

FORMULA void by_column_accumulate(const real *x, place at, const row_state *row, real *sum) {
  if (x[0] > -(real)INFINITY) sum[0] += pair_of(x, row).p * factor_at(at) * x[1];
}

FORMULA double by_column_term(const row_state *row, real *saved) {
  for (int i = 0; i < SLOPE_SUMS; i++) saved[i] = row->saved[i];
  return (double)(saved[SLOPE_SUMS] = row->sum[0]);
}

FORMULA real by_column_derivative(int input, const real *x, place at, const row_state *row) {
  const real p = pair_of(x, row).p;
  return input == 1 ? p * factor_at(at) : p * (factor_at(at) * x[1] - row->saved[SLOPE_SUMS]);
}

LOSS(by_column) = {
    .loss = {OF_SOFTMAXES, .parameters = {FACTOR(scale)}, .sums = 1, .saved = 6, .takes_logs = true,
             .sums_gradients = true},
    .row = {.first_pass = &softmaxes,
            .accumulate = by_column_accumulate,
            .term = by_column_term,
            .derivative = by_column_derivative},
};
