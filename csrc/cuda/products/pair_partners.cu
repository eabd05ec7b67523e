/* Adds the partners' gradient to one side's sums. A block takes a slot. The first slot that joins a
 * row adds all that do, in their order, so the bits repeat. */
#include "cuda/products/pairs.cuh"

enum { PARTNER_THREADS = 128, PER_THREAD = 4 };

/* Returns the last slot that joins the same row as the block's, or -1 if an earlier one does. */
GL_INLINE int last_slot_with(const gl_pairs &pairs, int side, gl_rows rows, int row) {
  __shared__ float exchange[2][PARTNER_THREADS / WARP];
  const int per_anchor = pairs.partners.per_anchor, slot = blockIdx.x;
  if (side == GL_LEFT) {
    const int first = slot - slot % per_anchor;
    return slot > first && pairs.partners.columns[first] >= 0 ? -1 : first + per_anchor - 1;
  }
  static_assert(GL_PAIR_ALIGNMENT % 4 == 0, "a strip's slots are whole packets");
  int first = slot, last = slot;
#pragma unroll 4
  for (int packet = threadIdx.x; packet < (int)gridDim.x / 4; packet += PARTNER_THREADS) {
    const int4 four = ((const int4 *)pairs.partners.columns)[packet];
    const int columns[] = {four.x, four.y, four.z, four.w};
#pragma unroll
    for (int i = 0; i < 4; i++) {
      if (columns[i] == row) first = min(first, 4 * packet + i), last = max(last, 4 * packet + i);
    }
  }
  float ends[] = {-(float)first, (float)last};
  combine_team<LARGEST, 2>(ends, 31 - __clz(PARTNER_THREADS), exchange);
  return -ends[0] < (float)slot ? -1 : (int)ends[1];
}

static __global__ void __launch_bounds__(PARTNER_THREADS)
    add_partners(const __grid_constant__ gl_pairs pairs, int side, gl_rows rows) {
  const int row = gl_row_of_slot(&pairs, side, rows, blockIdx.x), depth = (int)pairs.depth;
  const int last = row < 0 ? -1 : last_slot_with(pairs, side, rows, row);
  if (last < 0) return;
  const double share = gl_own_share(&pairs, side, row);
  for (int part = 0; part < depth; part += PER_THREAD * PARTNER_THREADS) {
    const auto column_at = [&](int i) { return part + i * PARTNER_THREADS + (int)threadIdx.x; };
    const auto element = [&](int of_side, int of_row, int i) {
      return column_at(i) < depth ? gl_factor_at(&pairs, of_side, of_row, column_at(i)) : 0;
    };
    double own[PER_THREAD], sums[PER_THREAD] = {};
#pragma unroll
    for (int i = 0; i < PER_THREAD; i++) own[i] = share * element(side, row, i);
    for (int first = blockIdx.x; first <= last; first += WARP) {
      const int seen = first + threadIdx.x % WARP;
      const bool joins = seen <= last && gl_row_of_slot(&pairs, side, rows, seen) == row;
      for (unsigned found = __ballot_sync(~0u, joins); found != 0; found &= found - 1) {
        const int slot = first + __ffs(found) - 1,
                  other = gl_row_of_slot(&pairs, !side, rows, slot);
#pragma unroll
        for (int i = 0; i < PER_THREAD; i++)
          sums[i] += pairs.partners.pulls[slot] * (own[i] - element(!side, other, i));
      }
    }
#pragma unroll
    for (int i = 0; i < PER_THREAD; i++) {
      if (column_at(i) < depth) gl_add_to_sum(&pairs, side, row, column_at(i), sums[i]);
    }
  }
}

gpuloss_status gl_cuda_add_partners(const gl_pairs *pairs, int side, gl_rows rows,
                                    const gl_context *context) {
  const unsigned slots = (unsigned)rows.count * pairs->partners.per_anchor;
  void *arguments[] = {(void *)pairs, &side, &rows};
  return gl_launch_kernel((const void *)add_partners, slots, PARTNER_THREADS, arguments, 0,
                          context);
}
