/* Merges the sums of the blocks that hold one row between them. They are a thread-block cluster, so
 * the hardware starts them together, on any few free multiprocessors.
 *
 * Each block has an inbox after its staged row. In a merge, its first warp writes the block's sums
 * into the others' inboxes, and waits until its own has everyone's. An inbox has several boxes,
 * which take turns. A block waits for all others in at least every other merge, and they send only
 * after their earlier reads, so no box is written while it is still needed. */
#ifndef GL_CUDA_ROWS_CLUSTERS_CUH
#define GL_CUDA_ROWS_CLUSTERS_CUH

#include "cuda/device/barriers.cuh"
#include "cuda/device/copies.cuh"
#include "cuda/rows/merging.cuh"

enum { BOXES = 4 };

struct Inbox {
  uint64_t filled[BOXES]; /* barriers, which count the bytes that arrive */
  float boxes[BOXES][(GL_INBOX_BYTES / BOXES - sizeof(uint64_t)) / sizeof(float)];
};

#if __CUDA_ARCH__ >= 900 && GL_TOOLKIT_HAS_CLUSTERS

GL_INLINE Inbox &own_inbox(const gl_plan &plan) {
  return *(Inbox *)((char *)staged + plan.launch.staged_bytes);
}

/* The whole block calls this before its first merge. */
GL_INLINE void open_inbox(const gl_plan &plan) {
  if (gridDim.y == 1) return;
  /* A loop: under a mere predicate the sanitizers take each lane's register for an address. */
  const int boxes = opaque(threadIdx.x == 0 ? BOXES : 0);
#pragma unroll 1
  for (int box = 0; box < boxes; box++) open_barrier(&own_inbox(plan).filled[box], 1);
  sync_cluster();
}

/* For the first warp of each block, whose `merge` counts from 0. It leaves the row's sums in all
 * blocks, or else in the one that records them. */
template <class Formula, bool COMPENSATED>
GL_INLINE void merge_cluster(const gl_plan &plan, unsigned merge, bool for_all,
                             RunningSums<Formula, float, COMPENSATED> &sums) {
  using Message = Partial<Formula, float>;
  static_assert(GL_LARGEST_CLUSTER * sizeof(Message) <= sizeof Inbox::boxes[0], "a box is short");
  const uint64_t *filled = &own_inbox(plan).filled[merge % BOXES];
  const Message *box = (const Message *)own_inbox(plan).boxes[merge % BOXES];
  if (const unsigned block = threadIdx.x; block < (for_all ? gridDim.y : 1)) {
    Message message;
    message.take(sums);
#pragma unroll
    for (int i = 0; i < Message::COUNT; i++)
      send_to(block, &box[own_part()].at[i], __float_as_uint(message.at[i]), filled);
  }
  if (!for_all && !records_rows()) return;
  if (threadIdx.x == 0) expect_bytes(filled, gridDim.y * sizeof(Message));
  __syncwarp();
  await_round(filled, merge / BOXES % 2);
  merge_parts(box, gridDim.y, sums);
}

#else /* the planner then keeps each row in one block */

GL_INLINE void open_inbox(const gl_plan &) {}

template <class Sums>
GL_INLINE void merge_cluster(const gl_plan &, unsigned, bool, Sums &) {}

#endif
#endif
