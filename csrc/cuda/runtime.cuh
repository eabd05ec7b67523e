/* The launchers' dealings with the CUDA runtime. */
#ifndef GL_CUDA_RUNTIME_CUH
#define GL_CUDA_RUNTIME_CUH

#include <cuda_runtime.h>

#include "core/backend.h"

struct gl_gpu {
  int index, multiprocessors, major_version;
  int shared_bytes; /* the most that a block can ask for */
};

/* Where the blocks of one launch meet to finish a sum. `arrivals` is zero between launches. */
struct gl_sum_slot {
  unsigned arrivals;
  double2 partials[GL_MAX_PARTIAL_SUMS]; /* sum, kept terms */
};
static_assert(sizeof(gl_sum_slot) == GL_SUM_WORKSPACE_BYTES, "the workspace holds one slot");

gpuloss_status gl_check_cuda(cudaError_t error, const gl_context *context);

gpuloss_status gl_current_gpu(const gl_context *context, gl_gpu *gpu);

/* Finds a slot that no concurrent launch uses, or NULL if this plan's forward pass needs none. */
gpuloss_status gl_find_sum_slot(const gl_plan *plan, gl_gpu gpu, const gl_context *context,
                                gl_sum_slot **slot);

static inline gpuloss_status gl_launch_kernel(const void *kernel, unsigned blocks, int threads,
                                              void **arguments, size_t shared_bytes,
                                              const gl_context *context) {
  return gl_check_cuda(cudaLaunchKernel(kernel, blocks, threads, arguments, shared_bytes,
                                        (cudaStream_t)context->stream),
                       context);
}

/* The instances of one kernel template, which takes <Formula, real, PLAIN>. */
struct gl_variants {
  const void *plain, *general, *wide;
};
#define GL_VARIANTS(kernel, formula)                                                        \
  {(const void *)kernel<formula, float, true>, (const void *)kernel<formula, float, false>, \
   (const void *)kernel<formula, double, false>}

/* Kernels take the plan, and those that sum also the slot. */
static inline gpuloss_status gl_launch_plan(const gl_variants *variants, gl_plan *plan,
                                            gl_sum_slot *slot, size_t shared_bytes,
                                            const gl_context *context) {
  const void *narrow = plan->launch.plain ? variants->plain : variants->general;
  void *arguments[] = {plan, &slot};
  return gl_launch_kernel(plan->wide ? variants->wide : narrow, plan->launch.blocks,
                          plan->launch.threads, arguments, shared_bytes, context);
}

static inline gpuloss_status gl_launch_forward(const gl_variants *variants, gl_plan *plan,
                                               gl_gpu gpu, size_t shared_bytes,
                                               const gl_context *context) {
  gl_sum_slot *slot;
  GL_TRY(gl_find_sum_slot(plan, gpu, context, &slot));
  return gl_launch_plan(variants, plan, slot, shared_bytes, context);
}

/* Plans and launches one formula's kernel. instance.cu defines it. */
#define GL_LAUNCHER(name) \
  gpuloss_status gl_cuda_##name(gl_plan *plan, bool backward, const gl_context *context)

gpuloss_status gl_cuda_normalize(const gl_fast_ap *loss, bool backward, const gl_context *context);
gpuloss_status gl_cuda_rank(const gl_fast_ap *loss, const gl_strip *strip,
                            const gl_context *context);

#endif
