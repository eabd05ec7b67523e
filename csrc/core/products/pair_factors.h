/* From the caller's matrices to the factors and back, as steps that host and device share. */
#ifndef GL_CORE_PRODUCTS_PAIR_FACTORS_H
#define GL_CORE_PRODUCTS_PAIR_FACTORS_H

#include <string.h>

#include "core/products/pairs.h"

/* As in F.normalize, a shorter row is divided by this instead of by its length. */
#define GL_SHORTEST_ROW 1e-12

enum { GL_UNUSUAL_TAG = 0x8000, GL_SPLIT_EXPONENT = 13 };

GL_INLINE int64_t gl_view_index(const gl_view *view, int64_t row, int64_t column) {
  return row * view->row_stride + column * view->column_stride;
}

GL_INLINE double gl_load_view(const gl_view *view, int64_t row, int64_t column) {
  return gl_load(view->data, view->dtype, gl_view_index(view, row, column));
}

GL_INLINE void gl_store_view(const gl_view *view, int64_t row, int64_t column, double value) {
  gl_store(view->data, view->dtype, gl_view_index(view, row, column), value);
}

GL_INLINE bool gl_anchor_is_kept(const gl_pairs *pairs, int64_t row) {
  return row < pairs->sides[GL_LEFT].rows && gl_load_view(&pairs->mask, row, 0) != 0;
}

GL_INLINE bool gl_row_mask_fits(const gl_pairs *pairs, int side, int64_t row) {
  return side != GL_LEFT || row >= pairs->sides[side].rows ||
         gl_fits_a_mask(gl_load_view(&pairs->mask, row, 0), pairs->mask.dtype);
}

/* Padding, or a masked anchor that nothing else ranks. It becomes zero, lest a NaN in it spread. */
GL_INLINE bool gl_row_is_unused(const gl_pairs *pairs, int side, int64_t row) {
  const bool only_anchor = side == GL_LEFT && pairs->side_count == 2 && !pairs->symmetric;
  return only_anchor ? !gl_anchor_is_kept(pairs, row) : row >= pairs->sides[side].rows;
}

/* The sum of squares of float64 embeddings needs scaling to stay in range. */
GL_INLINE double gl_length_scale(double largest) { return largest > 1e100 ? 1e-200 : 1; }

GL_INLINE double gl_length(double scaled_squares, double scale) {
  return isinf(scaled_squares) ? (double)NAN : sqrt(scaled_squares) / scale;
}

/* Otherwise a row's length is taken for 1. That of an unused row is 0. */
GL_INLINE bool gl_measures_rows(const gl_pairs *pairs) {
  return pairs->normalizes || pairs->labelled;
}

/* What a row is multiplied by. */
GL_INLINE double gl_normalizer(const gl_pairs *pairs, int side, int64_t row, double length) {
  if (!pairs->normalizes) return gl_row_is_unused(pairs, side, row) ? 0 : 1;
  return length == 0 ? 0 : 1 / (length < GL_SHORTEST_ROW ? GL_SHORTEST_ROW : length);
}

GL_INLINE double gl_normalized(const gl_side *side, int64_t row, int64_t column,
                               double normalizer) {
  return normalizer == 0 ? 0 : gl_load_view(&side->matrix, row, column) * normalizer;
}

/* The power of two that a row is multiplied by on its way to float16, given its `largest` finite
 * element. Split, that goes near the top of the range, which keeps the low halves out of the
 * subnormals. Whole, it is only made small enough that no score can overflow. */
GL_INLINE double gl_magnifier(const gl_pairs *pairs, float largest) {
  const int top =
      pairs->splits_scores ? GL_SPLIT_EXPONENT : 6 - ilogbf((float)pairs->padded_depth * 2) / 2;
  const int exponent = top - ilogbf(largest > 0 ? largest : 1);
  const int most = pairs->splits_scores ? 126 : 0; /* its inverse is a normal float32 */
  return ldexp(1.0, exponent < most ? exponent : most);
}

/* The same for every normalised row. */
GL_INLINE double gl_unit_row_magnifier(const gl_pairs *pairs) {
  return pairs->normalizes && pairs->splits_scores ? 1 << GL_SPLIT_EXPONENT : 1;
}

/* Whether the first product replaces them. With labels, more than one step adds to a row. */
GL_INLINE bool gl_overwrites_sums(const gl_pairs *pairs, const gl_side *side) {
  return side->trained && !pairs->labelled;
}

GL_INLINE bool gl_zeroes_sums(const gl_pairs *pairs, const gl_side *side, int64_t row) {
  return side->sums && !gl_overwrites_sums(pairs, side) && (row < side->rows || !side->in_place);
}

/* Labels are compared as integers if both sides' are, and otherwise as float64. */
GL_INLINE int64_t gl_key_of(const gl_pairs *pairs, int side, int64_t row) {
  const gl_view *labels = &pairs->sides[side].labels;
  if (labels->dtype == GPULOSS_ABSENT) return row;
  if (!gl_is_floating(labels->dtype) && !gl_is_floating(pairs->sides[!side].labels.dtype)) {
    if (labels->dtype != GPULOSS_INT64) return (int64_t)gl_load_view(labels, row, 0);
    return ((const int64_t *)labels->data)[row * labels->row_stride];
  }
  const double label = gl_load_view(labels, row, 0), unsigned_zero = label == 0 ? 0 : label;
  if (isnan(label)) return INT64_MAX - 2 * row - side; /* the bits of a NaN that equals no other */
  int64_t key;
  memcpy(&key, &unsigned_zero, sizeof key);
  return key;
}

/* A hash of the key, and a mark on what is not a unit row. Two bytes thus tell most columns to be
 * ordinary negatives. */
GL_INLINE uint16_t gl_tag_of(int64_t key, double squared_length) {
  const uint16_t hash = (uint16_t)((uint64_t)key * UINT64_C(0x9e3779b97f4a7c15) >> 49);
  return squared_length == 1 ? hash : hash | GL_UNUSUAL_TAG;
}

/* Returns false for a target that is out of range. */
GL_INLINE bool gl_record_row(const gl_pairs *pairs, int index, int64_t row, double length) {
  const gl_side *side = &pairs->sides[index];
  const double normalized = !pairs->normalizes          ? length
                            : length >= GL_SHORTEST_ROW ? 1
                                                        : length / GL_SHORTEST_ROW;
  const bool used = !gl_row_is_unused(pairs, index, row);
  const int64_t key = used ? gl_key_of(pairs, index, row) : -1;
  gl_store(side->squared_lengths, pairs->real_dtype, row, normalized * normalized);
  side->keys[row] = key;
  side->tags[row] = gl_tag_of(key, pairs->normalizes ? normalized * normalized : 1);
  if (side->normalizers) side->normalizers[row] = gl_normalizer(pairs, index, row, length);
  if (!used || pairs->labelled || pairs->ranking == GL_SIGMOIDS) return true;
  return key >= (pairs->shard ? -1 : 0) && key < pairs->sides[GL_RIGHT].rows;
}

GL_INLINE double gl_saved_total(const gl_pairs *pairs, int which) {
  return gl_load(pairs->totals, pairs->real_dtype, which);
}

GL_INLINE double gl_logit_scale(const gl_pairs *pairs) {
  return pairs->scale * gl_load_view(&pairs->scale_input, 0, 0);
}

/* The loss, given the sum of the terms and what they count. */
GL_INLINE double gl_reduce(const gl_pairs *pairs, double sum, double count) {
  const double both_ways = pairs->symmetric ? sum / 2 : sum;
  if (pairs->reduction != GPULOSS_MEAN) return both_ways;
  if (pairs->counts_terms && count == 0) return 0;
  if (pairs->has_host_divisor) return both_ways / pairs->host_divisor;
  const bool divided = pairs->divisor.dtype != GPULOSS_ABSENT;
  return both_ways / (divided ? gl_load_view(&pairs->divisor, 0, 0) : count);
}

/* What the totals' derivatives are multiplied by. Unreduced, they hold the upstream gradient. */
GL_INLINE double gl_outer_upstream(const gl_pairs *pairs) {
  if (gl_saved_total(pairs, GL_TOTAL_KEPT) == 0) return 0;
  if (pairs->reduction == GPULOSS_NONE) return 1;
  return gl_reduce(pairs, gl_load_view(&pairs->output, 0, 0),
                   gl_saved_total(pairs, GL_TOTAL_COUNT));
}

/* The same for a row of the sums. A zero row has no gradient, nor has any if no anchor is kept. */
GL_INLINE double gl_sum_multiplier(const gl_pairs *pairs, double normalizer) {
  if (normalizer == 0 || gl_saved_total(pairs, GL_TOTAL_KEPT) == 0) return 0;
  const double unit = gl_saved_total(pairs, GL_TOTAL_UNIT);
  return gl_outer_upstream(pairs) * gl_logit_scale(pairs) * unit * normalizer;
}

GL_INLINE float gl_sum_factor(const gl_side *side, int64_t row) {
  return side->sum_factors ? side->sum_factors[row] : 1;
}

GL_INLINE double gl_load_sum(const gl_pairs *pairs, const gl_side *side, int64_t row,
                             int64_t column) {
  return gl_load(side->sums, pairs->real_dtype, row * pairs->padded_depth + column);
}

/* A row that was divided by its own length loses the component along itself. */
GL_INLINE bool gl_is_projected(const gl_pairs *pairs, double length) {
  return pairs->normalizes && length >= GL_SHORTEST_ROW;
}

GL_INLINE void gl_store_number_gradients(const gl_pairs *pairs) {
  const bool any = gl_saved_total(pairs, GL_TOTAL_KEPT) != 0;
  const double upstream = gl_outer_upstream(pairs);
  if (pairs->scale_gradient.dtype != GPULOSS_ABSENT) {
    const double by_scale = gl_saved_total(pairs, GL_TOTAL_BY_SCALE) * pairs->scale;
    gl_store_view(&pairs->scale_gradient, 0, 0, any ? upstream * by_scale : 0);
  }
  if (pairs->bias_gradient.dtype != GPULOSS_ABSENT)
    gl_store_view(&pairs->bias_gradient, 0, 0, upstream * gl_saved_total(pairs, GL_TOTAL_BY_BIAS));
}

#endif
