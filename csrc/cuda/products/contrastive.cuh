/* The contrastive formulas, and the softmax that a thread keeps as it reads. */
#ifndef GL_CUDA_PRODUCTS_CONTRASTIVE_CUH
#define GL_CUDA_PRODUCTS_CONTRASTIVE_CUH

#include "cuda/products/pair_rows.cuh"
#include "formulas/prelude.h"

template <class real>
struct Contrastive {
#include "formulas/contrastive.h"
};

/* Whether a strip of this type may have come from magnified rows. */
template <class stored>
GL_INLINE bool has_units(const gl_pairs &pairs) {
  constexpr bool MAY = std::is_same_v<stored, float> || std::is_same_v<stored, __half>;
  return MAY && pairs.sides[GL_LEFT].units;
}

/* Two units meet first, since a score times one of them could overflow. */
template <class real>
GL_INLINE real unmagnified(real score, float row_unit, float column_unit) {
  return score * (row_unit * column_unit);
}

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
