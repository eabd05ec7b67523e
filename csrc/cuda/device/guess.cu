/* One thread saves the upstream gradient that a forward pass writes its gradients for. */
#include "cuda/device/runtime.cuh"

static __global__ void save_guess(const __grid_constant__ gl_plan plan) { gl_save_guess(&plan); }

gpuloss_status gl_cuda_save_guess(const gl_plan *plan, const gl_context *context) {
  void *arguments[] = {(void *)plan};
  return gl_launch_kernel((const void *)save_guess, 1, 1, arguments, 0, context);
}
