/* The kernels of one formula. The build compiles this file once for each, with GL_FORMULA set. */
#include "cuda/list_rows.cuh"
#include "cuda/pointwise.cuh"
#include "cuda/summed_rows.cuh"

#define DEFINE_LAUNCHER(name)                                                  \
  GL_LAUNCHER(name) {                                                          \
    gl_gpu gpu;                                                                \
    GL_TRY(gl_current_gpu(context, &gpu));                                     \
    return launch<name##_formula>(name##_formula{}, plan, pass, gpu, context); \
  }
#define EXPAND_AND_DEFINE(name) DEFINE_LAUNCHER(name)

EXPAND_AND_DEFINE(GL_FORMULA)
