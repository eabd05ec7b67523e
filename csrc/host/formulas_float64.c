typedef double real;
#define PARAMETERS parameters
#include "host/formula_tables.h"

const gl_formulas gl_float64_formulas = {pointwise, rows};
