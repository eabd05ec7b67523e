/* What the row functions of pairs have in common, on the host and on the device. */
#ifndef GL_CORE_PRODUCTS_PAIR_ANCHORS_H
#define GL_CORE_PRODUCTS_PAIR_ANCHORS_H

#include "core/products/pair_factors.h"

typedef enum gl_relation { GL_NEGATIVE, GL_POSITIVE, GL_NO_PAIR } gl_relation;

/* Indices fit an int, since the core limits each side to 2^28 rows. */
typedef struct gl_anchor {
  int64_t key;
  int32_t index;
  int32_t special; /* its own column, or without labels its positive's; -1 if it has none */
  bool kept;
  double upstream;
  double scale, bias; /* turn a stored score into a logit */
} gl_anchor;

/* Turns a score into a dot product, once the units of its own row and column are in it. */
GL_INLINE double gl_score_unit(const gl_pairs *pairs) {
  return 1 / (gl_unit_row_magnifier(pairs) * gl_unit_row_magnifier(pairs));
}

GL_INLINE gl_anchor gl_open_anchor(const gl_pairs *pairs, int64_t row) {
  gl_anchor anchor;
  anchor.key = pairs->sides[GL_LEFT].keys[row];
  anchor.index = (int32_t)row;
  const int64_t special = !pairs->labelled ? anchor.key : pairs->drops_itself ? row : -1;
  anchor.special = special < pairs->sides[GL_RIGHT].rows ? (int32_t)special : -1;
  anchor.kept = gl_anchor_is_kept(pairs, row);
  anchor.upstream = anchor.kept && pairs->backward ? gl_load_view(&pairs->output, row, 0) : 1;
  anchor.scale = gl_logit_scale(pairs) * gl_score_unit(pairs);
  anchor.bias = pairs->bias;
  if (pairs->bias_input.dtype != GPULOSS_ABSENT)
    anchor.bias += gl_load_view(&pairs->bias_input, 0, 0);
  return anchor;
}

/* `key` is the column's, if the loss has labels. */
GL_INLINE gl_relation gl_relate(const gl_pairs *pairs, const gl_anchor *anchor, int column,
                                int64_t key) {
  const bool special = column == anchor->special;
  const bool positive = pairs->labelled ? key == anchor->key : special;
  const bool unpaired = (column >= (int)pairs->sides[GL_RIGHT].rows) | (pairs->labelled & special);
  return unpaired ? GL_NO_PAIR : positive ? GL_POSITIVE : GL_NEGATIVE;
}

GL_INLINE int64_t gl_pairs_per_anchor(const gl_pairs *pairs) {
  return pairs->sides[GL_RIGHT].rows - pairs->drops_itself;
}

GL_INLINE double gl_squared_length(const gl_pairs *pairs, int side, int64_t row) {
  return gl_load(pairs->sides[side].squared_lengths, pairs->real_dtype, row);
}

/* `by_score` and `by_bias` are the sums of the row's gradient, with and without the stored score.
 */
GL_INLINE void gl_record_anchor(const gl_pairs *pairs, const gl_anchor *anchor, double term,
                                double count, double by_score, double by_bias) {
  if (anchor->index >= pairs->sides[GL_LEFT].rows) return;
  /* In a batch of one there is no pair to carry a NaN. */
  if (anchor->kept && isnan(gl_squared_length(pairs, GL_LEFT, anchor->index))) term = (double)NAN;
  const gl_anchor_totals totals = {term, count == 0 && isnan(term) ? 1 : count,
                                   anchor->kept ? 1.0 : 0.0, by_score * gl_score_unit(pairs),
                                   by_bias};
  pairs->anchor_totals[anchor->index] = totals;
  if (pairs->reduction == GPULOSS_NONE && !pairs->backward)
    gl_store_view(&pairs->output, anchor->index, 0, term);
}

GL_INLINE void gl_store_column(const gl_pairs *pairs, int64_t column, double term, double logsumexp,
                               double pull) {
  gl_store(pairs->columns.terms, pairs->real_dtype, column, term);
  gl_store(pairs->columns.logsumexp, pairs->real_dtype, column, logsumexp);
  gl_store(pairs->columns.pulls, pairs->real_dtype, column, pull);
}

GL_INLINE bool gl_is_last_strip(const gl_pairs *pairs, gl_rows rows) {
  return rows.first + rows.count == pairs->sides[GL_LEFT].padded_rows;
}

GL_INLINE gl_anchor_totals gl_totals_of_anchor(const gl_pairs *pairs, int64_t row) {
  gl_anchor_totals totals = pairs->anchor_totals[row];
  if (pairs->symmetric) totals.term += gl_load(pairs->columns.terms, pairs->real_dtype, row);
  return totals;
}

GL_INLINE void gl_write_totals(const gl_pairs *pairs, gl_anchor_totals all) {
  const double unit = pairs->strip_dtype == GPULOSS_FLOAT16 ? 1.0 / GL_FLOAT16_GAIN : 1;
  const double totals[GL_TOTALS] = {all.count, all.kept, all.by_scale, all.by_bias, unit};
  for (int i = 0; i < GL_TOTALS; i++) gl_store(pairs->totals, pairs->real_dtype, i, totals[i]);
  if (pairs->reduction != GPULOSS_NONE)
    gl_store_view(&pairs->output, 0, 0, gl_reduce(pairs, all.term, all.count));
}

/* Reads back what the row function wrote. */
GL_INLINE double gl_load_strip_gradient(const gl_pairs *pairs, int64_t row, int64_t column) {
  const int64_t columns = pairs->sides[GL_RIGHT].padded_rows;
  if (!pairs->splits_gradient)
    return gl_load(pairs->scores, pairs->strip_dtype, row * columns + column);
  return gl_load(pairs->gradient_halves, GPULOSS_BFLOAT16, 2 * row * columns + column) +
         gl_load(pairs->gradient_halves, GPULOSS_BFLOAT16, (2 * row + 1) * columns + column);
}

/* The end of the indices that gl_follow_short_rows takes. */
GL_INLINE int64_t gl_rows_to_follow(const gl_pairs *pairs) {
  const int64_t left = pairs->sides[GL_LEFT].rows, right = pairs->sides[GL_RIGHT].rows;
  return pairs->ranking != GL_HISTOGRAMS || !pairs->wants_gradient ? 0
         : left > right                                            ? left
                                                                   : right;
}

/* A row below the normalising floor has a length that varies, and is part of each distance in a
 * histogram. This adds the strip's share of that to row `index` of either side's sums. Such rows
 * are rare, so serial loops will do. */
GL_INLINE void gl_follow_short_rows(const gl_pairs *pairs, gl_rows rows, int64_t index) {
  for (int which = GL_LEFT; which <= GL_RIGHT; which++) {
    const gl_side *side = &pairs->sides[which];
    const bool anchor = which == GL_LEFT;
    if (!side->trained || index >= side->rows) continue;
    if (anchor && (index < rows.first || index >= rows.first + rows.count)) continue;
    if (!(side->tags[index] & GL_UNUSUAL_TAG && gl_squared_length(pairs, which, index) > 0))
      continue;
    double pull = 0;
    for (int64_t other = 0; other < (anchor ? pairs->sides[GL_RIGHT].rows : rows.count); other++) {
      pull += anchor ? gl_load_strip_gradient(pairs, index - rows.first, other)
                     : gl_load_strip_gradient(pairs, other, index);
    }
    for (int64_t column = 0; column < pairs->depth; column++) {
      const double element = gl_normalized(side, index, column, 1 / GL_SHORTEST_ROW);
      gl_store(side->sums, pairs->real_dtype, index * pairs->padded_depth + column,
               gl_load_sum(pairs, side, index, column) - pull * element);
    }
  }
}

#endif
