/* The rowwise engine as plain loops. row.h and list_row.h do each row. */
#include "host/base/engines.h"

static const gl_precision *precision_of(const gl_plan *plan) {
  return plan->wide ? &gl_float64 : &gl_float32;
}

static gpuloss_status sum_group(const gl_plan *plan, int input, int64_t group,
                                gpuloss_report *report) {
  const gl_row lead = gl_split_row(plan, gl_row_of_group(plan, group, 0));
  const gl_line gradient = gl_line_of(plan, &plan->gradients[input], lead);
  for (int64_t first = 0; first < plan->width; first += GL_SUMMED_COLUMNS) {
    gl_sum sums[GL_SUMMED_COLUMNS] = {{0, 0}};
    gl_row_result wanted = {.sums = sums, .first = first, .input = input};
    for (int64_t member = 0; member < plan->group_size; member++)
      GL_TRY(precision_of(plan)->row(plan, gl_row_of_group(plan, group, member), true, &wanted,
                                     report));
    for (int64_t i = 0; i < GL_SUMMED_COLUMNS && first + i < plan->width; i++)
      gl_write(gradient, first + i, gl_total(sums[i]));
  }
  return GPULOSS_OK;
}

gpuloss_status gl_host_rowwise(gl_plan *plan, bool backward, const gl_context *context) {
  if (gl_guess_was_right(plan, true)) return GPULOSS_OK;
  for (int input = 0; input < plan->input_count; input++) {
    for (int64_t group = 0; plan->group_sums >> input & 1 && group < plan->groups; group++)
      GL_TRY(sum_group(plan, input, group, context->report));
  }
  gl_sum sum = {0, 0}, count = {0, 0};
  for (int64_t index = 0; index < plan->rows; index++) {
    const gl_row place = gl_split_row(plan, index);
    GL_TRY(gl_check_mask(gl_line_of(plan, &plan->mask, place), 0, context->report));
    gl_row_result row = {0};
    GL_TRY(precision_of(plan)->row(plan, index, backward, &row, context->report));
    if (!backward && plan->reduction == GPULOSS_NONE)
      gl_write(gl_line_of(plan, &plan->output, place), 0, row.term);
    gl_add(&sum, row.term);
    gl_add(&count, row.count);
  }
  if (!backward && plan->reduction != GPULOSS_NONE)
    gl_write_total(plan, gl_total(sum), gl_total(count));
  return GPULOSS_OK;
}

gpuloss_status gl_host_count_rows(gl_plan *plan, const gl_context *context) {
  gl_sum count = {0, 0};
  for (int64_t index = 0; index < plan->rows; index++) {
    const gl_row row = gl_split_row(plan, index);
    GL_TRY(gl_check_mask(gl_line_of(plan, &plan->mask, row), 0, context->report));
    bool kept = gl_row_is_kept(plan, row);
    double weight = 1;
    if (kept && plan->ignores) {
      const int64_t label = gl_read_class(plan, row, 0);
      kept = label != plan->ignore_index;
      if (kept && (label < 0 || label >= plan->width))
        return gl_reject_class(plan->width, label, context->report);
      if (kept && plan->counts_weights) weight = gl_read((gl_line){&plan->inputs[1], 0}, label);
    }
    if (plan->reduction == GPULOSS_NONE)
      gl_store(plan->output.data, plan->output.dtype, index, kept);
    gl_add(&count, kept ? weight : 0);
  }
  if (plan->reduction != GPULOSS_NONE) gl_write_total(plan, 0, gl_total(count));
  return GPULOSS_OK;
}
