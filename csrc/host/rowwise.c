/* The rowwise engine as plain loops. */
#include "host/engines.h"

typedef struct row_state {
  const gl_plan *plan;
  const gl_rowwise_formula *formula;
  gl_row row;
  bool kept;
  gl_line inputs[GPULOSS_MAX_INPUTS];
  double statistics[2 * GPULOSS_MAX_INPUTS + GL_MAX_SUMS]; /* as in gl_plan.row_statistics */
  int statistic_count;
} row_state;

static row_state open_row(const gl_plan *plan, int64_t index) {
  const gl_formulas *formulas = plan->wide ? &gl_float64_formulas : &gl_float32_formulas;
  row_state state = {
      .plan = plan, .formula = &formulas->rowwise[plan->formula], .row = gl_split_row(plan, index)};
  const gl_line mask = gl_line_of(plan, &plan->mask, state.row);
  state.kept = !gl_line_exists(mask) || gl_read(mask, 0) != 0;
  state.statistic_count = 2 * state.formula->softmaxes + state.formula->sums;
  for (int i = 0; i < GPULOSS_MAX_INPUTS; i++)
    state.inputs[i] = gl_line_of(plan, &plan->inputs[i], state.row);
  return state;
}

static double *sums_of(row_state *state) {
  return state->statistics + (state->statistic_count - state->formula->sums);
}

static void measure_softmax(const gl_plan *plan, gl_line logits, double *statistics) {
  double largest = -(double)INFINITY;
  for (int64_t column = 0; column < plan->width; column++)
    largest = fmax(largest, gl_read(logits, column));
  gl_sum sum = {0, 0};
  for (int64_t column = 0; column < plan->width; column++)
    gl_add(&sum, exp(gl_read(logits, column) - largest));
  /* Rounded as it will be saved, so that backward sees the same probabilities. */
  const double inverse = 1 / gl_total(sum);
  statistics[0] = largest;
  statistics[1] = plan->wide ? inverse : (double)(float)inverse;
}

static void read_element(const row_state *state, int64_t column, double *x) {
  const double *softmax = state->statistics;
  for (int i = 0; i < state->plan->input_count; i++, softmax += 2) {
    x[i] = gl_read(state->inputs[i], column);
    if (i < state->formula->softmaxes) x[i] = exp(x[i] - softmax[0]) * softmax[1];
  }
}

static double row_term(row_state *state) {
  const gl_plan *plan = state->plan;
  for (int64_t i = 0; i < state->formula->softmaxes; i++)
    measure_softmax(plan, state->inputs[i], &state->statistics[2 * i]);
  for (int64_t column = 0; column < plan->width; column++) {
    double x[GPULOSS_MAX_INPUTS];
    read_element(state, column, x);
    state->formula->accumulate(plan, x, sums_of(state));
  }
  return state->formula->term(plan, sums_of(state));
}

static void forward(const gl_plan *plan) {
  gl_sum sum = {0, 0};
  int64_t kept_count = 0;
  for (int64_t index = 0; index < plan->rows; index++) {
    row_state state = open_row(plan, index);
    const double term = state.kept ? row_term(&state) : 0;
    for (int i = 0; plan->row_statistics && i < state.statistic_count; i++)
      gl_store(plan->row_statistics, gl_real_dtype(plan->wide), index * state.statistic_count + i,
               state.statistics[i]);
    if (plan->reduction == GPULOSS_NONE)
      gl_write(gl_line_of(plan, &plan->output, state.row), 0, term);
    gl_add(&sum, term);
    kept_count += state.kept;
  }
  if (plan->reduction != GPULOSS_NONE) gl_write_total(plan, gl_total(sum), (double)kept_count);
}

static void differentiate(const gl_plan *plan) {
  for (int64_t index = 0; index < plan->rows; index++) {
    row_state state = open_row(plan, index);
    for (int i = 0; i < state.statistic_count; i++)
      state.statistics[i] = gl_load(plan->row_statistics, gl_real_dtype(plan->wide),
                                    index * state.statistic_count + i);
    const double upstream = plan->reduction == GPULOSS_NONE
                                ? gl_read(gl_line_of(plan, &plan->output, state.row), 0)
                                : gl_reduced_upstream(plan);
    for (int i = 0; i < plan->input_count; i++) {
      const gl_line gradient = gl_line_of(plan, &plan->gradients[i], state.row);
      for (int64_t column = 0; gl_line_exists(gradient) && column < plan->width; column++) {
        double x[GPULOSS_MAX_INPUTS];
        read_element(&state, column, x);
        const double slope = state.formula->derivative(plan, i, x, sums_of(&state));
        gl_write(gradient, column, state.kept ? upstream * slope : 0);
      }
    }
  }
}

gpuloss_status gl_host_rowwise(gl_plan *plan, bool backward, const gl_context *context) {
  (void)context;
  if (backward) {
    differentiate(plan);
  } else {
    forward(plan);
  }
  return GPULOSS_OK;
}
