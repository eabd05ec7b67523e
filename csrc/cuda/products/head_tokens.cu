/* Two small kernels on a head's tokens. One block lists them, by a running count of the kept ones.
 * A warp picks one token's logits. */
#include "cuda/products/head_steps.cuh"

enum { LISTING_THREADS = WARP * WARP };

static __global__ __launch_bounds__(LISTING_THREADS) void list_tokens(
    const __grid_constant__ gl_listing listing) {
  __shared__ float kept_by_warp[WARP];
  const int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
  int64_t earlier = 0;
  for (int64_t first = 0; first < listing.rows; first += LISTING_THREADS) {
    const int64_t row = first + threadIdx.x;
    const bool kept =
        row < listing.rows && gl_load(listing.kept.data, listing.kept.dtype, row) != 0;
    const unsigned lanes = __ballot_sync(~0u, kept);
    if (lane == 0) kept_by_warp[warp] = __popc(lanes);
    __syncthreads();
    float counts[] = {lane < warp ? kept_by_warp[lane] : 0, kept_by_warp[lane]};
    combine_lanes<ADD, 2>(counts, WARP_LOG2);
    if (row < listing.rows)
      gl_list_token(&listing, row, kept,
                    earlier + (int)counts[0] + __popc(lanes & ((1u << lane) - 1)));
    earlier += (int)counts[1];
    __syncthreads();
  }
  if (threadIdx.x != 0) return;
  *listing.count = listing.compacts ? earlier : listing.rows;
  *listing.tickets = 0;
}

gpuloss_status gl_cuda_list_tokens(const gl_listing *listing, const gl_context *context) {
  void *arguments[] = {(void *)listing};
  return gl_launch_kernel((const void *)list_tokens, 1, LISTING_THREADS, arguments, 0, context);
}

static __global__ __launch_bounds__(WARP) void pick_logits(const
                                                           __grid_constant__ gl_picking picking) {
  const int64_t count = picking.ids.sizes[1];
  for (int64_t first = 0; first < count; first += WARP) {
    const bool exists = first + threadIdx.x < count;
    const gl_pick pick =
        exists ? gl_find_pick(&picking, blockIdx.x, first + threadIdx.x) : gl_pick{};
    if (pick.is_bad) reject(GL_BAD_ID);
    if (!picking.backward) {
      if (exists) gl_write_pick(&picking, pick);
      continue;
    }
    /* Lanes that name one class add to it one after another. */
    const unsigned alike =
        __match_any_sync(~0u, pick.kept ? pick.logit : -1 - (int64_t)threadIdx.x);
    const int own_turn = __popc(alike & ((1u << threadIdx.x) - 1));
    const double upstream =
        pick.kept ? gl_load(picking.picked.data, picking.picked.dtype, pick.picked) : 0;
    for (int turn = 0; __any_sync(~0u, turn <= own_turn); turn++) {
      if (pick.kept && turn == own_turn) gl_add_to_pick(&picking, pick, upstream);
      __syncwarp();
    }
  }
}

gpuloss_status gl_cuda_pick(const gl_picking *picking, const gl_context *context) {
  if (picking->logits.sizes[0] == 0) return GPULOSS_OK;
  void *arguments[] = {(void *)picking};
  return gl_launch_kernel((const void *)pick_logits, (unsigned)picking->logits.sizes[0], WARP,
                          arguments, 0, context);
}
