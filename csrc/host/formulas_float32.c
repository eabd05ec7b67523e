typedef float real;
#define PARAMETERS float_parameters
#include "host/formula_tables.h"

const gl_formulas gl_float32_formulas = {pointwise, rows};
