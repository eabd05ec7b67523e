/* The pointwise engine as plain loops. */
#include "host/engines.h"

/* As on the GPU, a float32 result that is not finite is retried in float64. */
static double term_of(const gl_plan *plan, const double *x) {
  if (!plan->wide) {
    const double term = gl_float32_formulas.pointwise[plan->formula].term(plan, x);
    if (isfinite(term)) return term;
  }
  return gl_float64_formulas.pointwise[plan->formula].term(plan, x);
}

static double derivative_of(const gl_plan *plan, int input, const double *x) {
  if (!plan->wide) {
    const double slope = gl_float32_formulas.pointwise[plan->formula].derivative(plan, input, x);
    if (isfinite(slope)) return slope;
  }
  return gl_float64_formulas.pointwise[plan->formula].derivative(plan, input, x);
}

typedef struct lines {
  gl_line inputs[GL_MAX_INPUTS], gradients[GL_MAX_INPUTS], mask, output;
} lines;

static lines lines_of(const gl_plan *plan, int64_t index) {
  const gl_row row = gl_split_row(plan, index);
  lines result = {.mask = gl_line_of(plan, &plan->mask, row),
                  .output = gl_line_of(plan, &plan->output, row)};
  for (int i = 0; i < GL_MAX_INPUTS; i++) {
    result.inputs[i] = gl_line_of(plan, &plan->inputs[i], row);
    result.gradients[i] = gl_line_of(plan, &plan->gradients[i], row);
  }
  return result;
}

static const gl_pointwise_formula *formula_of(const gl_plan *plan) {
  return &gl_float64_formulas.pointwise[plan->formula];
}

/* Returns false for a masked element. The weight follows the formula's inputs. */
static bool read_element(const gl_plan *plan, const lines *row, int64_t column, double *x) {
  for (int i = 0; i <= formula_of(plan)->inputs; i++) x[i] = gl_read(row->inputs[i], column);
  return gl_read(row->mask, column) != 0;
}

static gpuloss_status forward(const gl_plan *plan, gpuloss_report *report) {
  gl_sum sum = {0, 0}, count = {0, 0};
  for (int64_t index = 0; index < plan->rows; index++) {
    const lines row = lines_of(plan, index);
    for (int64_t column = 0; column < plan->width; column++) {
      double x[GL_MAX_INPUTS] = {0};
      const bool kept = read_element(plan, &row, column, x);
      const char *fault = kept ? formula_of(plan)->fault(x) : NULL;
      if (fault) return gl_fail(report, GPULOSS_BAD_DATA, "%s", fault);
      const double weight = x[formula_of(plan)->inputs];
      const double term = kept ? weight * term_of(plan, x) : 0;
      if (plan->reduction == GPULOSS_NONE) gl_write(row.output, column, term);
      gl_add(&sum, term);
      if (kept) gl_add(&count, plan->counts_weights ? weight : 1);
    }
  }
  if (plan->reduction != GPULOSS_NONE) gl_write_total(plan, gl_total(sum), gl_total(count));
  return GPULOSS_OK;
}

static double weighted_derivative(const gl_plan *plan, int input, const double *x) {
  const int weight = formula_of(plan)->inputs;
  if (input == weight) return term_of(plan, x) - gl_saved_mean_term(plan);
  return x[weight] * derivative_of(plan, input, x);
}

static void differentiate(const gl_plan *plan) {
  const bool reduced = plan->reduction != GPULOSS_NONE;
  const double shared_upstream = reduced ? gl_reduced_upstream(plan) : 0;
  for (int64_t index = 0; index < plan->rows; index++) {
    const lines row = lines_of(plan, index);
    for (int64_t column = 0; column < plan->width; column++) {
      double x[GL_MAX_INPUTS] = {0};
      const bool kept = read_element(plan, &row, column, x);
      const double upstream = reduced ? shared_upstream : gl_read(row.output, column);
      for (int i = 0; i < plan->input_count; i++) {
        if (gl_line_exists(row.gradients[i]))
          gl_write(row.gradients[i], column, kept ? upstream * weighted_derivative(plan, i, x) : 0);
      }
    }
  }
}

gpuloss_status gl_host_pointwise(gl_plan *plan, bool backward, const gl_context *context) {
  if (!backward) return forward(plan, context->report);
  if (!gl_guess_was_right(plan, true)) differentiate(plan);
  return GPULOSS_OK;
}
