/* CUDA's steps for losses on pairs; pairs.h says what each does. */
#ifndef GL_CUDA_PRODUCTS_PAIRS_CUH
#define GL_CUDA_PRODUCTS_PAIRS_CUH

#include "core/products/pair_partners.h"
#include "cuda/device/sums.cuh"

gpuloss_status gl_cuda_prepare(const gl_pairs *pairs, const gl_context *context);
gpuloss_status gl_cuda_write_gradients(const gl_pairs *pairs, const gl_context *context);
gpuloss_status gl_cuda_sum_columns(const gl_pairs *pairs, gl_rows rows, bool fresh,
                                   const gl_context *context);
gpuloss_status gl_cuda_merge_columns(const gl_pairs *pairs, const gl_context *context);
gpuloss_status gl_cuda_rank(const gl_pairs *pairs, gl_rows rows, const gl_context *context);
gpuloss_status gl_cuda_close(const gl_pairs *pairs, gl_rows rows, const gl_context *context);
bool gl_cuda_multiplies_halves();
gpuloss_status gl_cuda_add_partners(const gl_pairs *pairs, int side, gl_rows rows,
                                    const gl_context *context);
gpuloss_status gl_cuda_multiply_small(const gl_product *products, int count,
                                      const gl_context *context);

/* The row functions. Each launches a block per anchor. */
gpuloss_status gl_cuda_histograms(const gl_pairs *pairs, gl_rows rows, const gl_context *context);
gpuloss_status gl_cuda_contrastive(const gl_pairs *pairs, gl_rows rows, const gl_context *context);
gpuloss_status gl_cuda_mining(const gl_pairs *pairs, gl_rows rows, const gl_context *context);

/* A whole warp calls it, and every lane gets the result. */
GL_INLINE gl_chords measure_chords(const gl_pairs &pairs, int anchor, int partner) {
  const gl_chords own = gl_sum_chords(&pairs, anchor, partner, threadIdx.x % WARP, WARP);
  double sums[] = {own.apart, own.together};
  combine_lanes<ADD, 2>(sums, WARP_LOG2);
  return {sums[0], sums[1]};
}

static inline unsigned blocks_for(int64_t items, int per_block) {
  return (unsigned)((items + per_block - 1) / per_block);
}

/* The instance of a kernel template for a strip's dtype. */
#define GL_FOR_STRIP(pairs, kernel)                                         \
  ((pairs)->strip_dtype == GPULOSS_FLOAT32   ? (const void *)kernel<float>  \
   : (pairs)->strip_dtype == GPULOSS_FLOAT64 ? (const void *)kernel<double> \
   : (pairs)->strip_dtype == GPULOSS_FLOAT16 ? (const void *)kernel<__half> \
                                             : (const void *)kernel<__nv_bfloat16>)

#endif
