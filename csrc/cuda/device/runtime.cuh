/* The launchers' dealings with the CUDA runtime. */
#ifndef GL_CUDA_DEVICE_RUNTIME_CUH
#define GL_CUDA_DEVICE_RUNTIME_CUH

#include <cuda_runtime.h>

#include <atomic>

#include "core/plan/backend.h"

enum { GL_MAX_GPUS = 64 };

/* What a kernel gets without asking, beside its static shared memory. */
enum { GL_GRANTED_SHARED_BYTES = 44 * 1024 };

struct gl_gpu {
  int index, multiprocessors, major_version;
  int shared_bytes; /* of a multiprocessor */
};

/* Where the blocks of one launch meet to finish a sum. The arrivals are zero between launches. */
struct gl_sum_slot {
  unsigned arrivals, chunk_arrivals[GL_MAX_SHARED_CHUNKS];
  double2 partials[GL_MAX_PARTIAL_SUMS]; /* by block: sum and kept terms, then any statistics */
};
static_assert(sizeof(gl_sum_slot) == GL_SUM_WORKSPACE_BYTES, "the workspace holds one slot");

/* A cluster's blocks write to each other with st.async. */
#define GL_TOOLKIT_HAS_CLUSTERS (CUDART_VERSION >= 12010)

/* Fails a device-side assertion, as torch does for bad data. NDEBUG does not remove it. */
extern "C" __device__ void __assertfail(const char *, const char *, unsigned, const char *, size_t);
GL_INLINE void reject(const char *cause) {
  __assertfail(cause, "gpuloss", 0, "a loss", 1);
  __builtin_unreachable(); /* so that no register is kept across the call */
}

GL_INLINE void reject_class() { reject("a class index in target is out of bounds"); }

GL_INLINE bool mask_keeps(double value, int dtype) {
  if (!gl_fits_a_mask(value, dtype)) reject(GL_BAD_MASK);
  return value != 0;
}

gpuloss_status gl_check_cuda(cudaError_t error, const gl_context *context);

gpuloss_status gl_current_gpu(const gl_context *context, gl_gpu *gpu);

/* What is known of a kernel on each GPU. Each number is 0 until it is found. */
struct gl_kernel_record {
  std::atomic<int> own_bytes[GL_MAX_GPUS]; /* the shared memory that a block takes before staging */
  struct {
    std::atomic<int> largest, counts[GL_LARGEST_CLUSTER + 1];
  } clusters[GL_MAX_GPUS][GL_RESIDENCES];
};

/* The most that a block of a kernel can stage. It is 0 if the code that this GPU runs was compiled
 * for one before Ampere. */
gpuloss_status gl_most_staged_bytes(const void *kernel, gl_kernel_record *record, gl_gpu gpu,
                                    const gl_context *context, int *bytes);

/* Before Hopper there are no clusters. */
gpuloss_status gl_find_residences(const void *kernel, gl_kernel_record *record, gl_gpu gpu,
                                  const gl_context *context, gl_residence *ways);

/* Finds a slot that no concurrent launch uses, or NULL if this plan needs none. */
gpuloss_status gl_find_sum_slot(const gl_plan *plan, gl_gpu gpu, const gl_context *context,
                                gl_sum_slot **slot);

static inline gpuloss_status gl_launch_kernel(const void *kernel, dim3 blocks, int threads,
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
#define GL_VARIANTS(kernel, plain_formula, formula)                                               \
  {(const void *)kernel<plain_formula, float, true>, (const void *)kernel<formula, float, false>, \
   (const void *)kernel<formula, double, false>}

/* Kernels take the plan, then if they need them the slot, and room for partial sums. Returns
 * GPULOSS_UNSUPPORTED for a cluster that is larger than the part of the GPU at hand. */
gpuloss_status gl_launch_plan(const gl_variants *variants, gl_plan *plan, gl_sum_slot *slot,
                              const gl_context *context);

/* Sums the parts of each row, with a launch per pass, and plans the launch that merges them. */
gpuloss_status gl_launch_parts(const gl_variants *variants, gl_plan *plan, unsigned passes,
                               const gl_context *context);

static inline gpuloss_status gl_launch_summing(const gl_variants *variants, gl_plan *plan,
                                               gl_gpu gpu, const gl_context *context) {
  gl_sum_slot *slot;
  GL_TRY(gl_find_sum_slot(plan, gpu, context, &slot));
  return gl_launch_plan(variants, plan, slot, context);
}

gpuloss_status gl_cuda_save_guess(const gl_plan *plan, const gl_context *context);
gpuloss_status gl_cuda_find_history(int64_t site, const gl_context *context, uint32_t **history);

/* Launches what counts the terms of a mean, and saves the guess. Each engine has its own. */
typedef gpuloss_status (*gl_counter)(const gl_plan *plan, gl_sum_slot *slot,
                                     const gl_context *context);

static inline gpuloss_status gl_count_and_step(const gl_variants *variants, gl_plan *plan,
                                               gl_counter count, gl_gpu gpu,
                                               const gl_context *context) {
  gl_sum_slot *slot;
  GL_TRY(gl_find_sum_slot(plan, gpu, context, &slot));
  const bool counts = plan->counts_terms || plan->divides_by_count;
  if (counts || plan->guess)
    GL_TRY(counts ? count(plan, slot, context) : gl_cuda_save_guess(plan, context));
  return gl_launch_plan(variants, plan, slot, context);
}

#endif
