/* The host's table of steps for pairs, and those that follow the row function. */
#include "host/products/pairs.h"

static void add_up_totals(const gl_pairs *pairs) {
  gl_sum terms = {0};
  gl_anchor_totals all = {0};
  for (int64_t row = 0; row < pairs->sides[GL_LEFT].rows; row++) {
    const gl_anchor_totals one = gl_totals_of_anchor(pairs, row);
    gl_add(&terms, one.term);
    all = (gl_anchor_totals){gl_total(terms), all.count + one.count, all.kept + one.kept,
                             all.by_scale + one.by_scale, all.by_bias + one.by_bias};
  }
  gl_write_totals(pairs, all);
}

static gpuloss_status close_strip(const gl_pairs *pairs, gl_rows rows, const gl_context *context) {
  (void)context;
  for (int64_t row = 0; row < gl_rows_to_follow(pairs); row++)
    gl_follow_short_rows(pairs, rows, row);
  if (gl_is_last_strip(pairs, rows)) add_up_totals(pairs);
  return GPULOSS_OK;
}

static gpuloss_status add_partners(const gl_pairs *pairs, int side, gl_rows rows,
                                   const gl_context *context) {
  (void)context;
  for (int slot = 0; slot < rows.count * pairs->partners.per_anchor; slot++) {
    const int32_t row = gl_row_of_slot(pairs, side, rows, slot),
                  other = gl_row_of_slot(pairs, !side, rows, slot);
    for (int64_t column = 0; row >= 0 && column < pairs->depth; column++) {
      const double own = gl_own_share(pairs, side, row) * gl_factor_at(pairs, side, row, column);
      gl_add_to_sum(
          pairs, side, row, column,
          pairs->partners.pulls[slot] * (own - gl_factor_at(pairs, !side, other, column)));
    }
  }
  return GPULOSS_OK;
}

const gl_pair_steps gl_host_pair_steps = {.prepare = gl_host_prepare,
                                          .sum_columns = gl_host_sum_columns,
                                          .merge_columns = gl_host_merge_columns,
                                          .rank = gl_host_rank,
                                          .close = close_strip,
                                          .add_partners = add_partners,
                                          .write_gradients = gl_host_write_gradients};
