/* One thread saves the upstream gradient that a forward pass writes its gradients for. */
#include "cuda/device/runtime.cuh"

/* Never freed, so a captured graph may point here. */
static __device__ uint32_t histories[GPULOSS_MAX_SITE];

static __global__ void save_guess(const __grid_constant__ gl_plan plan) { gl_save_guess(&plan); }

gpuloss_status gl_cuda_save_guess(const gl_plan *plan, const gl_context *context) {
  void *arguments[] = {(void *)plan};
  return gl_launch_kernel((const void *)save_guess, 1, 1, arguments, 0, context);
}

/* Asks each time, because cudaDeviceReset moves them. */
gpuloss_status gl_cuda_find_history(int64_t site, const gl_context *context, uint32_t **history) {
  void *first;
  GL_TRY(gl_check_cuda(cudaGetSymbolAddress(&first, histories), context));
  *history = (uint32_t *)first + (site - 1);
  return GPULOSS_OK;
}
