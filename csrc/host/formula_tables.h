/* Instantiates every formula in `real`. The includer defines that, and PARAMETERS as the plan's
 * field of that type. */
#include "host/engines.h"
#include "losses/prelude.h"
#include "losses/table.h"

#include "losses/formulas.h"

typedef struct reals {
  real at[GL_MAX_SUMS];
} reals;

static reals narrow(const double *values, int count) {
  reals result = {{0}};
  for (int i = 0; i < count; i++) result.at[i] = (real)values[i];
  return result;
}

#define POINTWISE_WRAPPERS(name, inputs, ...)                                             \
  static double name##_host_term(const gl_plan *plan, const double *x) {                  \
    const reals element = narrow(x, inputs);                                              \
    return (double)name##_term(element.at, plan->PARAMETERS);                             \
  }                                                                                       \
  static double name##_host_derivative(const gl_plan *plan, int input, const double *x) { \
    const reals element = narrow(x, inputs);                                              \
    return (double)name##_derivative(input, element.at, plan->PARAMETERS);                \
  }

#define ROWWISE_WRAPPERS(name, inputs, parameter_count, softmaxes, sums, ...)             \
  static void name##_host_accumulate(const gl_plan *plan, const double *x, double *sum) { \
    const reals element = narrow(x, inputs);                                              \
    reals share = {{0}};                                                                  \
    name##_accumulate(element.at, plan->PARAMETERS, share.at);                            \
    for (int i = 0; i < (sums); i++) sum[i] += (double)share.at[i];                       \
  }                                                                                       \
  static double name##_host_term(const gl_plan *plan, const double *sum) {                \
    const reals row = narrow(sum, sums);                                                  \
    return (double)name##_term(row.at, plan->PARAMETERS);                                 \
  }                                                                                       \
  static double name##_host_derivative(const gl_plan *plan, int input, const double *x,   \
                                       const double *sum) {                               \
    const reals element = narrow(x, inputs), row = narrow(sum, sums);                     \
    return (double)name##_derivative(input, element.at, plan->PARAMETERS, row.at);        \
  }

#define POINTWISE_ENTRY(name, ...) {name##_host_term, name##_host_derivative},
#define ROWWISE_ENTRY(name, inputs, parameter_count, softmaxes, sums, ...) \
  {softmaxes, sums, name##_host_accumulate, name##_host_term, name##_host_derivative},

GL_POINTWISE_FORMULAS(POINTWISE_WRAPPERS)
GL_ROWWISE_LOSSES(ROWWISE_WRAPPERS)

static const gl_pointwise_formula pointwise[] = {GL_POINTWISE_FORMULAS(POINTWISE_ENTRY)};
static const gl_rowwise_formula rowwise[] = {GL_ROWWISE_LOSSES(ROWWISE_ENTRY)};
