#ifndef GL_HOST_PRODUCTS_HEAD_STEPS_H
#define GL_HOST_PRODUCTS_HEAD_STEPS_H

#include "core/products/head_steps.h"

extern const gl_head_steps gl_host_head_steps;

#endif
