/* The shares of an anchor's term that come from two whole rows, on the host and on the device. */
#ifndef GL_CORE_PRODUCTS_PAIR_PARTNERS_H
#define GL_CORE_PRODUCTS_PAIR_PARTNERS_H

#include <float.h>

#include "core/products/pair_anchors.h"

enum { GL_FARTHEST_POSITIVE, GL_NEAREST_NEGATIVE };

/* The squares of two rows' difference and of their sum, after any normalising. */
typedef struct gl_chords {
  double apart, together;
} gl_chords;

GL_INLINE double gl_factor_at(const gl_pairs *pairs, int index, int64_t row, int64_t column) {
  const gl_side *side = &pairs->sides[index];
  return gl_normalized(side, row, column, side->normalizers[row]);
}

/* Over every `step`th element from `first` on. */
GL_INLINE gl_chords gl_sum_chords(const gl_pairs *pairs, int64_t anchor, int64_t partner, int first,
                                  int step) {
  gl_chords chords = {0, 0};
  for (int column = first; column < (int)pairs->depth; column += step) {
    const double own = gl_factor_at(pairs, GL_LEFT, anchor, column),
                 other = gl_factor_at(pairs, GL_RIGHT, partner, column);
    chords.apart += (own - other) * (own - other);
    chords.together += (own + other) * (own + other);
  }
  return chords;
}

/* Parallel rows differ by the rounding of their normalisers, in a direction that means nothing. */
GL_INLINE double gl_settled(const gl_pairs *pairs, double squared_chord) {
  return pairs->normalizes && squared_chord < 64 * DBL_EPSILON * DBL_EPSILON ? 0 : squared_chord;
}

GL_INLINE void gl_record_partner(const gl_pairs *pairs, int64_t slot, int32_t column, double pull) {
  pairs->partners.columns[slot] = pull == 0 ? -1 : column;
  pairs->partners.pulls[slot] = pull;
}

/* Returns the own class's cosine with its margins, and in `slope` the derivative by the cosine. */
GL_INLINE double gl_cosine_with_margin(const gl_pairs *pairs, int64_t anchor, int64_t partner,
                                       gl_chords chords, double *slope) {
  const gl_margins *margins = &pairs->margins;
  const double slack = (1 - gl_squared_length(pairs, GL_LEFT, anchor)) +
                       (1 - gl_squared_length(pairs, GL_RIGHT, partner));
  const double cosine = (chords.together - chords.apart) / 4;
  const double sine =
      sqrt((gl_settled(pairs, chords.apart) + slack) * (chords.together + slack)) / 2;
  *slope = 1;
  if (cosine < -margins->cosine) return cosine - margins->drop - margins->additive;
  *slope = margins->cosine + (sine == 0 ? 0 : margins->sine * cosine / sine);
  return cosine * margins->cosine - sine * margins->sine - margins->additive;
}

/* Products cannot order squared distances that differ by less than this, where `column` is the
 * anchor's hardest by them. The rows themselves then decide. */
GL_INLINE double gl_products_doubt(const gl_pairs *pairs, int64_t anchor, int32_t column) {
  if (column < 0) return 0;
  const double epsilon = pairs->real_dtype == GPULOSS_FLOAT64 ? DBL_EPSILON : (double)FLT_EPSILON;
  const double size =
      gl_squared_length(pairs, GL_LEFT, anchor) + gl_squared_length(pairs, GL_RIGHT, column);
  return 2 * epsilon * sqrt((double)pairs->depth + 64) * size;
}

GL_INLINE int gl_partner_kind(gl_relation relation) {
  return relation == GL_POSITIVE ? GL_FARTHEST_POSITIVE : GL_NEAREST_NEGATIVE;
}

GL_INLINE bool gl_is_of_kind(gl_relation relation, int kind) {
  return relation != GL_NO_PAIR && gl_partner_kind(relation) == kind;
}

/* The larger is the harder for both kinds. */
GL_INLINE double gl_hardness(int kind, double farness) {
  return kind == GL_FARTHEST_POSITIVE ? farness : -farness;
}

/* Then the products that chose a partner may have overflowed. */
GL_INLINE bool gl_is_too_long(const gl_pairs *pairs, int side, int64_t row) {
  const double most = pairs->real_dtype == GPULOSS_FLOAT64 ? DBL_MAX : (double)FLT_MAX;
  return row >= 0 && gl_squared_length(pairs, side, row) > most / 4;
}

/* Takes both partners' columns, of which either may be -1, and their squared distances. Returns the
 * term, and records the partners of the strip's `row`. */
GL_INLINE double gl_hardest_triplet(const gl_pairs *pairs, const gl_anchor *anchor, int64_t row,
                                    const int32_t *columns, const double *squares, double *count) {
  const double far = sqrt(gl_settled(pairs, squares[GL_FARTHEST_POSITIVE])),
               near = sqrt(gl_settled(pairs, squares[GL_NEAREST_NEGATIVE]));
  const double excess = far - near + pairs->margins.additive, small = exp(-fabs(excess));
  double term = excess > 0 ? excess : 0, slope = excess > 0;
  if (pairs->margins.soft) {
    term += log1p(small);
    slope = (excess > 0 ? 1 : small) / (1 + small);
  }
  *count = columns[GL_FARTHEST_POSITIVE] >= 0 && columns[GL_NEAREST_NEGATIVE] >= 0;
  if (*count == 0) term = slope = 0;
  const bool overflows = gl_is_too_long(pairs, GL_LEFT, anchor->index) ||
                         gl_is_too_long(pairs, GL_RIGHT, columns[0]) ||
                         gl_is_too_long(pairs, GL_RIGHT, columns[1]);
  if (isnan(excess) || (overflows && *count != 0)) term = slope = (double)NAN;
  const double pull = slope == 0 ? 0 : slope * anchor->upstream;
  gl_record_partner(pairs, 2 * row + GL_FARTHEST_POSITIVE, columns[GL_FARTHEST_POSITIVE],
                    far == 0 ? 0 : pull / far);
  gl_record_partner(pairs, 2 * row + GL_NEAREST_NEGATIVE, columns[GL_NEAREST_NEGATIVE],
                    near == 0 ? 0 : -pull / near);
  return term;
}

/* The row of one side that a slot of the strip's partners joins, or -1. */
GL_INLINE int32_t gl_row_of_slot(const gl_pairs *pairs, int side, gl_rows rows, int slot) {
  const int32_t column = pairs->partners.columns[slot];
  return side == GL_RIGHT || column < 0 ? column
                                        : (int32_t)rows.first + slot / pairs->partners.per_anchor;
}

/* How much of a row is in its partners' gradient. A cosine's has none, but where the part along the
 * row is projected out later, taking the difference now saves the digits of what is left. */
GL_INLINE double gl_own_share(const gl_pairs *pairs, int side, int64_t row) {
  return pairs->ranking == GL_HARDEST_PAIRS || gl_squared_length(pairs, side, row) == 1;
}

GL_INLINE void gl_add_to_sum(const gl_pairs *pairs, int index, int64_t row, int64_t column,
                             double gradient) {
  const gl_side *side = &pairs->sides[index];
  const double gain = pairs->strip_dtype == GPULOSS_FLOAT16 ? GL_FLOAT16_GAIN : 1;
  gl_store(
      side->sums, pairs->real_dtype, row * pairs->padded_depth + column,
      gl_load_sum(pairs, side, row, column) + gradient * gain / (double)gl_sum_factor(side, row));
}

#endif
