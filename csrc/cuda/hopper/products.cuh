/* Hopper's own steps for heads and pairs; head_steps.h and pairs.h say what each does. */
#ifndef GL_CUDA_HOPPER_PRODUCTS_CUH
#define GL_CUDA_HOPPER_PRODUCTS_CUH

#include "core/products/pairs.h"
#include "cuda/products/head_steps.cuh"

gpuloss_status gl_hopper_count_pairs(const gl_context *context, int32_t *pairs);
gpuloss_status gl_hopper_multiply(const gl_product *product, const gl_context *context);
gpuloss_status gl_hopper_softmax(const gl_softmax *softmax, const gl_context *context);
gpuloss_status gl_hopper_divergence(const gl_divergence *divergence, const gl_context *context);
gpuloss_status gl_hopper_sum_tiles(const gl_pairs *pairs, const gl_product *scores, gl_rows rows,
                                   const gl_context *context);
gpuloss_status gl_hopper_rank_tiles(const gl_pairs *pairs, const gl_product *scores, gl_rows rows,
                                    const gl_context *context);

#endif
