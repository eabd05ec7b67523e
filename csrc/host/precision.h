/* Calls the formulas in `real`. The includer defines that, PARAMETERS as the plan's field of that
 * type, and DECLARATION(name) as what instance.c exports. */
#include "formulas/prelude.h"
#include "host/base/engines.h"

#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wunused-parameter"
#include "formulas/steps.h"
#pragma GCC diagnostic pop

#include "host/rows/list_row.h"
#include "host/rows/row.h"

#define DECLARE(name) extern const declaration *const DECLARATION(name);
GL_LOSSES(DECLARE)

static const declaration *declaration_of(const gl_plan *plan) {
#define ADDRESS(name) &DECLARATION(name),
  static const declaration *const *const all[] = {GL_LOSSES(ADDRESS)};
  return *all[plan->formula];
}

typedef struct reals {
  real at[GL_MAX_INPUTS];
} reals;

static reals narrow(const double *x) {
  reals result;
  for (int i = 0; i < GL_MAX_INPUTS; i++) result.at[i] = (real)x[i];
  return result;
}

static const char *fault(const gl_plan *plan, const double *x) {
  const element_steps *steps = &declaration_of(plan)->element;
  return steps->fault ? steps->fault(narrow(x).at) : NULL;
}

static double term(const gl_plan *plan, const double *x) {
  return (double)declaration_of(plan)->element.term(narrow(x).at, plan->PARAMETERS);
}

static double derivative(const gl_plan *plan, int input, const double *x) {
  return (double)declaration_of(plan)->element.derivative(input, narrow(x).at, plan->PARAMETERS);
}

static void statistics(const gl_plan *plan, const double *x, double *statistic) {
  real found[GPULOSS_MAX_STATISTICS];
  declaration_of(plan)->element.statistics(narrow(x).at, plan->PARAMETERS, found);
  for (int i = 0; i < plan->statistic_count; i++) statistic[i] = (double)found[i];
}

static gpuloss_status row(const gl_plan *plan, int64_t index, bool backward, gl_row_result *result,
                          gpuloss_report *report) {
  const declaration *own = declaration_of(plan);
  return own->loss.engine == GL_LISTS
             ? run_list_row(&own->element, plan, index, backward, result, report)
             : run_row(own, plan, index, backward, result, report);
}
