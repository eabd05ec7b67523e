/* Where a GPU keeps the histories of its sites. */
#ifndef GL_CUDA_DEVICE_GUESS_CUH
#define GL_CUDA_DEVICE_GUESS_CUH

#include "cuda/device/runtime.cuh"

gpuloss_status gl_cuda_find_history(int64_t site, const gl_context *context, uint32_t **history);

#endif
