/* Chooses a strip's row function, and closes the strip. The last block of a small strip's epilogue
 * adds up its anchors' terms itself. A large strip has a launch for that, with a thread for each
 * column. */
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

gpuloss_status gl_cuda_rank(const gl_pairs *pairs, gl_rows rows, const gl_context *context) {
  if (pairs->ranking == GL_HISTOGRAMS) return gl_cuda_histograms(pairs, rows, context);
  const bool mines =
      pairs->ranking == GL_SOFTMAX_OF_EACH_KIND || pairs->ranking == GL_HARDEST_PAIRS;
  return (mines ? gl_cuda_mining : gl_cuda_contrastive)(pairs, rows, context);
}

/* Tensor cores take bfloat16 from Ampere on. An error here shows again at the first launch. */
bool gl_cuda_multiplies_halves() {
  gpuloss_report unread;
  const gl_context context = {nullptr, nullptr, 0, &unread};
  gl_gpu gpu;
  return gl_current_gpu(&context, &gpu) == GPULOSS_OK && gpu.major_version >= 8;
}
