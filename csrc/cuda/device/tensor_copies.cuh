/* Hopper's copy engine (TMA), which brings a box of a matrix of halves into shared memory.
 *
 * A box is 64 elements wide along memory, which is 128 bytes. Within each eight such lines, line i
 * has its 16-byte piece j at place j ^ i, as the tensor cores expect. What lies outside the matrix
 * arrives as zeros. */
#ifndef GL_CUDA_DEVICE_TENSOR_COPIES_CUH
#define GL_CUDA_DEVICE_TENSOR_COPIES_CUH

#include <cuda.h>

#include "cuda/device/barriers.cuh"

enum { BOX_WIDTH = 64, BOX_LINE_BYTES = 128 };

/* `count` lines of `length` halves, `stride` apart. Both that and `data` are 16-byte aligned. */
struct gl_lines {
  const void *data;
  int64_t count, length, stride;
};

gpuloss_status gl_map_boxes(gl_lines lines, int box_lines, const gl_context *context,
                            CUtensorMap *map);

#if __CUDA_ARCH__ >= 900 && GL_TOOLKIT_HAS_CLUSTERS

/* The barrier counts the box's bytes. */
GL_INLINE void copy_box(const CUtensorMap &map, int line, int along, void *to,
                        const uint64_t *barrier) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3}], [%4];" ::"r"(shared_address(to)),
      "l"(&map), "r"(along), "r"(line), "r"(shared_address(barrier))
      : "memory");
}

/* One read serves the same place and barrier in both blocks of a cluster. */
GL_INLINE void copy_box_to_pair(const CUtensorMap &map, int line, int along, void *to,
                                const uint64_t *barrier) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(shared_address(to)),
      "l"(&map), "r"(along), "r"(line), "r"(shared_address(barrier)), "h"((uint16_t)3)
      : "memory");
}

#endif
#endif
