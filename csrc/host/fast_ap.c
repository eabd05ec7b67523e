/* FastAP's steps as plain loops, in float64 on scores of either precision. */
#include "host/engines.h"
#include "losses/prelude.h"

typedef double real;
#include "losses/fast_ap.h"

enum { MAX_ENTRIES = 2 * (GPULOSS_MAX_BINS + 2) };

static double length_of(const gl_fast_ap *loss, int64_t row) {
  double largest = 0, sum = 0;
  for (int64_t column = 0; column < loss->depth; column++)
    largest = fmax(largest, fabs(gl_load_view(&loss->embeddings, row, column)));
  const double scale = gl_length_scale(largest);
  for (int64_t column = 0; column < loss->depth; column++) {
    const double value = gl_load_view(&loss->embeddings, row, column) * scale;
    sum += value * value;
  }
  return isinf(sum) ? (double)NAN : sqrt(sum) / scale;
}

static void normalize(const gl_fast_ap *loss) {
  const gl_strips *strips = &loss->strips;
  for (int64_t row = 0; row < strips->left.rows; row++) {
    const double length = row < loss->rows ? length_of(loss, row) : 0;
    if (row < loss->rows) gl_record_row(loss, row, length);
    for (int64_t column = 0; column < strips->depth; column++)
      gl_store_factor(strips, &strips->left, row, column, gl_normalized(loss, row, column, length));
  }
}

static void differentiate_normalize(const gl_fast_ap *loss) {
  for (int64_t row = 0; row < loss->rows; row++) {
    double along = 0;
    for (int64_t column = 0; column < loss->depth; column++)
      along += gl_normalized(loss, row, column, loss->lengths[row]) *
               gl_normalized_gradient(loss, row, column);
    for (int64_t column = 0; column < loss->depth; column++)
      gl_store_embedding_gradient(loss, row, column, along);
  }
}

gpuloss_status gl_host_normalize(const gl_fast_ap *loss, bool backward, const gl_context *context) {
  (void)context;
  if (backward) {
    differentiate_normalize(loss);
  } else {
    normalize(loss);
  }
  return GPULOSS_OK;
}

static inline int locate_pair(const gl_fast_ap *loss, const gl_strip *strip, int64_t anchor,
                              int64_t other, double *upper) {
  const int64_t index = (anchor - strip->first) * strip->columns + other;
  const double distance = gl_load(loss->squared_lengths, strip->dtype, anchor) +
                          gl_load(loss->squared_lengths, strip->dtype, other) -
                          2 * gl_load(strip->scores, strip->dtype, index);
  return fast_ap_locate(distance, loss->keys[anchor] == loss->keys[other], loss->bins,
                        loss->centers, upper);
}

static void rank_anchor(const gl_fast_ap *loss, const gl_strip *strip, int64_t anchor) {
  const bool kept = gl_anchor_is_kept(loss, anchor);
  double table[MAX_ENTRIES], slope[MAX_ENTRIES], upper, term = 0;
  int counted = 0;
  if (kept) {
    memset(table, 0, sizeof(double) * 2 * (size_t)(loss->bins + 2));
    for (int64_t other = 0; other < loss->rows; other++) {
      if (other == anchor) continue;
      const int entry = locate_pair(loss, strip, anchor, other, &upper);
      table[entry] += 1 - upper;
      table[entry + 2] += upper;
    }
    term = fast_ap_term(table, loss->bins, loss->centers, gl_anchor_upstream(loss, anchor),
                        strip->wants_gradient ? slope : NULL, &counted);
  }
  gl_record_term(loss, anchor, term, counted);
  for (int64_t other = 0; strip->wants_gradient && other < strip->columns; other++) {
    const bool paired = kept && other != anchor && other < loss->rows;
    gl_store(strip->scores, strip->dtype, (anchor - strip->first) * strip->columns + other,
             paired ? slope[locate_pair(loss, strip, anchor, other, &upper)] : 0);
  }
}

gpuloss_status gl_host_rank(const gl_fast_ap *loss, const gl_strip *strip,
                            const gl_context *context) {
  (void)context;
  for (int64_t row = 0; row < strip->rows; row++) rank_anchor(loss, strip, strip->first + row);
  for (int64_t row = 0; strip->wants_gradient && row < loss->rows; row++)
    gl_sum_short_row(loss, strip, row);
  return GPULOSS_OK;
}
