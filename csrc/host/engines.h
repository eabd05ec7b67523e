/* The host engines, and the formulas as they call them: in either precision, through doubles. */
#ifndef GL_HOST_ENGINES_H
#define GL_HOST_ENGINES_H

#include "core/backend.h"

typedef struct gl_pointwise_formula {
  double (*term)(const gl_plan *plan, const double *x);
  double (*derivative)(const gl_plan *plan, int input, const double *x);
} gl_pointwise_formula;

typedef struct gl_rowwise_formula {
  int softmaxes, sums;
  void (*accumulate)(const gl_plan *plan, const double *x, double *sum);
  double (*term)(const gl_plan *plan, const double *sum);
  double (*derivative)(const gl_plan *plan, int input, const double *x, const double *sum);
} gl_rowwise_formula;

typedef struct gl_formulas {
  const gl_pointwise_formula *pointwise;
  const gl_rowwise_formula *rowwise;
} gl_formulas;

extern const gl_formulas gl_float32_formulas, gl_float64_formulas;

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

gpuloss_status gl_host_pointwise(gl_plan *plan, bool backward, const gl_context *context);
gpuloss_status gl_host_rowwise(gl_plan *plan, bool backward, const gl_context *context);
gpuloss_status gl_host_normalize(const gl_fast_ap *loss, bool backward, const gl_context *context);
gpuloss_status gl_host_rank(const gl_fast_ap *loss, const gl_strip *strip,
                            const gl_context *context);

#endif
