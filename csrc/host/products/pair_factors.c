/* From the caller's matrices to the factors and back, as plain loops. */
#include "host/products/pairs.h"

static double length_of(const gl_pairs *pairs, int side, int64_t row) {
  if (gl_row_is_unused(pairs, side, row)) return 0;
  if (!gl_measures_rows(pairs)) return 1;
  const gl_view *matrix = &pairs->sides[side].matrix;
  double largest = 0, sum = 0;
  for (int64_t column = 0; column < pairs->depth; column++)
    largest = fmax(largest, fabs(gl_load_view(matrix, row, column)));
  const double scale = gl_length_scale(largest);
  for (int64_t column = 0; column < pairs->depth; column++) {
    const double value = gl_load_view(matrix, row, column) * scale;
    sum += value * value;
  }
  return gl_length(sum, scale);
}

gpuloss_status gl_host_prepare(const gl_pairs *pairs, const gl_context *context) {
  for (int index = 0; index < pairs->side_count; index++) {
    const gl_side *side = &pairs->sides[index];
    for (int64_t row = 0; row < side->padded_rows; row++) {
      const double length = length_of(pairs, index, row),
                   normalizer = gl_normalizer(pairs, index, row, length);
      if (!gl_row_mask_fits(pairs, index, row))
        return gl_fail(context->report, GPULOSS_BAD_DATA, GL_BAD_MASK);
      if (!gl_record_row(pairs, index, row, length))
        return gl_fail(context->report, GPULOSS_BAD_DATA,
                       "Target %lld is out of bounds for %lld keys.", (long long)side->keys[row],
                       (long long)pairs->sides[GL_RIGHT].rows);
      for (int64_t column = 0; column < pairs->padded_depth; column++) {
        const double value =
            column < pairs->depth ? gl_normalized(side, row, column, normalizer) : 0;
        const int64_t place = row * pairs->padded_depth + column;
        if (gl_zeroes_sums(pairs, side, row)) gl_store(side->sums, pairs->real_dtype, place, 0);
        if (side->values && !side->borrowed)
          gl_store(side->values, pairs->strip_dtype, place, value);
      }
    }
  }
  return GPULOSS_OK;
}

gpuloss_status gl_host_write_gradients(const gl_pairs *pairs, const gl_context *context) {
  (void)context;
  gl_store_number_gradients(pairs);
  for (int index = 0; index < pairs->side_count; index++) {
    const gl_side *side = &pairs->sides[index];
    for (int64_t row = 0; side->trained && row < side->rows; row++) {
      const double length = length_of(pairs, index, row),
                   normalizer = gl_normalizer(pairs, index, row, length);
      const double multiplier = gl_sum_multiplier(pairs, normalizer);
      double along = 0;
      for (int64_t column = 0; gl_is_projected(pairs, length) && column < pairs->depth; column++) {
        along +=
            gl_normalized(side, row, column, normalizer) * gl_load_sum(pairs, side, row, column);
      }
      for (int64_t column = 0; column < pairs->depth; column++) {
        const double radial = along == 0 ? 0 : along * gl_normalized(side, row, column, normalizer);
        const double sum = gl_load_sum(pairs, side, row, column) - radial;
        gl_store_view(&side->gradient, row, column, multiplier == 0 ? 0 : sum * multiplier);
      }
    }
  }
  return GPULOSS_OK;
}
