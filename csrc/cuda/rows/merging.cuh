/* Merges the threads' sums over a row: within each warp, then in the team's first warp. Where
 * blocks share the row, a warp then merges their parts. */
#ifndef GL_CUDA_ROWS_MERGING_CUH
#define GL_CUDA_ROWS_MERGING_CUH

#include "cuda/rows/running_sums.cuh"

/* What one warp or block hands to another. */
template <class Formula, class real>
struct Partial {
  static constexpr int PEAKS = Formula::PEAKS, SUMS = Formula::SUMS,
                       COUNT = PEAKS + SUMS * (1 + Formula::CANCELS) + LOCATES<Formula>;
  real at[COUNT];

  /* Calls move(own number, the running sums' number) for each. */
  template <class Sums, class Move>
  __device__ __forceinline__ void pair_with(Sums &sums, Move move) {
#pragma unroll
    for (int i = 0; i < PEAKS; i++) move(at[i], sums.row.state.peak[i]);
#pragma unroll
    for (int i = 0; i < SUMS; i++) {
      move(at[PEAKS + i], sums.row.state.sum[i]);
      if constexpr (Formula::CANCELS) move(at[PEAKS + SUMS + i], sums.excess[i]);
    }
    if constexpr (LOCATES<Formula>) move(at[COUNT - 1], sums.minus_column);
  }
  template <class Sums>
  __device__ __forceinline__ void take(Sums &sums) {
    pair_with(sums, [](real &own, real &theirs) { own = theirs; });
  }
  template <class Sums>
  __device__ __forceinline__ void give(Sums &sums) {
    pair_with(sums, [](real &own, real &theirs) { theirs = own; });
  }
};

template <class Formula, class real, bool COMPENSATED>
GL_INLINE void set_wide_sum(RunningSums<Formula, real, COMPENSATED> &sums, int i, double sum) {
  sums.row.state.wide_sum[i] = sum;
  sums.row.state.sum[i] = (real)sum;
  sums.excess[i] = isfinite((real)sum) ? (real)((double)(real)sum - sum) : 0;
}

template <class Formula, class real, bool COMPENSATED>
GL_INLINE double wide_sum(const RunningSums<Formula, real, COMPENSATED> &sums, int i) {
  return (double)sums.row.state.sum[i] - sums.excess[i];
}

/* Over aligned groups of lanes. Where the groups are `alike`, a maximum may take the whole warp. */
template <int LEVELS, class Formula, class real, bool COMPENSATED>
GL_INLINE void merge_lanes(RunningSums<Formula, real, COMPENSATED> &sums, int lanes_log2,
                           bool alike = false) {
  RowState<real> &state = sums.row.state;
  const int peak_lanes_log2 = alike ? WARP_LOG2 : lanes_log2;
  real peak[GL_MAX_SUMS] = {};
#pragma unroll
  for (int i = 0; i < Formula::PEAKS; i++) peak[i] = state.peak[i];
  combine_lanes<LARGEST, Formula::PEAKS, LEVELS>(peak, peak_lanes_log2);
  sums.raise_peaks(peak);
  combine_lanes<LARGEST, LOCATES<Formula>, LEVELS>(&sums.minus_column, peak_lanes_log2);
  if constexpr (Formula::CANCELS) {
    double wide[Formula::SUMS];
#pragma unroll
    for (int i = 0; i < Formula::SUMS; i++) wide[i] = wide_sum(sums, i);
    combine_lanes<ADD, Formula::SUMS, LEVELS>(wide, lanes_log2);
#pragma unroll
    for (int i = 0; i < Formula::SUMS; i++) set_wide_sum(sums, i, wide[i]);
  } else {
    combine_lanes<ADD, Formula::SUMS, LEVELS>(state.sum, lanes_log2);
  }
}

template <class Formula, class real, bool COMPENSATED>
GL_INLINE void absorb(RunningSums<Formula, real, COMPENSATED> &sums,
                      RunningSums<Formula, real, COMPENSATED> other) {
  real peak[GL_MAX_SUMS] = {};
#pragma unroll
  for (int i = 0; i < Formula::PEAKS; i++)
    peak[i] = fmax(sums.row.state.peak[i], other.row.state.peak[i]);
  sums.raise_peaks(peak);
  other.raise_peaks(peak);
  sums.minus_column = fmax(sums.minus_column, other.minus_column);
#pragma unroll
  for (int i = 0; i < Formula::SUMS; i++) {
    if (Formula::CANCELS) {
      set_wide_sum(sums, i, wide_sum(sums, i) + wide_sum(other, i));
    } else {
      sums.row.state.sum[i] += other.row.state.sum[i];
    }
  }
}

/* A whole warp replaces its sums by those of all parts, in an order that their count fixes. */
template <class Formula, class real, bool COMPENSATED>
GL_INLINE void merge_parts(const Partial<Formula, real> *parts, unsigned count,
                           RunningSums<Formula, real, COMPENSATED> &sums) {
  sums.clear();
#pragma unroll 1
  for (unsigned index = threadIdx.x % WARP; index < count; index += WARP) {
    RunningSums<Formula, real, COMPENSATED> other = sums;
    Partial<Formula, real> part = parts[index];
    part.give(other);
    absorb(sums, other);
  }
  merge_lanes<WARP_LOG2>(sums, WARP_LOG2);
}

GL_INLINE bool in_first_warp(const gl_plan &plan) { return team_lane(plan) < WARP; }

/* A block that drops its only row meets no barrier for it. */
GL_INLINE bool block_is_idle(const gl_plan &plan, bool kept) {
  return !kept && 1 << plan.launch.team_log2 == plan.launch.threads;
}

/* Leaves the team's sums in its first warp. `merges` counts this block's calls. The buffers take
 * turns, so each call's barrier frees the one before. */
template <int BLOCK_LOG2 = GL_BLOCK_LOG2, class Formula, class real, bool COMPENSATED>
GL_INLINE void merge_team(const gl_plan &plan, unsigned &merges,
                          RunningSums<Formula, real, COMPENSATED> &sums) {
  __shared__ Partial<Formula, real> partials[2][(1 << BLOCK_LOG2) / WARP];
  const int team_log2 = plan.launch.team_log2;
  if ((team_log2 == 0 && !Formula::CANCELS) || block_is_idle(plan, sums.row.kept)) return;
  merge_lanes<WARP_LOG2>(sums, team_log2);
  if (team_log2 <= WARP_LOG2) return;
  const unsigned lane = threadIdx.x % WARP, others = (1u << (team_log2 - WARP_LOG2)) - 1;
  Partial<Formula, real> *own = &partials[++merges % 2][threadIdx.x / WARP];
  if (lane == 0) own->take(sums);
  __syncthreads(); /* every warp's sums are written before any are read */
  if (!in_first_warp(plan)) return;
  own[lane & others].give(sums);
  merge_lanes<BLOCK_LOG2 - WARP_LOG2>(sums, team_log2 - WARP_LOG2, true);
}

/* Returns the term, and replaces the row's saved numbers. Both are right in the first warp. */
template <class Sums, class real>
GL_INLINE double finish_row(const gl_plan &plan, const Sums &sums, OpenRow<real> &row) {
  real saved[GL_MAX_SAVED] = {};
  const double term = in_first_warp(plan) ? sums.finish(saved) : 0;
#pragma unroll
  for (int i = 0; i < GL_MAX_SAVED; i++) row.state.saved[i] = saved[i];
  return term;
}

/* Hands the first warp's saved numbers to its team. The next merge's barrier frees the buffer. */
template <class Formula, class real>
GL_INLINE void share_saved(const gl_plan &plan, bool kept, real *saved) {
  if constexpr (Formula::SAVED > 0) {
    __shared__ real numbers[GL_BLOCK / WARP][Formula::SAVED];
    if (plan.launch.team_log2 <= WARP_LOG2 || block_is_idle(plan, kept)) return;
    real *own = numbers[threadIdx.x >> plan.launch.team_log2];
    if (team_lane(plan) == 0) {
#pragma unroll
      for (int i = 0; i < Formula::SAVED; i++) own[i] = saved[i];
    }
    __syncthreads(); /* the numbers are written before they are read */
#pragma unroll
    for (int i = 0; i < Formula::SAVED; i++) saved[i] = own[i];
  }
}

#endif
