/* One thread's sums over its share of a row, which grow a tile at a time. */
#ifndef GL_CUDA_RUNNING_SUMS_CUH
#define GL_CUDA_RUNNING_SUMS_CUH

#include "cuda/rows.cuh"

template <class Formula, class real, bool COMPENSATED = true>
struct RunningSums {
  OpenRow<real> row;
  real excess[GL_MAX_SUMS] = {}; /* what rounding added to each sum: long rows would drift */

  __device__ __forceinline__ void start(const OpenRow<real> &opened) {
    row = opened;
#pragma unroll
    for (int i = 0; i < Formula::PEAKS; i++) row.state.peak[i] = -REAL_MAX;
  }

  __device__ __forceinline__ void raise_peaks(const real *peak) {
    Formula::template rebase<real>(&row.state, peak, row.state.sum);
    if (COMPENSATED) Formula::template rebase<real>(&row.state, peak, excess);
#pragma unroll
    for (int i = 0; i < Formula::PEAKS; i++) row.state.peak[i] = peak[i];
  }

  /* Adds the elements `first`, `first` + STEP and so on, as far as they are `inside`. */
  template <int STEP = 1, int COUNT>
  __device__ __forceinline__ void add(const real (*tiles)[COUNT], unsigned inside,
                                      unsigned at_label, int first = 0) {
    real x[Formula::INPUTS], peak[GL_MAX_SUMS] = {}, own[GL_MAX_SUMS], part[GL_MAX_SUMS] = {};
#pragma unroll
    for (int i = 0; i < Formula::PEAKS; i++) peak[i] = row.state.peak[i];
#pragma unroll
    for (int e = first; e < COUNT; e += STEP) {
      element_of<Formula::INPUTS>(tiles, e, x);
      Formula::template peaks<real>(x, &row.state, own);
#pragma unroll
      for (int i = 0; i < Formula::PEAKS; i++) {
        if (has_bit(inside, e)) peak[i] = fmax(peak[i], own[i]);
      }
    }
    raise_peaks(peak);
#pragma unroll
    for (int e = first; e < COUNT; e += STEP) {
      element_of<Formula::INPUTS>(tiles, e, x);
      if (has_bit(inside, e))
        Formula::template accumulate<real>(x, has_bit(at_label, e), &row.state, part);
    }
#pragma unroll
    for (int i = 0; i < Formula::SUMS; i++) {
      const real corrected = part[i] - excess[i], sum = row.state.sum[i] + corrected;
      if (COMPENSATED) excess[i] = isfinite(sum) ? (sum - row.state.sum[i]) - corrected : 0;
      row.state.sum[i] = sum;
    }
  }

  /* Returns the term of the complete sums. `saved` must start as zeros. */
  __device__ __forceinline__ double finish(real *saved) const {
    return row.kept ? Formula::template term<real>(&row.state, saved) : 0;
  }

  __device__ __forceinline__ real count(const gl_plan &plan) const {
    return !row.kept ? 0 : plan.counts_weights ? row.state.weight : 1;
  }
};

#endif
