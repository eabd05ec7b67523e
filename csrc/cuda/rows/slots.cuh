/* Keeps the body of a team's row in shared memory, as lines.cuh cuts it. A thread takes one packet
 * of each chunk, and has a slot for it. It reads only what it copied, so there is no barrier.
 *
 * A slot has 16 bytes for each input, and as many again where eight halves are to be replaced by
 * floats. Slots are laid out [chunk][warp][16 bytes of the slot][lane]. */
#ifndef GL_CUDA_ROWS_SLOTS_CUH
#define GL_CUDA_ROWS_SLOTS_CUH

#include "cuda/rows/briefs.cuh"

/* Calls use(size) with the elements in a packet, as a type. */
template <class Use>
GL_INLINE void with_packet_size(const gl_plan &plan, Use use) {
  if (plan.launch.eights) {
    use(std::integral_constant<int, 2 * GL_PACKET>());
  } else {
    use(std::integral_constant<int, GL_PACKET>());
  }
}

template <int SIZE>
GL_INLINE uint64_t bytes_before(const gl_operand &operand, uint32_t packet) {
  return (uint64_t)packet * (SIZE > GL_PACKET ? GL_PACKET_BYTES : SIZE * operand.bytes);
}

/* A gradient is not read again soon, so it should not crowd the cache. */
template <int SIZE>
GL_INLINE void store_packet(const gl_operand &operand, char *body, uint32_t packet,
                            const float (&tile)[SIZE]) {
  char *to = body + bytes_before<SIZE>(operand, packet);
  if (SIZE == GL_PACKET && operand.bytes == 4)
    return __stcs((float4 *)to, make_float4(tile[0], tile[1], tile[2], tile[3]));
  uint32_t words[SIZE / 2];
  pack_halves<SIZE>(operand.dtype, tile, words);
  std::conditional_t<SIZE == GL_PACKET, uint2, uint4> halves;
  memcpy(&halves, words, sizeof halves);
  __stcs((decltype(halves) *)to, halves);
}

/* Steps through this thread's slots. */
template <int INPUTS, int SIZE>
struct Slot {
  enum { PLANE = WARP * GL_PACKET_BYTES };
  uint32_t packet, offset;

  __device__ __forceinline__ explicit Slot(const gl_plan &plan)
      : packet((own_part() << plan.launch.team_log2) + team_lane(plan)),
        offset(threadIdx.x / WARP * PLANE * plan.launch.planes +
               threadIdx.x % WARP * GL_PACKET_BYTES) {}

  __device__ __forceinline__ void advance(const gl_plan &plan) {
    packet += plan.launch.leap, offset += plan.launch.slot_bytes;
  }

  __device__ __forceinline__ uint4 &bits(int plane) const {
    return staged_at<uint4>(offset + plane * PLANE);
  }

  /* The first WIDENED inputs have been replaced. */
  template <int WIDENED = 0>
  __device__ __forceinline__ void read(const gl_plan &plan, float (*tiles)[SIZE]) const {
    uint4 packets[INPUTS][2];
#pragma unroll
    for (int i = 0; i < INPUTS; i++) {
      packets[i][0] = bits(i);
      if (SIZE > GL_PACKET && i < WIDENED) packets[i][1] = bits(INPUTS + i);
    }
#pragma unroll
    for (int i = 0; i < INPUTS; i++) {
      const uint32_t words[] = {packets[i][0].x, packets[i][0].y, packets[i][0].z, packets[i][0].w};
      if (i < WIDENED || (SIZE == GL_PACKET && plan.inputs[i].bytes == 4)) {
        memcpy(tiles[i], packets[i], sizeof tiles[i]);
      } else {
        widen<SIZE>(plan.inputs[i].dtype, words, tiles[i]);
      }
    }
  }

  __device__ __forceinline__ void replace(int input, const float (&tile)[SIZE]) const {
#pragma unroll
    for (int e = 0; e < SIZE; e += GL_PACKET)
      (float4 &)bits(e > 0 ? INPUTS + input : input) = {tile[e], tile[e + 1], tile[e + 2],
                                                        tile[e + 3]};
  }
};

/* Copies a row's packets into slots that are free, but for the inputs that are gathered. */
template <int INPUTS>
struct Refill {
  const char *bodies[INPUTS];
  uint32_t packets;

  __device__ __forceinline__ explicit Refill(const Brief &row) : packets(row.staged_packets) {
#pragma unroll
    for (int i = 0; i < INPUTS; i++) bodies[i] = row.inputs[i];
  }

  template <int SIZE>
  __device__ __forceinline__ void copy(const gl_plan &plan, const Slot<INPUTS, SIZE> &slot) const {
    if (slot.packet >= packets) return;
#pragma unroll
    for (int i = 0; i < INPUTS; i++) {
      if (has_bit(plan.launch.gathered, i)) continue;
      const char *from = bodies[i] + bytes_before<SIZE>(plan.inputs[i], slot.packet);
      if (SIZE > GL_PACKET || plan.inputs[i].bytes == 4) {
        copy_packet<GL_PACKET_BYTES>(slot.offset + i * slot.PLANE, from);
      } else {
        copy_packet<GL_PACKET_BYTES / 2>(slot.offset + i * slot.PLANE, from);
      }
    }
  }

  /* From this slot on. */
  template <int SIZE>
  __device__ __forceinline__ void finish(const gl_plan &plan, Slot<INPUTS, SIZE> slot) const {
#pragma unroll 1
    for (; slot.packet < packets; slot.advance(plan)) copy(plan, slot);
    end_copies();
  }
};

/* A packet at any stride. */
template <int SIZE, class Element>
GL_INLINE uint4 gather_packet(const Element *from, int stride) {
  constexpr int PER_WORD = 4 / sizeof(Element);
  uint32_t words[4] = {};
#pragma unroll
  for (int e = 0; e < SIZE; e++)
    words[e / PER_WORD] |= (uint32_t)__ldg(from + e * stride) << e % PER_WORD * 16;
  return {words[0], words[1], words[2], words[3]};
}

/* A contiguous packet at any address, from the two aligned ones that hold it. */
template <class Packet>
GL_INLINE uint4 shift_packet(const void *from) {
  constexpr int WORDS = sizeof(Packet) / 4;
  const uint32_t shift = (uintptr_t)from % sizeof(Packet);
  const Packet *first = (const Packet *)((const char *)from - shift);
  const Packet both[] = {__ldg(first), __ldg(first + 1)};
  uint32_t words[8] = {};
  memcpy(words, both, sizeof both);
#pragma unroll
  for (int step = WORDS / 2; step > 0; step /= 2) {
#pragma unroll
    for (int i = 0; i < WORDS + step; i++) words[i] = shift & 4 * step ? words[i + step] : words[i];
  }
#pragma unroll
  for (int i = 0; i < WORDS; i++) words[i] = __funnelshift_r(words[i], words[i + 1], 8 * shift);
  return {words[0], words[1], words[2], words[3]};
}

template <int INPUTS, int SIZE, class Load>
GL_INLINE void fill_slots(const gl_plan &plan, int input, uint32_t packets, Load load) {
  enum { IN_FLIGHT = 4 };
#pragma unroll 1
  for (Slot<INPUTS, SIZE> slot(plan); slot.packet < packets;) {
    uint4 found[IN_FLIGHT];
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; i++)
      found[i] = load(min(slot.packet + i * plan.launch.leap, packets - 1));
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; i++, slot.advance(plan)) {
      if (slot.packet < packets) slot.bits(input) = found[i];
    }
  }
}

template <int INPUTS, int SIZE, class Element>
GL_INLINE void gather_input(const gl_plan &plan, int input, const Line<true> &line) {
  using Packet = std::conditional_t<SIZE * sizeof(Element) == sizeof(uint4), uint4, uint2>;
  const gl_operand &operand = plan.inputs[input];
  const int stride = (int)operand.column_stride;
  const Element *start = (const Element *)operand.data + offset_of<true>(plan, operand, line.row) +
                         line.head(plan) * stride;
  const uint32_t packets = line.body(plan) / SIZE;
  if (stride == 1 && (const char *)((const Packet *)start + packets + 1) <= plan.launch.ends[input])
    return fill_slots<INPUTS, SIZE>(plan, input, packets, [&](uint32_t packet) {
      return shift_packet<Packet>(start + (uint64_t)packet * SIZE);
    });
  fill_slots<INPUTS, SIZE>(plan, input, packets, [&](uint32_t packet) {
    return gather_packet<SIZE>(start + (uint64_t)packet * (uint32_t)(SIZE * stride), stride);
  });
}

/* Loads the inputs that are strided, or out of phase with the cut. */
template <int INPUTS>
GL_INLINE void gather_inputs(const gl_plan &plan, const Line<true> &line) {
#pragma unroll 1
  for (uint32_t left = plan.launch.gathered; left != 0; left &= left - 1) {
    const int input = __ffs(left) - 1;
    if (plan.launch.eights) {
      gather_input<INPUTS, 2 * GL_PACKET, uint16_t>(plan, input, line);
    } else if (plan.inputs[input].bytes == 2) {
      gather_input<INPUTS, GL_PACKET, uint16_t>(plan, input, line);
    } else {
      gather_input<INPUTS, GL_PACKET, uint32_t>(plan, input, line);
    }
  }
}

#endif
