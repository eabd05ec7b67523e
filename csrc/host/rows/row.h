/* One row of a rowwise loss, in `real`. */

typedef struct open_row {
  const gl_loss *loss;
  const row_steps *steps;
  const gl_plan *plan;
  gl_line inputs[GL_MAX_INPUTS];
  int64_t label; /* -1 without a class */
  row_state state;
} open_row;

static place place_of(const open_row *row, int64_t column) {
  return (place){column, column == row->label};
}

/* Returns the transform's slope. */
static real transform(const open_row *row, int64_t column, real *logit) {
  if (!row->steps->transform) return 1;
  *logit = row->steps->transform(*logit, place_of(row, column), &row->state);
  return row->steps->transform_slope(*logit, place_of(row, column), &row->state);
}

/* Likewise. */
static real read_element(const open_row *row, int64_t column, real *x) {
  for (int i = 0; i < GL_MAX_INPUTS; i++) x[i] = (real)gl_read(row->inputs[i], column);
  return transform(row, column, x);
}

/* Sums columns `first` to `end` against their own peaks, which it leaves in the row's state.
 * `rests` get what rounding took from the sums. */
static void sum_part(open_row *row, int64_t first, int64_t end, real *sums, real *rests) {
  const gl_loss *loss = row->loss;
  real x[GL_MAX_INPUTS], peak[GL_MAX_SUMS];
  for (int i = 0; i < loss->peaks; i++) row->state.peak[i] = -REAL_MAX;
  for (int64_t column = first; loss->peaks > 0 && column < end; column++) {
    read_element(row, column, x);
    row->steps->peaks(x, &row->state, peak);
    for (int i = 0; i < loss->peaks; i++) row->state.peak[i] = fmax(row->state.peak[i], peak[i]);
  }
  gl_sum totals[GL_MAX_SUMS] = {{0, 0}};
  for (int64_t column = first; loss->sums > 0 && column < end; column++) {
    real share[GL_MAX_SUMS] = {0};
    read_element(row, column, x);
    row->steps->accumulate(x, place_of(row, column), &row->state, share);
    for (int i = 0; i < loss->sums; i++) gl_add(&totals[i], (double)share[i]);
  }
  for (int i = 0; i < loss->sums; i++) {
    sums[i] = (real)gl_total(totals[i]);
    rests[i] = isfinite(sums[i]) ? (real)(gl_total(totals[i]) - (double)sums[i]) : 0;
  }
}

/* In two parts that are then merged as a GPU's threads merge theirs, so that a machine without a
 * GPU runs every step of a formula. */
static void sum_row(open_row *row) {
  const gl_loss *loss = row->loss;
  const int64_t width = row->plan->width;
  real parts[4][GL_MAX_SUMS] = {{0}}, peak[GL_MAX_SUMS] = {0};
  sum_part(row, 0, width / 2, parts[0], parts[1]);
  const row_state before = row->state;
  sum_part(row, width / 2, width, parts[2], parts[3]);
  for (int i = 0; i < loss->peaks; i++) peak[i] = fmax(before.peak[i], row->state.peak[i]);
  for (int part = 0; loss->peaks > 0 && part < 4; part++)
    row->steps->rebase(part < 2 ? &before : &row->state, peak, parts[part]);
  for (int i = 0; i < loss->peaks; i++) row->state.peak[i] = peak[i];
  for (int i = 0; i < loss->sums; i++) {
    for (int part = 0; part < 4; part++) row->state.wide_sum[i] += (double)parts[part][i];
    row->state.sum[i] = (real)row->state.wide_sum[i];
  }
}

static real *statistics_of(const open_row *row, int64_t index) {
  return (real *)row->plan->row_statistics + index * row->loss->saved;
}

/* One of a row's several outputs. */
static gl_line output_line(const gl_plan *plan, gl_row where, int output) {
  gl_line line = gl_line_of(plan, &plan->output, where);
  line.offset += output * plan->output_step;
  return line;
}

static int64_t column_of_peak(const open_row *row) {
  real x[GL_MAX_INPUTS], peak[GL_MAX_SUMS];
  for (int64_t column = 0; column < row->plan->width; column++) {
    read_element(row, column, x);
    row->steps->peaks(x, &row->state, peak);
    if (peak[0] == row->state.peak[0]) return column;
  }
  return 0;
}

static double run_pass(open_row row, const declaration *pass, real *saved) {
  row.loss = &pass->loss;
  row.steps = &pass->row;
  sum_row(&row);
  if (row.label >= 0) transform(&row, row.label, &row.state.picked);
  const double term = row.steps->term(&row.state, saved);
  if (row.loss->locates)
    saved[row.loss->saved + gl_count_outputs(row.loss) - 2] = (real)column_of_peak(&row);
  return term;
}

static double row_term(open_row *row, const declaration *own, int64_t index, gl_row where,
                       bool kept) {
  const gl_loss *loss = row->loss;
  real saved[GL_MAX_SAVED] = {0};
  if (kept && own->row.first_pass) run_pass(*row, own->row.first_pass, row->state.saved);
  const double term = kept ? run_pass(*row, own, saved) : 0;
  for (int i = 0; row->plan->row_statistics && i < loss->saved; i++)
    statistics_of(row, index)[i] = saved[i];
  for (int output = 1; output < gl_count_outputs(loss); output++)
    gl_write(output_line(row->plan, where, output), 0, (double)saved[loss->saved + output - 1]);
  return term;
}

static void differentiate_row(open_row *row, int64_t index, gl_row where, bool kept,
                              const gl_row_result *wanted) {
  const gl_loss *loss = row->loss;
  const gl_plan *plan = row->plan;
  const int outputs = gl_count_outputs(loss);
  for (int i = 0; i < loss->saved; i++) row->state.saved[i] = statistics_of(row, index)[i];
  for (int i = 0; outputs > 1 && i < outputs; i++)
    row->state.upstream[i] = (real)gl_read(output_line(plan, where, i), 0);
  const double upstream = outputs > 1 ? 1 : gl_row_upstream(plan, where);
  gl_line gradients[GL_MAX_INPUTS];
  for (int i = 0; i < GL_MAX_INPUTS; i++)
    gradients[i] = gl_line_of(plan, &plan->gradients[i], where);
  for (int64_t column = wanted->first; column < plan->width; column++) {
    if (wanted->sums && column == wanted->first + GL_SUMMED_COLUMNS) break;
    real x[GL_MAX_INPUTS];
    /* Once, since a gradient may replace its input. */
    const real inner = read_element(row, column, x);
    const place at = place_of(row, column);
    const bool reached = kept && (loss->sums > 0 || at.is_label);
    for (int i = 0; i < GL_MAX_INPUTS; i++) {
      const bool is_written = gl_line_exists(gradients[i]) && !(plan->group_sums >> i & 1);
      if (wanted->sums ? i != wanted->input : !is_written) continue;
      const real slope = row->steps->derivative(i, x, at, &row->state) * (i == 0 ? inner : 1);
      const double gradient = reached ? upstream * (double)slope : 0;
      if (is_written) gl_write(gradients[i], column, gradient);
      if (wanted->sums) gl_add(&wanted->sums[column - wanted->first], gradient);
    }
  }
}

static gpuloss_status run_row(const declaration *own, const gl_plan *plan, int64_t index,
                              bool backward, gl_row_result *result, gpuloss_report *report) {
  const gl_row where = gl_split_row(plan, index);
  const gl_label_kind label = gl_label_of(&own->loss);
  open_row row = {.loss = &own->loss, .steps = &own->row, .plan = plan, .label = -1};
  for (int i = 0; i < GL_MAX_INPUTS; i++) row.inputs[i] = gl_line_of(plan, &plan->inputs[i], where);
  for (int i = 0; i < GL_MAX_PARAMETERS; i++) row.state.parameter[i] = plan->PARAMETERS[i];
  row.state.inverse_width = (real)plan->inverse_width;

  bool kept = gl_row_is_kept(plan, where);
  if (kept && label == GL_NUMBER) {
    row.state.label = (real)gl_read(gl_line_of(plan, &plan->label, where), 0);
    const char *fault = own->row.fault ? own->row.fault(row.state.label, plan->width) : NULL;
    if (fault) return gl_fail(report, GPULOSS_BAD_DATA, "%s", fault);
  } else if (kept && label != GL_NO_LABEL) {
    row.label = gl_read_class(plan, where, 0);
    kept = label != GL_CLASS_OR_IGNORED || row.label != plan->ignore_index;
    if (kept) {
      if (row.label < 0 || row.label >= plan->width)
        return gl_reject_class(plan->width, row.label, report);
      row.state.picked = (real)gl_read(row.inputs[0], row.label);
      row.state.weight = (real)gl_read(row.inputs[1], row.label);
    }
  }
  if (backward) {
    differentiate_row(&row, index, where, kept, result);
  } else {
    const double count = plan->counts_weights ? (double)row.state.weight : 1;
    *result =
        (gl_row_result){.term = row_term(&row, own, index, where, kept), .count = kept ? count : 0};
  }
  return GPULOSS_OK;
}
