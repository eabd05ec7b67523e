typedef float real;
#define STEPS gl_host_narrow_lattice_steps
#include "host/lattice/steps.h"
