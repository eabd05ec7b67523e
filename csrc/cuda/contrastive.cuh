/* The contrastive formulas, and the softmax that a thread keeps as it reads. */
#ifndef GL_CUDA_CONTRASTIVE_CUH
#define GL_CUDA_CONTRASTIVE_CUH

#include "cuda/pair_rows.cuh"
#include "losses/prelude.h"

template <class real>
struct Contrastive {
#include "losses/contrastive.h"
};

template <class real>
struct RunningSoftmax {
  real peak = -REAL_MAX, sum = 0;

  template <int COUNT>
  __device__ __forceinline__ void add(const real (&logits)[COUNT]) {
    real higher = peak, added = 0;
    for (const real logit : logits) higher = fmax(higher, logit);
    for (const real logit : logits) added += softmax_exp(logit - higher, (real)1);
    sum = fma(sum, softmax_exp(peak - higher, (real)1), added);
    peak = higher;
  }
};

#endif
