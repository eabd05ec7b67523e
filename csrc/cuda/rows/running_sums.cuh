/* One thread's sums over its share of a row, which grow a tile at a time. */
#ifndef GL_CUDA_ROWS_RUNNING_SUMS_CUH
#define GL_CUDA_ROWS_RUNNING_SUMS_CUH

#include "cuda/rows/rows.cuh"

/* Whether the formula's last output is the first column that holds its first peak. */
template <class Formula>
constexpr bool LOCATES = Formula::LOCATES;

template <class Formula, class real, bool COMPENSATED = true>
struct RunningSums {
  OpenRow<real> row;
  real excess[GL_MAX_SUMS] = {}; /* what rounding added to each sum: long rows would drift */
  real minus_column;             /* of the first peak, so that the largest is the first */

  __device__ __forceinline__ void start(const OpenRow<real> &opened) {
    row = opened;
    clear();
  }

  __device__ __forceinline__ void clear() {
    minus_column = -REAL_MAX;
#pragma unroll
    for (int i = 0; i < Formula::PEAKS; i++) row.state.peak[i] = -REAL_MAX;
#pragma unroll
    for (int i = 0; i < Formula::SUMS; i++) row.state.sum[i] = excess[i] = 0;
  }

  __device__ __forceinline__ void raise_peaks(const real *peak) {
    if (LOCATES<Formula> && peak[0] > row.state.peak[0]) minus_column = -REAL_MAX;
    Formula::template rebase<real>(&row.state, peak, row.state.sum);
    if (COMPENSATED) Formula::template rebase<real>(&row.state, peak, excess);
#pragma unroll
    for (int i = 0; i < Formula::PEAKS; i++) row.state.peak[i] = peak[i];
  }

  /* For a row that is seen twice: all its elements go to the first of these, then to the second. */
  __device__ __forceinline__ void find_peaks(const real *x, Place at) {
    real own[GL_MAX_SUMS];
    Formula::template peaks<real>(x, at, &row.state, own);
#pragma unroll
    for (int i = 0; i < Formula::PEAKS; i++) row.state.peak[i] = fmax(row.state.peak[i], own[i]);
  }

  __device__ __forceinline__ void add_below_peaks(const real *x, Place at) {
    Formula::template accumulate<real>(x, at, &row.state, row.state.sum);
  }

  /* Adds the elements `first`, `first` + STEP and so on, as far as they are `inside`. A SHORT
   * tile is tested for an early end. Returns their own first peak, if the formula LOCATES it. */
  template <int STEP = 1, bool SHORT = false, int COUNT, class Places>
  __device__ __forceinline__ real add(const real (*tiles)[COUNT], unsigned inside, Places places,
                                      int first = 0) {
    real x[Formula::INPUTS], peak[GL_MAX_SUMS] = {}, own[GL_MAX_SUMS], part[GL_MAX_SUMS] = {};
#pragma unroll
    for (int i = 0; i < Formula::PEAKS; i++)
      peak[i] = LOCATES<Formula> ? -REAL_MAX : row.state.peak[i];
#pragma unroll
    for (int e = first; e < COUNT; e += STEP) {
      if (SHORT && e % 8 == 0 && inside >> e == 0) break;
      element_of<Formula::INPUTS>(tiles, e, x);
      Formula::template peaks<real>(x, places(e), &row.state, own);
#pragma unroll
      for (int i = 0; i < Formula::PEAKS; i++) {
        if (has_bit(inside, e)) peak[i] = fmax(peak[i], own[i]);
      }
    }
    const real highest = peak[0];
#pragma unroll
    for (int i = 0; LOCATES<Formula> && i < Formula::PEAKS; i++)
      peak[i] = fmax(peak[i], row.state.peak[i]);
    raise_peaks(peak);
#pragma unroll
    for (int e = first; e < COUNT; e += STEP) {
      if (SHORT && e % 8 == 0 && inside >> e == 0) break;
      element_of<Formula::INPUTS>(tiles, e, x);
      if (has_bit(inside, e)) Formula::template accumulate<real>(x, places(e), &row.state, part);
    }
#pragma unroll
    for (int i = 0; i < Formula::SUMS; i++) {
      const real corrected = part[i] - excess[i], sum = row.state.sum[i] + corrected;
      if (COMPENSATED) excess[i] = isfinite(sum) ? (sum - row.state.sum[i]) - corrected : 0;
      row.state.sum[i] = sum;
    }
    return highest;
  }

  /* A `whole` tile needs no test per element. */
  template <int COUNT, bool PLAIN>
  __device__ __forceinline__ void add_tile(const real (*tiles)[COUNT], Span<COUNT, PLAIN> span,
                                           bool whole, unsigned at_label) {
    const auto places = places_in(span, at_label);
    /* Those that locate also sum the class apart, which most tiles need not test for. */
    const bool is_usual =
        whole && !(LOCATES<Formula> && (span.team < WARP || __any_sync(~0u, at_label)));
    const real highest =
        is_usual ? add(tiles, WHOLE<COUNT>, places_in(span, LOCATES<Formula> ? 0 : at_label))
                 : add<1, PLAIN>(tiles, opaque(span.inside), places);
    if constexpr (LOCATES<Formula>) {
      /* Most tiles stay below the peak of their warp, if that has one row. */
      real to_reach = row.state.peak[0];
      if (whole && span.team >= WARP) combine_lanes<LARGEST, 1>(&to_reach, WARP_LOG2);
      if (highest >= to_reach) locate(tiles, span, places);
    }
  }

  /* Looks for the first peak among elements that were just added. */
  template <int COUNT, bool PLAIN, class Places>
  __device__ __forceinline__ void locate(const real (*tiles)[COUNT], Span<COUNT, PLAIN> span,
                                         Places places) {
    real x[Formula::INPUTS], own[GL_MAX_SUMS];
    unsigned found = 0;
#pragma unroll
    for (int e = 0; e < COUNT; e++) {
      element_of<Formula::INPUTS>(tiles, e, x);
      Formula::template peaks<real>(x, places(e), &row.state, own);
      if (own[0] == row.state.peak[0]) found |= 1u << e;
    }
    found &= span.inside;
    if (found) minus_column = fmax(minus_column, -(real)column_of(span, __ffs(found) - 1));
  }

  /* Returns the term of the complete sums. `saved` must start as zeros. */
  __device__ __forceinline__ double finish(real *saved) const {
    if (LOCATES<Formula> && minus_column != -REAL_MAX)
      saved[Formula::SAVED + Formula::OUTPUTS - 2] = -minus_column;
    return row.kept ? Formula::template term<real>(&row.state, saved, row.label) : 0;
  }
};

#endif
