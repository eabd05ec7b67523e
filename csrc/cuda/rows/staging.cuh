/* Brings a team's whole row into its registers by way of shared memory, where it can arrive while
 * the team works on the row before. A thread reads only what it copied, so there is no barrier. The
 * layout is [input][warp][packet][lane].
 *
 * Each warp's tiles are one run of the row, which is cut at aligned addresses. The first packet may
 * therefore start before the row, in the same allocation, and its span leaves those elements out.
 * Nothing past the row is read. */
#ifndef GL_CUDA_ROWS_STAGING_CUH
#define GL_CUDA_ROWS_STAGING_CUH

#include "cuda/device/copies.cuh"
#include "cuda/rows/lines.cuh"

/* Where in `staged` this warp's tiles of an input are. */
template <int COUNT>
GL_INLINE uint32_t tiles_at(const gl_plan &plan, int input, uint32_t bytes) {
  return plan.launch.tile_offsets[input] + threadIdx.x / WARP * (WARP * COUNT * bytes);
}

GL_INLINE int lanes_log2(const gl_plan &plan) { return min(plan.launch.team_log2, (int)WARP_LOG2); }

/* A thread's place in a row, counted in elements from the row's aligned start. */
template <int COUNT>
struct Cursor {
  static constexpr uint32_t RUN = COUNT * WARP;
  uint32_t position, lead, whole_end;

  __device__ __forceinline__ Cursor(const gl_plan &plan, const Line<true> &line)
      : position(team_lane(plan) / WARP * RUN + (team_lane(plan) % WARP << packet_log2(plan))),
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
  if (bytes > 0) copy_short_packet<SIZE>(to, from, bytes, end);
}

template <int INPUTS, int COUNT>
GL_INLINE void stage_row(const gl_plan &plan, const Line<true> &line) {
  const Cursor<COUNT> cursor(plan, line);
#pragma unroll
  for (int i = 0; i < INPUTS; i++) {
    const gl_operand &input = plan.inputs[i];
    const int64_t column = (int64_t)cursor.position - cursor.lead;
    const char *from =
        (const char *)input.data + (offset_of<true>(plan, input, line.row) + column) * input.bytes;
    const uint32_t bytes = input.bytes, tiles = tiles_at<COUNT>(plan, i, bytes);
    if (cursor.ends_inside() && plan.launch.eights) {
      copy_whole_tile<16, COUNT / 8>(tiles, from);
    } else if (cursor.ends_inside() && bytes == 4) {
      copy_whole_tile<16, COUNT / 4>(tiles, from);
    } else if (plan.launch.eights || bytes == 4) {
      copy_first_bytes<16>(tiles, from, plan.launch.ends[i], lanes_log2(plan),
                           cursor.count(plan) * bytes);
    } else {
      copy_first_bytes<8>(tiles, from, plan.launch.ends[i], lanes_log2(plan),
                          cursor.count(plan) * bytes);
    }
  }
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
GL_INLINE void read_tiles(const gl_plan &plan, float (*tiles)[COUNT]) {
  uint32_t words[INPUTS][COUNT / 2];
  if (plan.launch.eights) {
#pragma unroll
    for (int i = 0; i < INPUTS; i++)
      read_words<uint4, COUNT / 2>(tiles_at<COUNT>(plan, i, 2), words[i]);
#pragma unroll
    for (int i = 0; i < INPUTS; i++) widen<COUNT>(plan.inputs[i].dtype, words[i], tiles[i]);
    return;
  }
#pragma unroll
  for (int i = 0; i < INPUTS; i++) {
    if (plan.inputs[i].bytes == 4) {
      read_words<uint4, COUNT>(tiles_at<COUNT>(plan, i, 4), tiles[i]);
    } else {
      read_words<uint2, COUNT / 2>(tiles_at<COUNT>(plan, i, 2), words[i]);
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
