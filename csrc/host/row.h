/* One row of a rowwise loss, in `real`. */

typedef struct row_formula {
  double (*term)(const row_state *row, real *saved);
  real (*derivative)(int input, const real *x, bool at_label, const row_state *row);
  void (*accumulate)(const real *x, bool at_label, const row_state *row, real *sum);
  void (*find_peaks)(const real *x, const row_state *row, real *peak);
  void (*rebase)(const row_state *row, const real *peak, real *sum);
  gl_label_kind label;
  int peaks, sums, saved, outputs;
  bool locates;
  const struct row_formula *first_pass; /* or NULL */
} row_formula;

typedef struct open_row {
  const row_formula *formula;
  const gl_plan *plan;
  gl_line inputs[GL_MAX_INPUTS];
  int64_t label; /* -1 without a class */
  row_state state;
} open_row;

static void read_element(const open_row *row, int64_t column, real *x) {
  for (int i = 0; i < GL_MAX_INPUTS; i++) x[i] = (real)gl_read(row->inputs[i], column);
}

/* Sums columns `first` to `end` against their own peaks, which it leaves in the row's state.
 * `rests` get what rounding took from the sums. */
static void sum_part(open_row *row, int64_t first, int64_t end, real *sums, real *rests) {
  const row_formula *formula = row->formula;
  real x[GL_MAX_INPUTS], peak[GL_MAX_SUMS];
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
  return (real *)row->plan->row_statistics + index * row->formula->saved;
}

/* One of a row's several outputs. */
static gl_line output_line(const gl_plan *plan, gl_row place, int output) {
  gl_line line = gl_line_of(plan, &plan->output, place);
  line.offset += output * plan->output_step;
  return line;
}

static int64_t column_of_peak(const open_row *row) {
  real x[GL_MAX_INPUTS], peak[GL_MAX_SUMS];
  for (int64_t column = 0; column < row->plan->width; column++) {
    read_element(row, column, x);
    row->formula->find_peaks(x, &row->state, peak);
    if (peak[0] == row->state.peak[0]) return column;
  }
  return 0;
}

static double run_pass(open_row row, const row_formula *formula, real *saved) {
  row.formula = formula;
  sum_row(&row);
  const double term = formula->term(&row.state, saved);
  if (formula->locates) saved[formula->saved + formula->outputs - 2] = (real)column_of_peak(&row);
  return term;
}

static double row_term(open_row *row, int64_t index, gl_row place, bool kept) {
  const row_formula *formula = row->formula;
  real saved[GL_MAX_SAVED] = {0};
  if (kept && formula->first_pass) run_pass(*row, formula->first_pass, row->state.saved);
  const double term = kept ? run_pass(*row, formula, saved) : 0;
  for (int i = 0; row->plan->row_statistics && i < formula->saved; i++)
    statistics_of(row, index)[i] = saved[i];
  for (int output = 1; output < formula->outputs; output++)
    gl_write(output_line(row->plan, place, output), 0, (double)saved[formula->saved + output - 1]);
  return term;
}

static void differentiate_row(open_row *row, int64_t index, gl_row place, bool kept) {
  const row_formula *formula = row->formula;
  const gl_plan *plan = row->plan;
  for (int i = 0; i < formula->saved; i++) row->state.saved[i] = statistics_of(row, index)[i];
  for (int i = 0; formula->outputs > 1 && i < formula->outputs; i++)
    row->state.upstream[i] = (real)gl_read(output_line(plan, place, i), 0);
  const double upstream = formula->outputs > 1 ? 1 : gl_row_upstream(plan, place);
  gl_line gradients[GL_MAX_INPUTS];
  for (int i = 0; i < GL_MAX_INPUTS; i++)
    gradients[i] = gl_line_of(plan, &plan->gradients[i], place);
  for (int64_t column = 0; column < plan->width; column++) {
    real x[GL_MAX_INPUTS];
    read_element(row, column, x); /* once, since a gradient may replace its input */
    const bool at_label = column == row->label;
    const bool reached = kept && (formula->sums > 0 || at_label);
    for (int i = 0; i < GL_MAX_INPUTS; i++) {
      if (!gl_line_exists(gradients[i])) continue;
      const real slope = formula->derivative(i, x, at_label, &row->state);
      gl_write(gradients[i], column, reached ? upstream * (double)slope : 0);
    }
  }
}

static gpuloss_status run_row(const row_formula *formula, const gl_plan *plan, int64_t index,
                              bool backward, gl_row_result *result, gpuloss_report *report) {
  const gl_row place = gl_split_row(plan, index);
  open_row row = {.formula = formula, .plan = plan, .label = -1};
  for (int i = 0; i < GL_MAX_INPUTS; i++) row.inputs[i] = gl_line_of(plan, &plan->inputs[i], place);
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
    *result = (gl_row_result){row_term(&row, index, place, kept), kept ? count : 0};
  }
  return GPULOSS_OK;
}
