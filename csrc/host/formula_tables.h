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
  real at[GL_MAX_INPUTS];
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

#define LIKELIHOOD_WRAPPERS(...) GL_LIKELIHOOD_AS(POINTWISE_WRAPPERS, __VA_ARGS__)
#define MONITORED_WRAPPERS(name, inputs, parameters, count)                                     \
  GL_MONITORED_AS(POINTWISE_WRAPPERS, name, inputs, parameters)                                 \
  static void name##_host_statistics(const gl_plan *plan, const double *x, double *statistic) { \
    const reals element = narrow(x, inputs);                                                    \
    real found[count];                                                                          \
    name##_statistics(element.at, plan->PARAMETERS, found);                                     \
    for (int i = 0; i < (count); i++) statistic[i] = (double)found[i];                          \
  }

#define ROW_FUNCTION(name, engine)                                                    \
  static gpuloss_status name##_row(const gl_plan *plan, int64_t index, bool backward, \
                                   gl_row_result *result, gpuloss_report *report) {   \
    return engine(&name##_formula, plan, index, backward, result, report);            \
  }
#define ROW_FORMULA(name, ...)                                                                   \
  static const row_formula name##_formula = {name##_term,  name##_derivative, name##_accumulate, \
                                             name##_peaks, name##_rebase,     __VA_ARGS__};

#define FIRST_PASS(name, inputs, parameters, label, weight, peaks, sums, saved, cancels) \
  ROW_FORMULA(name, label, peaks, sums, saved, 1, false, NULL)
#define SUMMED_ROW(name, ...) FIRST_PASS(name, __VA_ARGS__) ROW_FUNCTION(name, run_row)
#define STATISTICS_ROW(name, inputs, parameters, peaks, sums, saved, outputs, locates) \
  ROW_FORMULA(name, GL_CLASS_OR_IGNORED, peaks, sums, saved, outputs, locates, NULL)   \
  ROW_FUNCTION(name, run_row)
#define SECOND_PASS(name, inputs, parameters, label, weight, peaks, sums, saved, cancels) \
  ROW_FORMULA(name, label, peaks, sums, saved, 1, false, &softmaxes_formula)              \
  ROW_FUNCTION(name, run_row)
#define DIVERGENCE_ROW(name, inputs, parameters, takes_logs) \
  GL_SECOND_PASS(SECOND_PASS, name, inputs, parameters)
#define LIST_ROW(name, inputs)                                                 \
  static const list_formula name##_formula = {name##_term, name##_derivative}; \
  ROW_FUNCTION(name, run_list_row)

GL_POINTWISE_FORMULAS(POINTWISE_WRAPPERS)
GL_MONITORED_LOSSES(MONITORED_WRAPPERS)
GL_LIKELIHOODS(LIKELIHOOD_WRAPPERS)
GL_SUMMED_FORMULAS(SUMMED_ROW)
GL_STATISTICS_FORMULAS(STATISTICS_ROW)
GL_FIRST_PASS(FIRST_PASS)
GL_DIVERGENCE_FORMULAS(DIVERGENCE_ROW)
GL_LIST_LOSSES(LIST_ROW)

#define ENTRY(name, inputs, statistics) \
  [GL_FORMULA_##                        \
      name] = {inputs, name##_host_fault, name##_host_term, name##_host_derivative, statistics},
#define POINTWISE_ENTRY(name, inputs, ...) ENTRY(name, inputs, NULL)
#define MONITORED_ENTRY(name, inputs, ...) ENTRY(name, inputs, name##_host_statistics)
#define ROW_ENTRY(name, ...) [GL_FORMULA_##name] = name##_row,

static const gl_pointwise_formula pointwise[] = {GL_POINTWISE_FORMULAS(
    POINTWISE_ENTRY) GL_MONITORED_LOSSES(MONITORED_ENTRY) GL_LIKELIHOODS(POINTWISE_ENTRY)};
static const gl_row_function rows[] = {GL_SUMMED_FORMULAS(ROW_ENTRY) GL_STATISTICS_FORMULAS(
    ROW_ENTRY) GL_DIVERGENCE_FORMULAS(ROW_ENTRY) GL_LIST_LOSSES(ROW_ENTRY)};
