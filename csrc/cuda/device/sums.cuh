/* Sums across threads, always in a fixed order. */
#ifndef GL_CUDA_DEVICE_SUMS_CUH
#define GL_CUDA_DEVICE_SUMS_CUH

#include "cuda/device/runtime.cuh"

enum { WARP = 32, WARP_LOG2 = 5 };
enum Combine { ADD, LARGEST };

/* Makes a float's bits sort as an integer, and undoes that. */
GL_INLINE int flip_negative(int bits) { return bits ^ (bits >> 31 & 0x7fffffff); }

/* Combines each value over aligned groups of 2^lanes_log2 lanes; every lane gets the same bits. */
template <Combine HOW, int COUNT, int LEVELS = WARP_LOG2, class real>
GL_INLINE void combine_lanes(real *values, int lanes_log2) {
#if __CUDA_ARCH__ >= 800
  if constexpr (HOW == LARGEST && sizeof(real) == sizeof(float)) {
    if (lanes_log2 >= WARP_LOG2) { /* one step in place of five, but only for integers */
#pragma unroll
      for (int i = 0; i < COUNT; i++) {
        const int largest = __reduce_max_sync(~0u, flip_negative(__float_as_int(values[i])));
        values[i] = __int_as_float(flip_negative(largest));
      }
      return;
    }
  }
#endif
  /* A level too many is shuffled and dropped, which costs less than a branch per level. */
#pragma unroll
  for (int level = 0; level < LEVELS; level++) {
#pragma unroll
    for (int i = 0; i < COUNT; i++) {
      const real other = __shfl_xor_sync(~0u, values[i], 1 << level);
      if (level < lanes_log2) values[i] = HOW == ADD ? values[i] + other : fmax(values[i], other);
    }
  }
}

/* The two halves of combine_team, for a caller that has a barrier of its own to put between. */
template <Combine HOW, int COUNT, class real, int WARPS>
GL_INLINE void offer_to_team(real *values, int team_log2, real (*exchange)[WARPS]) {
  combine_lanes<HOW, COUNT>(values, team_log2);
  if (team_log2 <= WARP_LOG2 || threadIdx.x % WARP != 0) return;
#pragma unroll
  for (int i = 0; i < COUNT; i++) exchange[i][threadIdx.x / WARP] = values[i];
}

template <Combine HOW, int COUNT, class real, int WARPS>
GL_INLINE void collect_from_team(real *values, int team_log2, const real (*exchange)[WARPS]) {
  if (team_log2 <= WARP_LOG2) return;
  const unsigned warp = threadIdx.x / WARP, lane = threadIdx.x % WARP;
  const unsigned others = (1u << (team_log2 - WARP_LOG2)) - 1;
#pragma unroll
  for (int i = 0; i < COUNT; i++) values[i] = exchange[i][(warp & ~others) | (lane & others)];
  /* The other lanes hold repeats, which do not change a maximum. */
  const int lanes_log2 = HOW == LARGEST ? WARP_LOG2 : team_log2 - WARP_LOG2;
  combine_lanes<HOW, COUNT, GL_MAX_TEAM_LOG2 - WARP_LOG2>(values, lanes_log2);
}

/* Combines each value over teams of any size. The whole block calls it, and passes a barrier before
 * it passes the same `exchange` again. */
template <Combine HOW, int COUNT, class real, int WARPS>
GL_INLINE void combine_team(real *values, int team_log2, real (*exchange)[WARPS]) {
  offer_to_team<HOW, COUNT>(values, team_log2, exchange);
  if (team_log2 <= WARP_LOG2) return;
  __syncthreads(); /* every warp's value is written before any is read */
  collect_from_team<HOW, COUNT>(values, team_log2, exchange);
}

/* Counts this block in, once what it has written is visible. The whole block calls it, and learns
 * whether it is the last of `blocks`, which then sees what the others wrote. */
GL_INLINE bool arrives_last(unsigned *arrivals, unsigned blocks) {
  bool last = false;
  if (threadIdx.x == 0) {
    __threadfence();
    last = atomicInc(arrivals, blocks - 1) == blocks - 1; /* wraps back to zero */
    if (last) __threadfence();
  }
  return __syncthreads_or(last);
}

/* Adds every thread's `totals`, and returns true to the one thread that then holds them. The block
 * that arrives last adds the blocks' partial sums by index, so the order of arrival does not
 * matter. */
template <int MOST_THREADS = GL_BLOCK, int COUNT>
GL_INLINE bool sum_over_grid(gl_sum_slot *slot, double (&totals)[COUNT]) {
  constexpr int PAIRS = COUNT / 2;
  static_assert(COUNT % 2 == 0, "a slot holds pairs, GL_MAX_PARTIAL_SUMS over all blocks");
  __shared__ double exchange[COUNT][MOST_THREADS / WARP];
  const int block_log2 = 31 - __clz(blockDim.x);
  combine_team<ADD, COUNT>(totals, block_log2, exchange);
  if (gridDim.x == 1) return threadIdx.x == 0;
#pragma unroll
  for (int i = 0; i < PAIRS; i++) {
    const double2 pair = make_double2(totals[2 * i], totals[2 * i + 1]);
    if (threadIdx.x == 0) __stcg(&slot->partials[blockIdx.x * PAIRS + i], pair);
    totals[2 * i] = totals[2 * i + 1] = 0;
  }
  if (!arrives_last(&slot->arrivals, gridDim.x)) return false; /* also frees `exchange` */
  for (unsigned block = threadIdx.x; block < gridDim.x; block += blockDim.x) {
#pragma unroll
    for (int i = 0; i < PAIRS; i++) {
      const double2 partial = __ldcg(&slot->partials[block * PAIRS + i]);
      totals[2 * i] += partial.x;
      totals[2 * i + 1] += partial.y;
    }
  }
  combine_team<ADD, COUNT>(totals, block_log2, exchange);
  return threadIdx.x == 0;
}

/* Adds every thread's sum and count, and writes the loss. */
template <int MOST_THREADS = GL_BLOCK>
GL_INLINE void finish_sum(const gl_plan &plan, gl_sum_slot *slot, double sum, double kept) {
  double totals[2] = {sum, kept};
  if (sum_over_grid<MOST_THREADS>(slot, totals)) gl_write_total(&plan, totals[0], totals[1]);
}

/* Ends the count that comes before a step. The loss that this writes is replaced later. */
GL_INLINE void finish_count(const gl_plan &plan, gl_sum_slot *slot, double count) {
  double totals[2] = {0, count};
  if (!sum_over_grid(slot, totals)) return;
  gl_write_total(&plan, totals[0], totals[1]);
  gl_save_guess(&plan);
}

#endif
