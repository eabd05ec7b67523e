/* One row of a loss over a list of classes, in `real`. */

typedef struct class_list {
  const gl_plan *plan;
  gl_row row;
  int64_t length;
} class_list;

static int64_t times_listed(const class_list *list, int64_t label) {
  int64_t times = 0;
  for (int64_t i = 0; i < list->length; i++)
    times += gl_read_class(list->plan, list->row, i) == label;
  return times;
}

/* With no memory to mark the listed classes in, it looks them up for this many columns at a time.
 */
enum { LIST_WINDOW = 4096 };

static void mark_listed(const class_list *list, int64_t first, bool *listed) {
  for (int i = 0; i < LIST_WINDOW && first + i < list->plan->width; i++) listed[i] = false;
  for (int64_t i = 0; i < list->length; i++) {
    const int64_t offset = gl_read_class(list->plan, list->row, i) - first;
    if (offset >= 0 && offset < LIST_WINDOW) listed[offset] = true;
  }
}

/* Adds the terms, or their slopes, of one listed score against every unlisted class. */
static double against_unlisted(const element_steps *formula, const class_list *list, int64_t label,
                               bool slopes) {
  const gl_line scores = gl_line_of(list->plan, &list->plan->inputs[0], list->row);
  const real inverse_width = (real)list->plan->inverse_width;
  real x[2] = {0, (real)gl_read(scores, label)};
  bool listed[LIST_WINDOW];
  gl_sum sum = {0, 0};
  for (int64_t column = 0; column < list->plan->width; column++) {
    if (column % LIST_WINDOW == 0) mark_listed(list, column, listed);
    if (listed[column % LIST_WINDOW]) continue;
    x[0] = (real)gl_read(scores, column);
    gl_add(&sum, (double)(slopes ? formula->derivative(0, x, &inverse_width)
                                 : formula->term(x, &inverse_width)));
  }
  return gl_total(sum);
}

static void differentiate_list_row(const element_steps *formula, const class_list *list) {
  const gl_plan *plan = list->plan;
  const gl_line scores = gl_line_of(plan, &plan->inputs[0], list->row);
  const gl_line gradient = gl_line_of(plan, &plan->gradients[0], list->row);
  const double upstream = list->length > 0 ? gl_row_upstream(plan, list->row) : 0;
  const real inverse_width = (real)plan->inverse_width;
  for (int64_t column = 0; gl_line_exists(gradient) && column < plan->width; column++) {
    const int64_t times = times_listed(list, column);
    double slope = times > 0 ? -(double)times * against_unlisted(formula, list, column, true) : 0;
    for (int64_t i = 0; times == 0 && i < list->length; i++) {
      const real x[2] = {(real)gl_read(scores, column),
                         (real)gl_read(scores, gl_read_class(plan, list->row, i))};
      slope += (double)formula->derivative(0, x, &inverse_width);
    }
    gl_write(gradient, column, upstream * slope);
  }
}

static gpuloss_status run_list_row(const element_steps *formula, const gl_plan *plan, int64_t index,
                                   bool backward, gl_row_result *result, gpuloss_report *report) {
  class_list list = {plan, gl_split_row(plan, index), 0};
  const bool kept = gl_row_is_kept(plan, list.row);
  /* torch checks past the list's end on the CPU, though not on CUDA. */
  for (int64_t column = 0; kept && column < plan->width; column++) {
    const int64_t label = gl_read_class(plan, list.row, column);
    if (label < -1 || label >= plan->width) return gl_reject_class(plan->width, label, report);
    list.length += label >= 0 && list.length == column;
  }
  if (backward) {
    differentiate_list_row(formula, &list);
    return GPULOSS_OK;
  }
  *result = (gl_row_result){.count = kept};
  for (int64_t i = 0; i < list.length; i++)
    result->term += against_unlisted(formula, &list, gl_read_class(plan, list.row, i), false);
  return GPULOSS_OK;
}
