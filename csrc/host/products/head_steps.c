/* The host's steps for heads, as plain loops. */
#include "host/products/head_steps.h"

static gpuloss_status list_tokens(const gl_listing *listing, const gl_context *context) {
  (void)context;
  int64_t earlier = 0;
  for (int64_t row = 0; row < listing->rows; row++) {
    const bool kept = gl_load(listing->kept.data, listing->kept.dtype, row) != 0;
    gl_list_token(listing, row, kept, earlier);
    earlier += kept;
  }
  *listing->count = listing->compacts ? earlier : listing->rows;
  return GPULOSS_OK;
}

static gpuloss_status move_rows(const gl_move *move, const gl_context *context) {
  (void)context;
  for (int64_t index = 0; index < gl_moved_rows(move); index++) {
    const gl_moved_row row = gl_open_moved_row(move, index);
    for (int64_t column = 0; column < move->to.sizes[1]; column++)
      gl_move_element(move, &row, column);
  }
  return GPULOSS_OK;
}

static gpuloss_status pick(const gl_picking *picking, const gl_context *context) {
  for (int64_t row = 0; row < picking->logits.sizes[0]; row++) {
    for (int64_t index = 0; index < picking->ids.sizes[1]; index++) {
      const gl_pick place = gl_find_pick(picking, row, index);
      if (place.is_bad) return gl_fail(context->report, GPULOSS_BAD_DATA, GL_BAD_ID);
      if (!picking->backward) {
        gl_write_pick(picking, place);
      } else if (place.kept) {
        gl_add_to_pick(picking, place,
                       gl_load(picking->picked.data, picking->picked.dtype, place.picked));
      }
    }
  }
  return GPULOSS_OK;
}

const gl_head_steps gl_host_head_steps = {
    .list_tokens = list_tokens, .move_rows = move_rows, .pick = pick};
