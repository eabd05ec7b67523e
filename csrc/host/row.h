/* One row of a rowwise loss, in `real`. */

typedef struct row_formula {
  double (*term)(const row_state *row, real *saved);
  real (*derivative)(int input, const real *x, bool at_label, const row_state *row);
  void (*accumulate)(const real *x, bool at_label, const row_state *row, real *sum);
  void (*find_peaks)(const real *x, const row_state *row, real *peak);
  void (*rebase)(const row_state *row, const real *peak, real *sum);
  gl_label_kind label;
  int softmaxes, peaks, sums, saved;
} row_formula;

typedef struct open_row {
  const row_formula *formula;
  const gl_plan *plan;
  gl_line inputs[GPULOSS_MAX_INPUTS];
  int64_t label;                         /* -1 without a class */
  real softmaxes[GPULOSS_MAX_INPUTS][2]; /* the largest logit and 1 / sum */
  row_state state;
} open_row;

static void read_element(const open_row *row, int64_t column, real *x) {
  for (int i = 0; i < GPULOSS_MAX_INPUTS; i++) {
    double value = gl_read(row->inputs[i], column);
    if (i < row->formula->softmaxes)
      value = exp(value - (double)row->softmaxes[i][0]) * (double)row->softmaxes[i][1];
    x[i] = (real)value;
  }
}

static void measure_softmax(const gl_plan *plan, gl_line logits, real *softmax) {
  real largest = -(real)INFINITY;
  for (int64_t column = 0; column < plan->width; column++)
    largest = fmax(largest, (real)gl_read(logits, column));
  gl_sum sum = {0, 0};
  for (int64_t column = 0; column < plan->width; column++)
    gl_add(&sum, exp(gl_read(logits, column) - (double)largest));
  softmax[0] = largest;
  softmax[1] = (real)(1 / gl_total(sum));
}

/* Sums columns `first` to `end` against their own peaks, which it leaves in the row's state.
 * `rests` get what rounding took from the sums. */
static void sum_part(open_row *row, int64_t first, int64_t end, real *sums, real *rests) {
  const row_formula *formula = row->formula;
  real x[GPULOSS_MAX_INPUTS], peak[GL_MAX_SUMS];
  for (int i = 0; i < formula->peaks; i++) row->state.peak[i] = -REAL_MAX;
  for (int64_t column = first; formula->peaks > 0 && column < end; column++) {
    read_element(row, column, x);
    formula->find_peaks(x, &row->state, peak);
    for (int i = 0; i < formula->peaks; i++) row->state.peak[i] = fmax(row->state.peak[i], peak[i]);
  }
  gl_sum totals[GL_MAX_SUMS] = {{0, 0}};
  for (int64_t column = first; formula->sums > 0 && column < end; column++) {
    real share[GL_MAX_SUMS] = {0};
    read_element(row, column, x);
    formula->accumulate(x, column == row->label, &row->state, share);
    for (int i = 0; i < formula->sums; i++) gl_add(&totals[i], (double)share[i]);
  }
  for (int i = 0; i < formula->sums; i++) {
    sums[i] = (real)gl_total(totals[i]);
    rests[i] = isfinite(sums[i]) ? (real)(gl_total(totals[i]) - (double)sums[i]) : 0;
  }
}

/* In two parts that are then merged as a GPU's threads merge theirs, so that a machine without a
 * GPU runs every step of a formula. */
static void sum_row(open_row *row) {
  const row_formula *formula = row->formula;
  const int64_t width = row->plan->width;
  real parts[4][GL_MAX_SUMS] = {{0}}, peak[GL_MAX_SUMS] = {0};
  sum_part(row, 0, width / 2, parts[0], parts[1]);
  const row_state before = row->state;
  sum_part(row, width / 2, width, parts[2], parts[3]);
  for (int i = 0; i < formula->peaks; i++) peak[i] = fmax(before.peak[i], row->state.peak[i]);
  for (int part = 0; formula->peaks > 0 && part < 4; part++)
    formula->rebase(part < 2 ? &before : &row->state, peak, parts[part]);
  for (int i = 0; i < formula->peaks; i++) row->state.peak[i] = peak[i];
  for (int i = 0; i < formula->sums; i++) {
    for (int part = 0; part < 4; part++) row->state.wide_sum[i] += (double)parts[part][i];
    row->state.sum[i] = (real)row->state.wide_sum[i];
  }
}

static real *statistics_of(const open_row *row, int64_t index) {
  const int count = 2 * row->formula->softmaxes + row->formula->saved;
  return (real *)row->plan->row_statistics + index * count;
}

static double row_term(open_row *row, int64_t index, bool kept) {
  const row_formula *formula = row->formula;
  double term = 0;
  real saved[GL_MAX_SAVED] = {0};
  if (kept) {
    for (int i = 0; i < formula->softmaxes; i++)
      measure_softmax(row->plan, row->inputs[i], row->softmaxes[i]);
    sum_row(row);
    term = formula->term(&row->state, saved);
  }
  if (row->plan->row_statistics) {
    real *next = statistics_of(row, index);
    for (int i = 0; i < 2 * formula->softmaxes; i++) *next++ = row->softmaxes[i / 2][i % 2];
    for (int i = 0; i < formula->saved; i++) *next++ = saved[i];
  }
  return term;
}

static void differentiate_row(open_row *row, int64_t index, gl_row place, bool kept) {
  const row_formula *formula = row->formula;
  const gl_plan *plan = row->plan;
  if (plan->row_statistics) {
    const real *next = statistics_of(row, index);
    for (int i = 0; i < 2 * formula->softmaxes; i++) row->softmaxes[i / 2][i % 2] = *next++;
    for (int i = 0; i < formula->saved; i++) row->state.saved[i] = *next++;
  }
  const double upstream = gl_row_upstream(plan, place);
  for (int i = 0; i < plan->input_count; i++) {
    const gl_line gradient = gl_line_of(plan, &plan->gradients[i], place);
    for (int64_t column = 0; gl_line_exists(gradient) && column < plan->width; column++) {
      real x[GPULOSS_MAX_INPUTS];
      read_element(row, column, x);
      const bool at_label = column == row->label;
      const bool reached = kept && (formula->sums > 0 || at_label);
      const real slope = formula->derivative(i, x, at_label, &row->state);
      gl_write(gradient, column, reached ? upstream * (double)slope : 0);
    }
  }
}

static gpuloss_status run_row(const row_formula *formula, const gl_plan *plan, int64_t index,
                              bool backward, gl_row_result *result, gpuloss_report *report) {
  const gl_row place = gl_split_row(plan, index);
  open_row row = {.formula = formula, .plan = plan, .label = -1};
  for (int i = 0; i < GPULOSS_MAX_INPUTS; i++)
    row.inputs[i] = gl_line_of(plan, &plan->inputs[i], place);
  for (int i = 0; i < GL_MAX_PARAMETERS; i++) row.state.parameter[i] = plan->PARAMETERS[i];
  row.state.inverse_width = (real)plan->inverse_width;

  bool kept = gl_row_is_kept(plan, place);
  if (kept && formula->label == GL_NUMBER) {
    row.state.label = (real)gl_read(gl_line_of(plan, &plan->label, place), 0);
  } else if (kept && formula->label != GL_NO_LABEL) {
    row.label = gl_read_class(plan, place, 0);
    kept = formula->label != GL_CLASS_OR_IGNORED || row.label != plan->ignore_index;
    if (kept) {
      if (row.label < 0 || row.label >= plan->width)
        return gl_reject_class(plan, row.label, report);
      row.state.picked = (real)gl_read(row.inputs[0], row.label);
      row.state.weight = (real)gl_read(row.inputs[1], row.label);
    }
  }
  if (backward) {
    differentiate_row(&row, index, place, kept);
  } else {
    const double count = plan->counts_weights ? (double)row.state.weight : 1;
    *result = (gl_row_result){row_term(&row, index, kept), kept ? count : 0};
  }
  return GPULOSS_OK;
}
