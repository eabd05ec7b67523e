/* Hopper's barriers in shared memory, which count arrivals and bytes, and its clusters. */
#ifndef GL_CUDA_DEVICE_BARRIERS_CUH
#define GL_CUDA_DEVICE_BARRIERS_CUH

#include "cuda/device/runtime.cuh"

#if __CUDA_ARCH__ >= 900 && GL_TOOLKIT_HAS_CLUSTERS

GL_INLINE uint32_t shared_address(const void *place) {
  return (uint32_t)__cvta_generic_to_shared(place);
}

/* The same place in a block of the cluster. */
GL_INLINE uint32_t address_in(unsigned block, const void *place) {
  uint32_t address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;"
      : "=r"(address)
      : "r"(shared_address(place)), "r"(block));
  return address;
}

/* Other blocks may use it after the next sync_cluster. */
GL_INLINE void open_barrier(uint64_t *barrier, uint32_t arrivals) {
  asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(barrier)), "r"(arrivals)
               : "memory");
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

/* Every thread of the cluster calls this. It orders no memory but the barriers. */
GL_INLINE void sync_cluster() {
  __syncwarp();
  asm volatile("barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;" ::
                   : "memory");
}

/* Arrives, and keeps the round open until that many bytes have too. */
GL_INLINE void expect_bytes(const uint64_t *barrier, uint32_t bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(shared_address(barrier)),
               "r"(bytes)
               : "memory");
}

GL_INLINE void arrive_in(unsigned block, const uint64_t *barrier) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(address_in(block, barrier))
               : "memory");
}

/* Writes a word in a block of the cluster, whose barrier counts its bytes. */
GL_INLINE void send_to(unsigned block, const void *place, uint32_t word, const uint64_t *barrier) {
  asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];" ::"r"(
                   address_in(block, place)),
               "r"(word), "r"(address_in(block, barrier))
               : "memory");
}

/* Waits for the end of a round, of which only the parity counts. Round -1 has always ended. */
GL_INLINE void await_round(const uint64_t *barrier, uint32_t parity) {
  asm volatile(
      "{ .reg .pred over;\n"
      "again: mbarrier.try_wait.parity.shared.b64 over, [%0], %1;\n"
      "@!over bra again; }" ::"r"(shared_address(barrier)),
      "r"(parity)
      : "memory");
}

#endif
#endif
