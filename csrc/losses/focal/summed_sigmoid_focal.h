/* The sum over a row of indexed_sigmoid_focal, or its mean. The row's number is its class, and the
 * one past its last column is the background. */
#pragma once

#include "formulas/hard_focal.h"

enum { AVERAGES = NEGATIVE_FACTOR + 1 };

FORMULA real share_of_row(const row_state *row) {
  return row->parameter[AVERAGES] != 0 ? row->inverse_width : 1;
}

FORMULA bool is_class(place at, const row_state *row) {
  return (real)(int32_t)at.column == row->label;
}

FORMULA const char *summed_sigmoid_focal_fault(real label, int64_t width) {
  return label >= 0 && label <= (real)width ? NULL : GL_UNKNOWN_CLASS;
}

FORMULA void summed_sigmoid_focal_accumulate(const real *x, place at, const row_state *row,
                                             real *sum) {
  sum[0] += share_of_row(row) * hard_focal_term(x[0], is_class(at, row), row->parameter);
}

FORMULA double summed_sigmoid_focal_term(const row_state *row, real *saved) {
  return (double)row->sum[0];
}

FORMULA real summed_sigmoid_focal_derivative(int input, const real *x, place at,
                                             const row_state *row) {
  return share_of_row(row) * hard_focal_slope(x[0], is_class(at, row), row->parameter);
}

LOSS(summed_sigmoid_focal) = {
    .loss = {.engine = GL_ROWS,
             .inputs = {INPUT(inputs), ROW_NUMBER(targets)},
             .parameters = {OF_SIGMOID_FOCAL, FLAG(averages)},
             .sums = 1},
    .row = {.fault = summed_sigmoid_focal_fault,
            .accumulate = summed_sigmoid_focal_accumulate,
            .term = summed_sigmoid_focal_term,
            .derivative = summed_sigmoid_focal_derivative},
};
