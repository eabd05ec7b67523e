/* The host's passes for overlap losses. They compute in float64. */
#ifndef GL_HOST_OVERLAPS_OVERLAPS_H
#define GL_HOST_OVERLAPS_OVERLAPS_H

#include "core/overlaps/overlaps.h"

extern const gl_overlap_steps gl_host_overlap_steps;

#endif
