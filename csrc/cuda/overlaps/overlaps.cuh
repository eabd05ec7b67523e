/* The passes of an overlap loss on a GPU. */
#ifndef GL_CUDA_OVERLAPS_OVERLAPS_CUH
#define GL_CUDA_OVERLAPS_OVERLAPS_CUH

#include "core/overlaps/overlaps.h"
#include "cuda/device/runtime.cuh"

gpuloss_status gl_cuda_add_up_overlaps(gl_overlaps *overlaps, gl_plan *totals,
                                       const gl_context *context);
gpuloss_status gl_cuda_write_overlap_gradients(gl_overlaps *overlaps, gl_plan *totals,
                                               const gl_context *context);

/* The instance of a template over <real, SLOTS> that the launch asks for. */
template <template <class, int> class Kernel>
static const void *overlap_kernel(const gl_overlap_launch &launch, bool wide) {
#define LISTED(slots) slots,
  constexpr int CHOICES[] = {GL_OVERLAP_SLOTS(LISTED)};
  constexpr int FIRST = CHOICES[0], LAST = CHOICES[sizeof CHOICES / sizeof *CHOICES - 1];
  if (wide)
    return launch.slots == FIRST ? Kernel<double, FIRST>::get() : Kernel<double, LAST>::get();
#define IF_CHOSEN(count) launch.slots == count ? Kernel<float, count>::get():
  return GL_OVERLAP_SLOTS(IF_CHOSEN) nullptr;
}

static inline gpuloss_status launch_over_sheets(const void *kernel, const gl_overlaps &overlaps,
                                                void **arguments, const gl_context *context) {
  const gl_overlap_launch &launch = overlaps.launch;
  GL_TRY(gl_check_cuda(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                            (int)launch.most_shared_bytes),
                       context));
  return gl_launch_kernel(kernel, (unsigned)(overlaps.images * launch.parts), GL_BLOCK, arguments,
                          launch.shared_bytes, context);
}

#endif
