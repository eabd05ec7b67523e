/* Keeps a team's row in shared memory for several passes. Each thread has a slot per chunk, and the
 * last pass refills each slot that it has read with the next row's chunk. A thread reads only what
 * it copied, so there is no barrier. A slot is laid out [input][warp][packet][lane].
 *
 * Each warp's tiles are one run of the row, which is cut at aligned addresses. The first packet may
 * therefore start before the row, in the same allocation, and its span leaves those elements out.
 * Nothing past the row is read. */
#ifndef GL_CUDA_ROWS_STAGING_CUH
#define GL_CUDA_ROWS_STAGING_CUH

#include "cuda/rows/lines.cuh"

/* Copies that do not make their thread wait. Before Ampere nothing is staged. */
#if __CUDA_ARCH__ >= 800
#define GL_ASYNC(...) asm volatile(__VA_ARGS__ : "memory")
#else
#define GL_ASYNC(...)
#endif

GL_INLINE void end_copies() { GL_ASYNC("cp.async.commit_group;" ::); }

template <int PENDING_GROUPS>
GL_INLINE void await_copies() {
  GL_ASYNC("cp.async.wait_group %0;" ::"n"(PENDING_GROUPS));
}

extern __shared__ float4 staged[];

/* Where in `staged` this warp's tiles of an input are. */
template <int COUNT>
GL_INLINE uint32_t tiles_at(const gl_plan &plan, uint32_t slot, int input, uint32_t bytes) {
  return slot + plan.launch.slot_offsets[input] + threadIdx.x / WARP * (WARP * COUNT * bytes);
}

GL_INLINE int lanes_log2(const gl_plan &plan) { return min(plan.launch.team_log2, (int)WARP_LOG2); }

/* A thread's place in a row, counted in elements from the row's aligned start. */
template <int COUNT>
struct Cursor {
  static constexpr uint32_t RUN = COUNT * WARP;
  uint32_t position, lead, whole_end;

  __device__ __forceinline__ Cursor(const gl_plan &plan, const Line<true> &line)
      : position((own_part() * COUNT << plan.launch.team_log2) + team_lane(plan) / WARP * RUN +
                 (team_lane(plan) % WARP << packet_log2(plan))),
        lead(line.lead(plan)),
        whole_end(plan.launch.team_log2 < WARP_LOG2 ? 0 : end(plan) / RUN * RUN) {}

  __device__ __forceinline__ uint32_t end(const gl_plan &plan) const {
    return (uint32_t)plan.width + lead;
  }

  /* Whether a whole warp's run ends within the row. */
  __device__ __forceinline__ bool ends_inside() const { return position < whole_end; }

  __device__ __forceinline__ bool is_whole() const {
    return ends_inside() && (position >= RUN || lead == 0);
  }

  /* How many of the tile's elements come before the row's end. */
  __device__ __forceinline__ uint32_t count(const gl_plan &plan) const {
    const uint32_t left = end(plan) - min(end(plan), opaque(position));
    const int log2 = packet_log2(plan), round_log2 = log2 + lanes_log2(plan);
    const uint32_t rest = min(left & ((1u << round_log2) - 1), 1u << log2);
    return min((left >> round_log2 << log2) + rest, (uint32_t)COUNT);
  }

  __device__ __forceinline__ unsigned inside(const gl_plan &plan) const {
    return __funnelshift_lc(~0u, 0, count(plan)) & ~0u << (position == 0 ? lead : 0);
  }

  __device__ __forceinline__ Span<COUNT, true> span(const gl_plan &plan, gl_row row) const {
    return {row,
            position - lead,
            1,
            1 << lanes_log2(plan),
            is_whole() ? WHOLE<COUNT> : inside(plan),
            plan.launch.eights};
  }
};

template <int SIZE>
GL_INLINE void copy_packet(uint32_t to, const char *from) {
  if constexpr (SIZE == 16) {
    GL_ASYNC("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to), "l"(from));
  } else {
    GL_ASYNC("cp.async.ca.shared.global [%0], [%1], 8;" ::"r"(to), "l"(from));
  }
}

template <int SIZE, int PACKETS>
GL_INLINE void copy_whole_tile(uint32_t tiles, const char *from) {
#pragma unroll
  for (int packet = 0; packet < PACKETS; packet++)
    copy_packet<SIZE>(tiles + (packet * WARP + threadIdx.x % WARP) * SIZE,
                      from + packet * WARP * SIZE);
}

template <int SIZE>
GL_INLINE void copy_first_bytes(uint32_t tiles, const char *from, const char *end, int lanes_log2,
                                uint32_t bytes) {
  uint32_t to = tiles + threadIdx.x % WARP * SIZE;
#pragma unroll 1
  for (; bytes >= SIZE; bytes -= SIZE, to += WARP * SIZE, from += SIZE << lanes_log2)
    copy_packet<SIZE>(to, from);
  if (bytes == 0) return;
  if (from + SIZE <= end) {
    GL_ASYNC("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(to), "l"(from), "n"(SIZE),
             "r"(bytes));
    return;
  }
  /* memcheck counts that copy as a whole packet, so the input's very last one is loaded instead. */
#pragma unroll 1
  for (; bytes > 0; bytes -= 2, to += 2, from += 2)
    GL_ASYNC("st.shared.u16 [%0], %1;" ::"r"(to), "h"(*(const uint16_t *)from));
}

/* For an input that is out of phase with the first, or constant along the row: the same packets,
 * an element at a time. `inside` has a bit for each. */
template <class Element, int COUNT>
GL_INLINE void gather_packets(const gl_plan &plan, uint32_t offset, const char *from, int stride,
                              unsigned inside) {
  struct alignas(GL_PACKET * sizeof(Element)) Four {
    Element at[GL_PACKET];
  };
  const int lanes = opaque(1 << lanes_log2(plan)), log2 = opaque(packet_log2(plan));
  stride = opaque(stride);
#pragma unroll 4
  for (int e = 0; e < COUNT; e += GL_PACKET) {
    const int packet = e >> log2, within = e - (packet << log2);
    const Element *source = (const Element *)from + ((e - within) * lanes + within) * stride;
    Four four = {};
#pragma unroll
    for (int i = 0; i < GL_PACKET; i++) {
      if (has_bit(inside, e + i)) four.at[i] = __ldg(source + i * stride);
    }
    const int place = ((packet * WARP + threadIdx.x % WARP) << log2) + within;
    ((Four *)((char *)staged + offset))[place / GL_PACKET] = four;
  }
}

/* Copies one row into the slots, a chunk at a time. */
template <int INPUTS, int COUNT>
struct Filler {
  Cursor<COUNT> cursor;
  const char *from[INPUTS];
  unsigned copied = 0, gathered = 0; /* a bit per input; a dropped row has neither */

  __device__ __forceinline__ Filler(const gl_plan &plan, const Line<true> &line, bool kept)
      : cursor(plan, line) {
#pragma unroll
    for (int i = 0; i < INPUTS; i++) {
      const gl_operand &input = plan.inputs[i];
      const int64_t column = input.packed ? (int64_t)cursor.position - cursor.lead : 0;
      from[i] = (const char *)input.data +
                (offset_of<true>(plan, input, line.row) + column) * input.bytes;
      const uint32_t within = (input.bytes << packet_log2(plan)) - 1;
      const bool in_phase = i == 0 || (input.packed && ((uintptr_t)from[i] & within) == 0);
      (in_phase ? copied : gathered) |= (unsigned)kept << i;
    }
  }

  __device__ __forceinline__ void copy(const gl_plan &plan, uint32_t slot) const {
#pragma unroll
    for (int i = 0; i < INPUTS; i++) {
      if (!has_bit(copied, i)) continue;
      const uint32_t bytes = plan.inputs[i].bytes;
      const uint32_t tiles =
          (uint32_t)__cvta_generic_to_shared(staged) + tiles_at<COUNT>(plan, slot, i, bytes);
      if (cursor.ends_inside() && plan.launch.eights) {
        copy_whole_tile<16, COUNT / 8>(tiles, from[i]);
      } else if (cursor.ends_inside() && bytes == 4) {
        copy_whole_tile<16, COUNT / 4>(tiles, from[i]);
      } else if (plan.launch.eights || bytes == 4) {
        copy_first_bytes<16>(tiles, from[i], plan.launch.ends[i], lanes_log2(plan),
                             cursor.count(plan) * bytes);
      } else {
        copy_first_bytes<8>(tiles, from[i], plan.launch.ends[i], lanes_log2(plan),
                            cursor.count(plan) * bytes);
      }
    }
  }

  /* Gathering takes registers, so it comes once the slot's old tiles are no longer needed. The
   * copies form two groups, so that a pass can start on the first while the second arrives. */
  __device__ __forceinline__ void finish(const gl_plan &plan, uint32_t slot) {
#pragma unroll
    for (int i = 1; i < INPUTS; i++) {
      if (!has_bit(gathered, i)) continue;
      const gl_operand &input = plan.inputs[i];
      const uint32_t offset = tiles_at<COUNT>(plan, slot, i, input.bytes);
      if (input.bytes == 4) {
        gather_packets<uint32_t, COUNT>(plan, offset, from[i], input.packed, cursor.inside(plan));
      } else {
        gather_packets<uint16_t, COUNT>(plan, offset, from[i], input.packed, cursor.inside(plan));
      }
    }
#pragma unroll
    for (int i = 0; i < INPUTS; i++) from[i] += plan.launch.leap_bytes[i];
    cursor.position += plan.launch.leap;
    if (slot == plan.launch.middle_slot) end_copies();
  }
};

#define FOR_EACH_SLOT(plan, slot)                                                \
  _Pragma("unroll 1") for (uint32_t slot = 0; slot < (plan).launch.staged_bytes; \
                           slot += (plan).launch.slot_bytes)

template <int INPUTS, int COUNT>
GL_INLINE void stage_row(const gl_plan &plan, const Line<true> &line, bool kept) {
  Filler<INPUTS, COUNT> filler(plan, line, kept);
  FOR_EACH_SLOT(plan, slot) {
    filler.copy(plan, slot);
    filler.finish(plan, slot);
  }
  end_copies();
}

template <class Packet, int WORDS>
GL_INLINE void read_words(uint32_t tiles, void *words) {
  constexpr int SIZE = sizeof(Packet) / sizeof(uint32_t);
#pragma unroll
  for (int word = 0; word < WORDS; word += SIZE) {
    const Packet packet =
        ((const Packet *)((char *)staged + tiles))[word / SIZE * WARP + threadIdx.x % WARP];
    memcpy((uint32_t *)words + word, &packet, sizeof packet);
  }
}

/* Elements that were not copied hold anything. */
template <int INPUTS, int COUNT>
GL_INLINE void read_slot(const gl_plan &plan, uint32_t slot, float (*tiles)[COUNT]) {
  uint32_t words[INPUTS][COUNT / 2];
  if (plan.launch.eights) {
#pragma unroll
    for (int i = 0; i < INPUTS; i++)
      read_words<uint4, COUNT / 2>(tiles_at<COUNT>(plan, slot, i, 2), words[i]);
#pragma unroll
    for (int i = 0; i < INPUTS; i++) widen<COUNT>(plan.inputs[i].dtype, words[i], tiles[i]);
    return;
  }
#pragma unroll
  for (int i = 0; i < INPUTS; i++) {
    if (plan.inputs[i].bytes == 4) {
      read_words<uint4, COUNT>(tiles_at<COUNT>(plan, slot, i, 4), tiles[i]);
    } else {
      read_words<uint2, COUNT / 2>(tiles_at<COUNT>(plan, slot, i, 2), words[i]);
      widen<COUNT>(plan.inputs[i].dtype, words[i], tiles[i]);
    }
  }
}

/* A class that both sides of a divergence rule out adds nothing, so its tiles need no tests. */
template <int INPUTS, int COUNT>
GL_INLINE void pad_with_nothing(float (*tiles)[COUNT], unsigned inside) {
#pragma unroll
  for (int i = 0; i < INPUTS; i++) fill_except(tiles[i], inside, -INFINITY);
}

#endif
