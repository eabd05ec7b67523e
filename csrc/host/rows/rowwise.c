/* The rowwise engine as plain loops. row.h and list_row.h do each row. */
#include "host/base/engines.h"

gpuloss_status gl_host_rowwise(gl_plan *plan, bool backward, const gl_context *context) {
  if (gl_guess_was_right(plan, true)) return GPULOSS_OK;
  const gl_precision *precision = plan->wide ? &gl_float64 : &gl_float32;
  gl_sum sum = {0, 0}, count = {0, 0};
  for (int64_t index = 0; index < plan->rows; index++) {
    const gl_row place = gl_split_row(plan, index);
    GL_TRY(gl_check_mask(gl_line_of(plan, &plan->mask, place), 0, context->report));
    gl_row_result row = {0, 0};
    GL_TRY(precision->row(plan, index, backward, &row, context->report));
    if (!backward && plan->reduction == GPULOSS_NONE)
      gl_write(gl_line_of(plan, &plan->output, place), 0, row.term);
    gl_add(&sum, row.term);
    gl_add(&count, row.count);
  }
  if (!backward && plan->reduction != GPULOSS_NONE)
    gl_write_total(plan, gl_total(sum), gl_total(count));
  return GPULOSS_OK;
}
