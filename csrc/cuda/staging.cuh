/* Asynchronous copies of a thread's next tiles into shared memory. Each thread reads back only what
 * it copied, so no barrier is needed. Before Ampere the same calls copy synchronously. */
#ifndef GL_CUDA_STAGING_CUH
#define GL_CUDA_STAGING_CUH

#include <cuda_pipeline.h>

#include "cuda/runtime.cuh"
#include "cuda/sums.cuh"
#include "cuda/tile.cuh"

/* Laid out [warp][input][packet][lane]. A packet of halves takes the first half of its place's
 * row, so that lanes stay adjacent. */
template <int INPUTS, class Packet>
GL_INLINE Packet *staged_packet(int input, int e) {
  extern __shared__ float4 staging[];
  constexpr int PACKETS = GL_ROW_TILE / GL_PACKET;
  float4 *row = staging + ((threadIdx.x / WARP * INPUTS + input) * PACKETS + e / GL_PACKET) * WARP;
  return (Packet *)row + threadIdx.x % WARP;
}

template <int INPUTS, class Packet>
GL_INLINE void stage_packets(int input, char *start, int team, unsigned inside) {
  const Packet *source = (const Packet *)start;
#pragma unroll
  for (int e = 0; e < GL_ROW_TILE; e += GL_PACKET, source += team) {
    if (has_bit(inside, e))
      __pipeline_memcpy_async(staged_packet<INPUTS, Packet>(input, e), source, sizeof(Packet));
  }
}

/* The widest rows have a multiprocessor to themselves, so nothing hides their address arithmetic.
 * With constants there is none. */
template <int INPUTS, class Packet>
GL_INLINE void stage_packets(int input, char *start, Span<GL_ROW_TILE, true> span) {
  if (span.team == GL_MAX_TEAM && span.inside == WHOLE<GL_ROW_TILE>) {
    stage_packets<INPUTS, Packet>(input, start, GL_MAX_TEAM, WHOLE<GL_ROW_TILE>);
  } else {
    stage_packets<INPUTS, Packet>(input, start, opaque(span.team), opaque(span.inside));
  }
}

template <int INPUTS>
GL_INLINE void stage_tiles(const gl_plan &plan, Span<GL_ROW_TILE, true> span) {
#pragma unroll
  for (int i = 0; i < INPUTS; i++) {
    char *start = start_of(plan, plan.inputs[i], span);
    if (plan.inputs[i].bytes == 4) {
      stage_packets<INPUTS, float4>(i, start, span);
    } else {
      stage_packets<INPUTS, float2>(i, start, span);
    }
  }
  __pipeline_commit();
}

/* Not a generic lambda, on which nvcc 13.0 aborts here. */
template <int INPUTS>
struct StagedReader {
  int input;

  template <class Packet>
  __device__ __forceinline__ void operator()(Packet &packet, int e) const {
    packet = *staged_packet<INPUTS, Packet>(input, e);
  }
};

/* Elements that were not staged hold anything. */
template <int INPUTS>
GL_INLINE void load_staged_tiles(const gl_plan &plan, float (*tiles)[GL_ROW_TILE]) {
  __pipeline_wait_prior(0);
#pragma unroll
  for (int i = 0; i < INPUTS; i++) {
    const int encoding = unpack<GL_ROW_TILE>(plan.inputs[i], tiles[i], StagedReader<INPUTS>{i});
    decode<GL_ROW_TILE, true>(encoding, tiles[i]);
  }
}

/* Gives the staging kernel its shared memory, or clears launch.plain if it cannot run the plan. */
static inline gpuloss_status plan_staging(const void *kernel, gl_gpu gpu, const gl_context *context,
                                          gl_plan *plan, size_t *bytes) {
  enum { STATIC_BYTES = 4096, GRANTED_BYTES = 48 * 1024 };
  const int thread_bytes = plan->input_count * GL_ROW_TILE * (int)sizeof(float);
  const int needed = plan->launch.threads * thread_bytes, most = gpu.shared_bytes - STATIC_BYTES;
  plan->launch.plain &= needed <= most;
  for (int i = 0; i < plan->input_count; i++) plan->launch.plain &= plan->inputs[i].packed;
  if (!plan->launch.plain) return GPULOSS_OK;
  *bytes = needed;
  if (needed <= GRANTED_BYTES - STATIC_BYTES) return GPULOSS_OK;
  /* Always the same value, so that calls from several threads cannot undercut each other. */
  return gl_check_cuda(
      cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, most), context);
}

#endif
