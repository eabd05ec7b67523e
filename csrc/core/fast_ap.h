/* FastAP's state on the strips engine, and the per-row steps that host and device share. */
#ifndef GL_CORE_FAST_AP_H
#define GL_CORE_FAST_AP_H

#include <string.h>

#include "core/strips.h"

/* As in F.normalize, a shorter row is divided by this instead of by its length. */
#define GL_SHORTEST_ROW 1e-12

typedef struct gl_view {
  void *data;
  int64_t row_stride, column_stride;
  int32_t dtype;
} gl_view;

typedef struct gl_fast_ap {
  int64_t rows, depth; /* without padding */
  int32_t bins, centers;
  gl_view embeddings, labels, mask;
  gl_view upstream; /* per anchor; absent means 1 */
  gl_view gradient; /* of the embeddings; absent if not wanted */
  gl_strips strips;

  /* One per row. */
  int64_t *keys;          /* equal where the labels are equal */
  double *lengths;        /* before normalising; NaN for a row that is not finite */
  void *squared_lengths;  /* real, after normalising: 1 unless the row is short */
  double *short_row_sums; /* of the scores' gradient over all of a short row's pairs */
  void *terms;            /* real */
  uint8_t *counted;
} gl_fast_ap;

GL_INLINE int64_t gl_view_index(const gl_view *view, int64_t row, int64_t column) {
  return row * view->row_stride + column * view->column_stride;
}

GL_INLINE double gl_load_view(const gl_view *view, int64_t row, int64_t column) {
  return gl_load(view->data, view->dtype, gl_view_index(view, row, column));
}

/* The sum of squares of float64 embeddings needs scaling to stay in range. */
GL_INLINE double gl_length_scale(double largest) { return largest > 1e100 ? 1e-200 : 1; }

GL_INLINE void gl_record_row(const gl_fast_ap *loss, int64_t row, double length) {
  const double normalized = length >= GL_SHORTEST_ROW ? 1 : length / GL_SHORTEST_ROW;
  loss->lengths[row] = length;
  gl_store(loss->squared_lengths, loss->strips.strip.dtype, row, normalized * normalized);
  loss->short_row_sums[row] = 0;
  if (loss->labels.dtype == GPULOSS_INT64) {
    loss->keys[row] = ((const int64_t *)loss->labels.data)[row * loss->labels.row_stride];
  } else {
    const double label = gl_load_view(&loss->labels, row, 0);
    const double unsigned_zero = label == 0 ? 0 : label;
    memcpy(&loss->keys[row], &unsigned_zero, sizeof(double));
  }
}

/* 0 in the padding, and in a row that is not finite: its NaN travels in its length, so that it
 * reaches only the anchors that are kept. */
GL_INLINE double gl_normalized(const gl_fast_ap *loss, int64_t row, int64_t column, double length) {
  if (row >= loss->rows || column >= loss->depth || isnan(length)) return 0;
  return gl_load_view(&loss->embeddings, row, column) * (1 / fmax(length, GL_SHORTEST_ROW));
}

GL_INLINE double gl_normalized_gradient(const gl_fast_ap *loss, int64_t row, int64_t column) {
  const gl_strips *strips = &loss->strips;
  return gl_load(strips->left.gradient, strips->strip.dtype, row * strips->depth + column);
}

/* `along` is the dot product of the normalised row with its gradient. A unit row loses that
 * component; a short row keeps it, and its length is part of every distance. */
GL_INLINE void gl_store_embedding_gradient(const gl_fast_ap *loss, int64_t row, int64_t column,
                                           double along) {
  const double length = loss->lengths[row];
  const double radial = length >= GL_SHORTEST_ROW ? along : loss->short_row_sums[row];
  const double gradient =
      gl_normalized_gradient(loss, row, column) - radial * gl_normalized(loss, row, column, length);
  gl_store(loss->gradient.data, loss->gradient.dtype, gl_view_index(&loss->gradient, row, column),
           length == 0 ? 0 : gradient * (1 / fmax(length, GL_SHORTEST_ROW)));
}

/* Adds this strip's share to short_row_sums. Short rows are rare, so a serial loop will do. */
GL_INLINE void gl_sum_short_row(const gl_fast_ap *loss, const gl_strip *strip, int64_t row) {
  const double length = loss->lengths[row];
  if (!(length > 0 && length < GL_SHORTEST_ROW)) return;
  double sum = 0;
  for (int64_t anchor = 0; anchor < strip->rows; anchor++)
    sum += gl_load_strip_gradient(strip, anchor, row);
  if (row >= strip->first && row < strip->first + strip->rows) {
    for (int64_t other = 0; other < loss->rows; other++)
      sum += gl_load_strip_gradient(strip, row - strip->first, other);
  }
  loss->short_row_sums[row] += sum;
}

GL_INLINE bool gl_anchor_is_kept(const gl_fast_ap *loss, int64_t row) {
  return row < loss->rows &&
         (loss->mask.dtype == GPULOSS_ABSENT || gl_load_view(&loss->mask, row, 0) != 0);
}

GL_INLINE double gl_anchor_upstream(const gl_fast_ap *loss, int64_t row) {
  return loss->upstream.dtype == GPULOSS_ABSENT ? 1 : gl_load_view(&loss->upstream, row, 0);
}

GL_INLINE void gl_record_term(const gl_fast_ap *loss, int64_t row, double term, bool counted) {
  if (row >= loss->rows) return;
  /* In a batch of one there is no pair to carry a NaN. */
  const bool poisoned = gl_anchor_is_kept(loss, row) && isnan(loss->lengths[row]);
  gl_store(loss->terms, loss->strips.strip.dtype, row, poisoned ? loss->lengths[row] : term);
  loss->counted[row] = counted || poisoned;
}

#endif
