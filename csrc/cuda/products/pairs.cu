/* CUDA's table of steps for pairs. The last block of a small strip's epilogue adds up its anchors'
 * terms itself. A large strip has a launch for that, with a thread for each column. */
#include "cuda/products/pair_rows.cuh"

static __global__ void close_large_strip(const __grid_constant__ gl_pairs pairs, gl_rows rows) {
  close_strip(pairs, rows, blockIdx.x, gridDim.x);
}

gpuloss_status gl_cuda_close(const gl_pairs *pairs, gl_rows rows, const gl_context *context) {
  const unsigned blocks = blocks_for(pairs->sides[GL_RIGHT].padded_rows, GL_MAX_TEAM);
  void *arguments[] = {(void *)pairs, &rows};
  return gl_launch_kernel((const void *)close_large_strip, blocks, GL_MAX_TEAM, arguments, 0,
                          context);
}

#ifndef __CUDA_ARCH__
static gpuloss_status rank(const gl_pairs *pairs, gl_rows rows, const gl_context *context) {
  return (pairs->ranking == GL_HISTOGRAMS ? gl_cuda_histograms : gl_cuda_contrastive)(pairs, rows,
                                                                                      context);
}

/* Tensor cores take bfloat16 from Ampere on. An error here shows again at the first launch. */
static bool multiplies_halves() {
  gpuloss_report unread;
  const gl_context context = {nullptr, nullptr, 0, &unread};
  gl_gpu gpu;
  return gl_current_gpu(&context, &gpu) == GPULOSS_OK && gpu.major_version >= 8;
}

const gl_pair_steps gl_cuda_pair_steps = {
    gl_cuda_prepare, gl_cuda_sum_columns,     gl_cuda_merge_columns,  rank,
    gl_cuda_close,   gl_cuda_write_gradients, gl_cuda_multiply_small, multiplies_halves};
#endif
