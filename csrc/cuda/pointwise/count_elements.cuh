/* What comes before a pointwise mean's step. */
#ifndef GL_CUDA_POINTWISE_COUNT_ELEMENTS_CUH
#define GL_CUDA_POINTWISE_COUNT_ELEMENTS_CUH

#include "cuda/device/runtime.cuh"

/* A gl_counter, for a step whose float32 tiles have this many elements. */
template <int FLOATS>
gpuloss_status gl_count_elements(const gl_plan *plan, gl_sum_slot *slot, const gl_context *context);

#endif
