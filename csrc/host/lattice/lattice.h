#ifndef GL_HOST_LATTICE_LATTICE_H
#define GL_HOST_LATTICE_LATTICE_H

#include "core/lattice/sequences.h"

extern const gl_real_lattice_steps gl_host_narrow_lattice_steps, gl_host_wide_lattice_steps;

gpuloss_status gl_host_list_sequences(const gl_lattice *lattice, const gl_plan *totals,
                                      const gl_context *context);

#endif
