/* The pointwise engine as plain loops. */
#include "host/base/engines.h"

/* As on the GPU, a float32 result that is not finite is retried in float64. */
static double term_of(const gl_plan *plan, const double *x) {
  if (!plan->wide) {
    const double term = gl_float32.term(plan, x);
    if (isfinite(term)) return term;
  }
  return gl_float64.term(plan, x);
}

static double derivative_of(const gl_plan *plan, int input, const double *x) {
  if (!plan->wide) {
    const double slope = gl_float32.derivative(plan, input, x);
    if (isfinite(slope)) return slope;
  }
  return gl_float64.derivative(plan, input, x);
}

typedef struct lines {
  gl_line inputs[GL_MAX_INPUTS], gradients[GL_MAX_INPUTS], mask, output;
  int weight; /* its place in `x`, after the formula's inputs */
} lines;

static lines lines_of(const gl_plan *plan, int64_t index) {
  const gl_row row = gl_split_row(plan, index);
  lines result = {.mask = gl_line_of(plan, &plan->mask, row),
                  .output = gl_line_of(plan, &plan->output, row),
                  .weight = gl_entry_of(plan)->info.input_count};
  for (int i = 0; i < GL_MAX_INPUTS; i++) {
    result.inputs[i] = gl_line_of(plan, &plan->inputs[i], row);
    result.gradients[i] = gl_line_of(plan, &plan->gradients[i], row);
  }
  return result;
}

/* Returns false for a masked element. */
static bool read_element(const gl_plan *plan, const lines *row, int64_t column, double *x) {
  x[row->weight] = 1;
  for (int i = 0; i < plan->input_count; i++) x[i] = gl_read(row->inputs[i], column);
  return gl_read(row->mask, column) != 0;
}

static void add_statistics(const gl_plan *plan, const double *x, gl_sum *sums) {
  double found[GPULOSS_MAX_STATISTICS], wide[GPULOSS_MAX_STATISTICS];
  (plan->wide ? &gl_float64 : &gl_float32)->statistics(plan, x, found);
  for (int i = 0; i < plan->statistic_count; i++) {
    const bool retry = !plan->wide && !isfinite(found[i]);
    if (retry) gl_float64.statistics(plan, x, wide);
    gl_add(&sums[i], retry ? wide[i] : found[i]);
  }
}

static gpuloss_status forward(const gl_plan *plan, gpuloss_report *report) {
  gl_sum sum = {0, 0}, count = {0, 0}, statistics[GPULOSS_MAX_STATISTICS] = {{0, 0}};
  for (int64_t index = 0; index < plan->rows; index++) {
    const lines row = lines_of(plan, index);
    for (int64_t column = 0; column < plan->width; column++) {
      double x[GL_MAX_INPUTS + 1] = {0};
      GL_TRY(gl_check_mask(row.mask, column, report));
      const bool kept = read_element(plan, &row, column, x);
      const char *fault = kept ? gl_float64.fault(plan, x) : NULL;
      if (fault) return gl_fail(report, GPULOSS_BAD_DATA, "%s", fault);
      const double weight = x[row.weight];
      const double term = kept ? weight * term_of(plan, x) : 0;
      if (plan->reduction == GPULOSS_NONE) gl_write(row.output, column, term);
      gl_add(&sum, term);
      if (kept) gl_add(&count, plan->counts_weights ? weight : 1);
      if (kept && plan->statistic_count > 0) add_statistics(plan, x, statistics);
    }
  }
  if (plan->reduction != GPULOSS_NONE) gl_write_total(plan, gl_total(sum), gl_total(count));
  for (int i = 0; i < plan->statistic_count; i++)
    gl_write_statistic(plan, i, gl_total(statistics[i]), gl_total(count));
  return GPULOSS_OK;
}

static double weighted_derivative(const gl_plan *plan, int input, int weight, const double *x) {
  if (input == weight) return term_of(plan, x) - gl_saved_mean_term(plan);
  return x[weight] * derivative_of(plan, input, x);
}

static double slope_at(const gl_plan *plan, const lines *row, int64_t column, int input,
                       double reduced_upstream) {
  double x[GL_MAX_INPUTS + 1] = {0};
  if (!read_element(plan, row, column, x)) return 0;
  if (plan->scales && x[0] == 0) return x[0]; /* with its sign, as after a right guess */
  const bool reduced = plan->reduction != GPULOSS_NONE;
  const double upstream = reduced_upstream * (reduced ? 1 : gl_read(row->output, column));
  if (plan->zero_cancels && upstream == 0) return 0;
  return upstream * weighted_derivative(plan, input, row->weight, x);
}

/* Sums `count` columns from `first` on over the rows, each on its own or all together. */
static void sum_gradient(const gl_plan *plan, int input, double upstream, int64_t first,
                         int64_t count) {
  const bool together = (plan->whole_sums >> input & 1) != 0;
  gl_sum sums[GL_SUMMED_COLUMNS] = {{0, 0}};
  for (int64_t index = 0; index < plan->rows; index++) {
    const lines row = lines_of(plan, index);
    for (int64_t i = 0; i < count; i++)
      gl_add(&sums[together ? 0 : i], slope_at(plan, &row, first + i, input, upstream));
  }
  const gl_line gradient = {&plan->gradients[input], 0};
  for (int64_t i = 0; i < (together ? 1 : count); i++)
    gl_write(gradient, first + i, gl_total(sums[i]));
}

static void differentiate(const gl_plan *plan) {
  const double upstream =
      plan->reduction != GPULOSS_NONE || plan->scales ? gl_reduced_upstream(plan) : 1;
  for (int input = 0; input < plan->input_count; input++) {
    if (plan->gradients[input].dtype == GPULOSS_ABSENT) continue;
    if (plan->whole_sums >> input & 1) {
      sum_gradient(plan, input, upstream, 0, plan->width);
    } else if (plan->column_sums >> input & 1) {
      for (int64_t first = 0; first < plan->width; first += GL_SUMMED_COLUMNS) {
        const int64_t left = plan->width - first;
        sum_gradient(plan, input, upstream, first,
                     left < GL_SUMMED_COLUMNS ? left : GL_SUMMED_COLUMNS);
      }
    } else {
      for (int64_t index = 0; index < plan->rows; index++) {
        const lines row = lines_of(plan, index);
        for (int64_t column = 0; column < plan->width; column++)
          gl_write(row.gradients[input], column, slope_at(plan, &row, column, input, upstream));
      }
    }
  }
}

gpuloss_status gl_host_pointwise(gl_plan *plan, bool backward, const gl_context *context) {
  if (!backward) return forward(plan, context->report);
  if (!(plan->scales ? gl_scales_by_one(plan) : gl_guess_was_right(plan, true)))
    differentiate(plan);
  return GPULOSS_OK;
}
