typedef double real;
#define STEPS gl_host_wide_lattice_steps
#include "host/lattice/steps.h"
