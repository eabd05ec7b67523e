/* Instantiates every formula in `real`. The includer defines that, and PARAMETERS as the plan's
 * field of that type. */
#include "host/engines.h"
#include "losses/prelude.h"

/* All formulas of a kind have one signature, of which each uses a part. */
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wunused-parameter"
#include "losses/formulas.h"
#pragma GCC diagnostic pop

#include "host/list_row.h"
#include "host/row.h"

typedef struct reals {
  real at[GPULOSS_MAX_INPUTS];
} reals;

static reals narrow(const double *values, int count) {
  reals result = {{0}};
  for (int i = 0; i < count; i++) result.at[i] = (real)values[i];
  return result;
}

#define POINTWISE_WRAPPERS(name, inputs, parameters, switches, weight, fault)             \
  static const char *name##_host_fault(const double *x) {                                 \
    const reals element = narrow(x, inputs);                                              \
    return fault(element.at);                                                             \
  }                                                                                       \
  static double name##_host_term(const gl_plan *plan, const double *x) {                  \
    const reals element = narrow(x, inputs);                                              \
    return (double)name##_term(element.at, plan->PARAMETERS);                             \
  }                                                                                       \
  static double name##_host_derivative(const gl_plan *plan, int input, const double *x) { \
    const reals element = narrow(x, inputs);                                              \
    return (double)name##_derivative(input, element.at, plan->PARAMETERS);                \
  }

#define ROW_FUNCTION(name, engine, type, ...)                                         \
  static gpuloss_status name##_row(const gl_plan *plan, int64_t index, bool backward, \
                                   gl_row_result *result, gpuloss_report *report) {   \
    static const type formula = {name##_term, name##_derivative, __VA_ARGS__};        \
    return engine(&formula, plan, index, backward, result, report);                   \
  }
#define SUMMED_ROW(name, inputs, parameters, label, weight, peaks, sums, saved, cancels)          \
  ROW_FUNCTION(name, run_row, row_formula, name##_accumulate, name##_peaks, name##_rebase, label, \
               0, peaks, sums, saved)
#define SOFTMAX_ROW(name, inputs, parameters, softmaxes, sums, term_sums, saved)                  \
  ROW_FUNCTION(name, run_row, row_formula, name##_accumulate, NULL, NULL, GL_NO_LABEL, softmaxes, \
               0, sums, saved)
#define LIST_ROW(name, inputs) ROW_FUNCTION(name, run_list_row, list_formula, )

GL_POINTWISE_FORMULAS(POINTWISE_WRAPPERS)
GL_SUMMED_FORMULAS(SUMMED_ROW)
GL_SOFTMAX_LOSSES(SOFTMAX_ROW)
GL_LIST_LOSSES(LIST_ROW)

#define POINTWISE_ENTRY(name, inputs, ...) \
  [GL_FORMULA_##name] = {inputs, name##_host_fault, name##_host_term, name##_host_derivative},
#define ROW_ENTRY(name, ...) [GL_FORMULA_##name] = name##_row,

static const gl_pointwise_formula pointwise[] = {GL_POINTWISE_FORMULAS(POINTWISE_ENTRY)};
static const gl_row_function rows[] = {GL_SUMMED_FORMULAS(ROW_ENTRY) GL_SOFTMAX_LOSSES(ROW_ENTRY)
                                           GL_LIST_LOSSES(ROW_ENTRY)};
