typedef double real;
#define PARAMETERS parameters
#define DECLARATION(name) gl_float64_##name
#include "host/precision.h"

const gl_precision gl_float64 = {fault, term, derivative, statistics, row};
