typedef float real;
#define PARAMETERS float_parameters
#define DECLARATION(name) gl_float32_##name
#include "host/precision.h"

const gl_precision gl_float32 = {fault, term, derivative, statistics, row};
