/* The mean over the other classes of max(0, margin - the label's score + theirs)^p, which is flat
 * at the margin. It saves the label's score and the sum of the slopes. */
#pragma once

enum { POWER, MARGIN };

FORMULA real multi_margin_shortfall(real score, real picked, const row_state *row) {
  return at_least(row->parameter[MARGIN] - picked + score, 0);
}

FORMULA real multi_margin_slope(real shortfall, const row_state *row) {
  return row->parameter[POWER] == 2 ? 2 * shortfall : shortfall > 0 ? (real)1 : 0;
}

FORMULA void multi_margin_accumulate(const real *x, place at, const row_state *row, real *sum) {
  const real shortfall = at.is_label ? 0 : multi_margin_shortfall(x[0], row->picked, row);
  const real factor = row->weight * row->inverse_width;
  sum[0] += (row->parameter[POWER] == 2 ? factor * shortfall : factor) * shortfall;
  sum[1] += factor * multi_margin_slope(shortfall, row);
}

FORMULA double multi_margin_term(const row_state *row, real *saved) {
  saved[0] = row->picked;
  saved[1] = row->sum[1];
  return (double)(isnan(row->picked) ? row->picked : row->sum[0]);
}

FORMULA real multi_margin_derivative(int input, const real *x, place at, const row_state *row) {
  const real slope = multi_margin_slope(multi_margin_shortfall(x[0], row->saved[0], row), row);
  return at.is_label ? -row->saved[1] : row->weight * row->inverse_width * slope;
}

LOSS(multi_margin) = {
    .loss = {.engine = GL_ROWS,
             .inputs = {INPUT(input), CLASS(target), LABEL_WEIGHT(weight)},
             .parameters = {ONE_OR_TWO(p), ANY(margin)},
             .sums = 2,
             .saved = 2},
    .row = {.accumulate = multi_margin_accumulate,
            .term = multi_margin_term,
            .derivative = multi_margin_derivative},
};
