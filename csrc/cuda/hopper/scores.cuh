/* What the epilogues of a product of scores share. */
#ifndef GL_CUDA_HOPPER_SCORES_CUH
#define GL_CUDA_HOPPER_SCORES_CUH

#include "cuda/hopper/slabs.cuh"

template <class Epilogue>
static gpuloss_status launch_scores(const gl_product &scores, const Epilogue &epilogue,
                                    const gl_context *context) {
  const auto launch = scores.a.dtype == GPULOSS_FLOAT16
                          ? launch_product<Tiling<__half, GL_SCORES>, Epilogue>
                          : launch_product<Tiling<__nv_bfloat16, GL_SCORES>, Epilogue>;
  return launch(scores, tiling_of(scores).band, 0, epilogue, context);
}

constexpr float LOG_2 = 0.6931471805599453f, LOG2_E = 1.4426950408889634f;

static inline int tiles_across(const gl_product &scores) {
  return (int)(scores.b.sizes[1] + GL_TURNS_WIDTH - 1) / GL_TURNS_WIDTH;
}

/* For the kernels that merge a row's tiles, a block each. */
template <Combine HOW, int COUNT, int THREADS_LOG2 = GL_BLOCK_LOG2>
GL_INLINE void combine_block(float *values) {
  __shared__ float exchange[COUNT][(1 << THREADS_LOG2) / WARP];
  combine_team<HOW, COUNT>(values, THREADS_LOG2, exchange);
  __syncthreads(); /* for the next use of `exchange` */
}

#endif
