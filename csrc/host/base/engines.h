/* The host engines, and the formulas as they call them. */
#ifndef GL_HOST_BASE_ENGINES_H
#define GL_HOST_BASE_ENGINES_H

#include "core/call/registry.h"
#include "core/plan/backend.h"

/* A compensated sum: a serial one would lose digits that torch's float64 keeps. */
typedef struct gl_sum {
  double value, lost;
} gl_sum;

static inline void gl_add(gl_sum *sum, double term) {
  const double next = sum->value + term;
  const double taken = next - sum->value;
  sum->lost += (sum->value - (next - taken)) + (term - taken);
  sum->value = next;
}

static inline double gl_total(gl_sum sum) {
  return isfinite(sum.value) ? sum.value + sum.lost : sum.value;
}

enum { GL_SUMMED_COLUMNS = 256 }; /* at a time, since the library allocates nothing */

/* What a rowwise loss found for one row. Given `sums`, backward only adds to those: the gradient by
 * one input, in the columns from `first` on. */
typedef struct gl_row_result {
  double term, count;
  gl_sum *sums;
  int64_t first;
  int input;
} gl_row_result;

/* The plan's formula in one precision, through doubles. `x` has GL_MAX_INPUTS numbers. */
typedef struct gl_precision {
  const char *(*fault)(const gl_plan *plan, const double *x);
  double (*term)(const gl_plan *plan, const double *x);
  double (*derivative)(const gl_plan *plan, int input, const double *x);
  void (*statistics)(const gl_plan *plan, const double *x, double *statistic);
  /* Writes the gradients if `backward`. */
  gpuloss_status (*row)(const gl_plan *plan, int64_t index, bool backward, gl_row_result *result,
                        gpuloss_report *report);
} gl_precision;

extern const gl_precision gl_float32, gl_float64;

static inline const gl_entry *gl_entry_of(const gl_plan *plan) {
  return gl_entry_at((size_t)plan->formula);
}

/* One row of an operand. */
typedef struct gl_line {
  const gl_operand *operand;
  int64_t offset;
} gl_line;

static inline gl_line gl_line_of(const gl_plan *plan, const gl_operand *operand, gl_row row) {
  return (gl_line){operand, gl_row_offset(plan, operand, row)};
}

static inline bool gl_line_exists(gl_line line) { return line.operand->dtype != GPULOSS_ABSENT; }

static inline double gl_read(gl_line line, int64_t column) {
  const gl_operand *operand = line.operand;
  return gl_load(operand->data, operand->dtype, line.offset + column * operand->column_stride);
}

static inline void gl_write(gl_line line, int64_t column, double value) {
  const gl_operand *operand = line.operand;
  gl_store(operand->data, operand->dtype, line.offset + column * operand->column_stride, value);
}

/* Of a rowwise plan. */
static inline bool gl_row_is_kept(const gl_plan *plan, gl_row row) {
  return gl_read(gl_line_of(plan, &plan->mask, row), 0) != 0;
}

static inline double gl_row_upstream(const gl_plan *plan, gl_row row) {
  return plan->reduction == GPULOSS_NONE ? gl_read(gl_line_of(plan, &plan->output, row), 0)
                                         : gl_reduced_upstream(plan);
}

static inline int64_t gl_read_class(const gl_plan *plan, gl_row row, int64_t column) {
  const gl_operand *label = &plan->label;
  return gl_load_class(label->data, label->dtype,
                       gl_row_offset(plan, label, row) + column * label->column_stride);
}

static inline gpuloss_status gl_check_mask(gl_line mask, int64_t column, gpuloss_report *report) {
  if (gl_fits_a_mask(gl_read(mask, column), mask.operand->dtype)) return GPULOSS_OK;
  return gl_fail(report, GPULOSS_BAD_DATA, GL_BAD_MASK);
}

static inline gpuloss_status gl_reject_class(int64_t classes, int64_t label,
                                             gpuloss_report *report) {
  return gl_fail(report, GPULOSS_BAD_DATA, "Target %lld is out of bounds for %lld classes.",
                 (long long)label, (long long)classes);
}

gpuloss_status gl_host_count_rows(gl_plan *plan, const gl_context *context);
gpuloss_status gl_host_pointwise(gl_plan *plan, bool backward, const gl_context *context);
gpuloss_status gl_host_rowwise(gl_plan *plan, bool backward, const gl_context *context);

#endif
