/* The contrastive formulas, a row of logits, and the softmax that a thread keeps as it reads. */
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

/* A row of logits, which also sums the gradient for a learned scale and bias. */
template <class stored>
struct LogitRow : ScoreRow<stored> {
  using Base = ScoreRow<stored>;
  using Base::WIDTH;
  using typename Base::Packet;
  using typename Base::real;
  const real scale;
  const float row_unit;
  real by_score = 0;

  __device__ LogitRow(const gl_pairs &pairs, const gl_rows &rows)
      : Base(pairs, rows),
        scale((real)this->anchor.scale),
        row_unit(has_units<stored>(pairs) ? pairs.sides[GL_LEFT].units[this->anchor.index] : 1) {}

  __device__ __forceinline__ Packet with_units(int first, Packet scores) const {
    if (!has_units<stored>(this->pairs)) return scores;
    const auto units = load_group<WIDTH>(this->pairs.sides[GL_RIGHT].units + first);
#pragma unroll
    for (int i = 0; i < WIDTH; i++) scores.at[i] = unmagnified(scores.at[i], row_unit, units.at[i]);
    return scores;
  }

  /* As ScoreRow's, with the units in the scores. */
  template <Sweep KIND, class Visit>
  __device__ __forceinline__ void sweep(Visit visit) const {
    Base::template sweep<KIND>([&](int first, const Packet &scores, auto relations) {
      visit(first, with_units(first, scores), relations);
    });
  }

  __device__ __forceinline__ Packet logits_of(Packet scores) const {
    for (real &score : scores.at) score = rounded_product(score, scale);
    return scores;
  }

  __device__ __forceinline__ void write(int first, const Packet &scores, const Packet &gradient) {
    real sum = 0;
#pragma unroll
    for (int i = 0; i < WIDTH; i++) sum = fma(gradient.at[i], scores.at[i], sum);
    by_score += sum;
    this->write_gradient(first, gradient);
  }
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
