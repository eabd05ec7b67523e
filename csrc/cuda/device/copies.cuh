/* Copies into a block's dynamic shared memory. From Ampere on, they do not make their thread wait.
 */
#ifndef GL_CUDA_DEVICE_COPIES_CUH
#define GL_CUDA_DEVICE_COPIES_CUH

#include <type_traits>

#include "cuda/device/runtime.cuh"

extern __shared__ float4 staged[];

/* Offsets into `staged` are in bytes. */
template <class T>
GL_INLINE T &staged_at(uint32_t offset) {
  return *(T *)((char *)staged + offset);
}

GL_INLINE void end_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

template <int PENDING_GROUPS>
GL_INLINE void await_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING_GROUPS) : "memory");
#endif
}

template <int SIZE>
GL_INLINE void copy_packet(uint32_t offset, const char *from) {
#if __CUDA_ARCH__ >= 800
  const uint32_t to = (uint32_t)__cvta_generic_to_shared(staged) + offset;
  if constexpr (SIZE == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to), "l"(from) : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 8;" ::"r"(to), "l"(from) : "memory");
  }
#else
  using Packet = std::conditional_t<SIZE == 16, uint4, uint2>;
  staged_at<Packet>(offset) = *(const Packet *)from;
#endif
}

/* Reads only the first `bytes`. memcheck counts that as a whole packet, so one that passes the
 * `end` of its tensor is loaded instead. */
template <int SIZE>
GL_INLINE void copy_short_packet(uint32_t offset, const char *from, uint32_t bytes,
                                 const char *end) {
#if __CUDA_ARCH__ >= 800
  if (from + SIZE <= end) {
    const uint32_t to = (uint32_t)__cvta_generic_to_shared(staged) + offset;
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(to), "l"(from), "n"(SIZE),
                 "r"(bytes)
                 : "memory");
    return;
  }
#endif
#pragma unroll 1
  for (uint32_t i = 0; i < bytes; i++) staged_at<char>(offset + i) = from[i];
}

#endif
