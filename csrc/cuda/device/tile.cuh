/* Loading and storing tiles. Dtypes and strides are run-time values, tested once per tile, so a
 * kernel serves every mix of them and the build stays short. */
#ifndef GL_CUDA_DEVICE_TILE_CUH
#define GL_CUDA_DEVICE_TILE_CUH

#include "cuda/device/runtime.cuh"
#include "cuda/device/span.cuh"

template <int COUNT, bool PLAIN>
GL_INLINE char *start_of(const gl_plan &plan, const gl_operand &operand, Span<COUNT, PLAIN> span) {
  return (char *)operand.data + index_of(plan, operand, span, 0) * operand.bytes;
}

template <int COUNT, bool PLAIN>
GL_INLINE bool moves_in_packets(const gl_operand &operand, Span<COUNT, PLAIN> span) {
  return operand.packed && (PLAIN || __popc(span.inside) % GL_PACKET == 0);
}

template <class Packet, int COUNT, bool PLAIN>
GL_INLINE Packet *packet_at(char *start, Span<COUNT, PLAIN> span, int e) {
  return (Packet *)start + e / GL_PACKET * (unsigned)span.team;
}

/* Past the row's end this reads the span's last packet again, which is cheaper than not reading.
 * So the span must not be empty. */
template <class Packet, unsigned SIZE = GL_PACKET, int COUNT, bool PLAIN>
GL_INLINE Packet load_packet(char *start, Span<COUNT, PLAIN> span, int e) {
  const unsigned last = (unsigned)__popc(span.inside) / SIZE - 1;
  return __ldg((const Packet *)start + min((unsigned)e / SIZE, last) * span.team);
}

/* Hides a value from the optimiser. It would otherwise compute what every rare path needs ahead of
 * the main loop, and spill the tiles to keep that. */
GL_INLINE int opaque(int value) {
  asm volatile("" : "+r"(value));
  return value;
}
GL_INLINE uint32_t opaque(uint32_t value) { return opaque((int)value); }
GL_INLINE int64_t opaque(int64_t value) {
  asm volatile("" : "+l"(value));
  return value;
}

/* Steps through a span's elements one at a time. */
template <class T>
struct Walk {
  T *at;
  int64_t within_packet, to_next_packet;
  unsigned inside;

  template <int COUNT>
  __device__ __forceinline__ Walk(char *start, const gl_operand &operand, Span<COUNT, false> span) {
    const int step = opaque(span.element_step);
    at = (T *)start;
    within_packet = step * operand.column_stride;
    to_next_packet = (GL_PACKET * span.team - (GL_PACKET - 1) * step) * operand.column_stride;
    inside = opaque(span.inside);
  }

  /* Call with e = 0, 1, 2 and so on. Returns whether `at` is inside the row. */
  __device__ __forceinline__ bool reach(int e) {
    if (e > 0) at += e % GL_PACKET ? within_packet : to_next_packet;
    return has_bit(inside, e);
  }
};

/* A float tile is loaded in two steps, fetch and decode, so that the loads of all inputs are in
 * flight before anything waits for one. In between it holds raw bits, whose encoding is a dtype,
 * plus this if two halves share each word. */
enum { TWO_PER_WORD = 16 };

template <class T, int COUNT>
GL_INLINE void gather_bits(char *start, const gl_operand &operand, Span<COUNT, false> span,
                           float *tile) {
  Walk<T> walk(start, operand, span);
#pragma unroll
  for (int e = 0; e < COUNT; e++) {
    if (walk.reach(e)) tile[e] = __uint_as_float(__ldg(walk.at));
  }
}

template <int COUNT>
GL_INLINE int gather(char *start, const gl_operand &operand, Span<COUNT, false> span, float *tile) {
#pragma unroll
  for (int e = 0; e < COUNT; e++) tile[e] = 0;
  if (operand.bytes == 4) gather_bits<uint32_t>(start, operand, span, tile);
  if (operand.bytes == 2) gather_bits<uint16_t>(start, operand, span, tile);
  if (operand.bytes == 1) gather_bits<uint8_t>(start, operand, span, tile);
  if (operand.bytes != 8) return operand.dtype;
  Walk<long long> walk(start, operand, span);
#pragma unroll
  for (int e = 0; e < COUNT; e++) {
    const long long bits = walk.reach(e) ? __ldg(walk.at) : 0;
    tile[e] = operand.dtype == GPULOSS_INT64 ? (float)bits : (float)__longlong_as_double(bits);
  }
  return GPULOSS_FLOAT32;
}

template <int COUNT, bool PLAIN>
GL_INLINE int fetch_packets(char *start, const gl_operand &operand, Span<COUNT, PLAIN> span,
                            float *tile) {
  if (operand.bytes == 4) {
#pragma unroll
    for (int e = 0; e < COUNT; e += GL_PACKET) {
      const float4 packet = load_packet<float4>(start, span, e);
      tile[e] = packet.x, tile[e + 1] = packet.y, tile[e + 2] = packet.z, tile[e + 3] = packet.w;
    }
    return GPULOSS_FLOAT32;
  }
#pragma unroll
  for (int e = 0; e < COUNT; e += GL_PACKET) {
    const float2 packet = load_packet<float2>(start, span, e);
    tile[e] = packet.x, tile[e + 1] = packet.y, tile[e + 2] = tile[e + 3] = 0;
  }
  return operand.dtype + TWO_PER_WORD;
}

/* For an input that is out of phase with the operand that the row was cut for. It takes a word at a
 * time, and the cache makes whole packets of those. */
template <int COUNT>
GL_INLINE int fetch_words(char *start, const gl_operand &operand, Span<COUNT, true> span,
                          float *tile) {
  const int last = __popc(opaque(span.inside)) - GL_PACKET, odd = (uintptr_t)start & 2;
  span.eights = false, span.column = 0, span.team = opaque(span.team);
  if (operand.bytes == 4) {
#pragma unroll
    for (int e = 0; e < COUNT; e += GL_PACKET) {
      const float *words = (const float *)start + column_of(span, min(e, last));
#pragma unroll
      for (int i = 0; i < GL_PACKET; i++) tile[e + i] = __ldg(words + i);
    }
    return GPULOSS_FLOAT32;
  }
#pragma unroll
  for (int e = 0; e < COUNT; e += GL_PACKET) {
    const uint32_t *words = (const uint32_t *)(start - odd) + column_of(span, min(e, last)) / 2;
    const uint32_t low = __ldg(words), middle = __ldg(words + 1);
    const uint32_t high = odd ? __ldg((const uint16_t *)(words + 2)) : 0;
    tile[e] = __uint_as_float(__funnelshift_r(low, middle, 8 * odd));
    tile[e + 1] = __uint_as_float(__funnelshift_r(middle, high, 8 * odd));
    tile[e + 2] = tile[e + 3] = 0;
  }
  return operand.dtype + TWO_PER_WORD;
}

/* Elements outside the row hold anything. */
template <int COUNT, bool PLAIN>
GL_INLINE int fetch(const gl_plan &plan, const gl_operand &operand, Span<COUNT, PLAIN> span,
                    float *tile) {
  char *start = start_of(plan, operand, span);
  if (span.inside && moves_in_packets(operand, span) && (PLAIN || gl_is_floating(operand.dtype))) {
    if constexpr (PLAIN) {
      const unsigned within = operand.bytes * GL_PACKET - 1;
      if (span.any_phase && ((uintptr_t)start & within) != 0)
        return fetch_words(start, operand, span, tile);
    }
    return fetch_packets(start, operand, span, tile);
  }
  if constexpr (!PLAIN) {
    if (operand.column_stride != 0) return gather(start, operand, span, tile);
  }
  const float value = span.inside ? (float)gl_load(start, operand.dtype, 0) : 0;
#pragma unroll
  for (int e = 0; e < COUNT; e++) tile[e] = value;
  return GPULOSS_FLOAT32;
}

GL_INLINE float float16_in(uint32_t bits) { return __half2float(__ushort_as_half((uint16_t)bits)); }

/* The word that holds element e of a tile with two halves per word. */
GL_INLINE uint32_t word_of(const float *tile, int e) {
  return __float_as_uint(tile[e - e % GL_PACKET + e % GL_PACKET / 2]);
}

template <int COUNT, bool PLAIN>
GL_INLINE void decode(int encoding, float *tile) {
  if (encoding == GPULOSS_FLOAT32) return;
  if (encoding == GPULOSS_BFLOAT16 + TWO_PER_WORD) {
#pragma unroll
    for (int e = COUNT - 1; e >= 0; e--) tile[e] = gl_bfloat16_in(word_of(tile, e), e);
  } else if (PLAIN || encoding == GPULOSS_FLOAT16 + TWO_PER_WORD) {
#pragma unroll
    for (int e = COUNT - 1; e >= 0; e--) tile[e] = float16_in(word_of(tile, e) >> e % 2 * 16);
  } else if (encoding == GPULOSS_BFLOAT16) {
#pragma unroll
    for (int e = 0; e < COUNT; e++) tile[e] = __uint_as_float(__float_as_uint(tile[e]) << 16);
  } else if (encoding == GPULOSS_FLOAT16) {
#pragma unroll
    for (int e = 0; e < COUNT; e++) tile[e] = float16_in(__float_as_uint(tile[e]));
  } else {
    const int sign_shift = encoding == GPULOSS_INT8 ? 24 : encoding == GPULOSS_INT16 ? 16 : 0;
#pragma unroll
    for (int e = 0; e < COUNT; e++)
      tile[e] = (float)((int)(__float_as_uint(tile[e]) << sign_shift) >> sign_shift);
  }
}

/* From two halves per word. */
template <int COUNT>
GL_INLINE void widen(int dtype, const uint32_t *words, float *tile) {
  if (dtype == GPULOSS_BFLOAT16) {
#pragma unroll
    for (int e = 0; e < COUNT; e++) tile[e] = gl_bfloat16_in(words[e / 2], e);
  } else {
#pragma unroll
    for (int e = 0; e < COUNT; e++) tile[e] = float16_in(words[e / 2] >> e % 2 * 16);
  }
}

/* The usual case, in 16-byte packets. No branch lies between the loads: the compiler would move
 * their registers there, and so wait for one input before it asks for the next. */
template <int OPERANDS, int BYTES, int COUNT>
GL_INLINE void load_alike(const gl_plan &plan, const gl_operand *operands, Span<COUNT, true> span,
                          uint32_t (*words)[COUNT * BYTES / 4]) {
  constexpr int SIZE = 16 / BYTES;
#pragma unroll
  for (int i = 0; i < OPERANDS; i++) {
    const int64_t index = offset_of<true>(plan, operands[i], span.row) + span.column;
#pragma unroll
    for (int e = 0; e < COUNT; e += SIZE) {
      const uint4 packet =
          load_packet<uint4, SIZE>((char *)operands[i].data + index * BYTES, span, e);
      memcpy(words[i] + e * BYTES / 4, &packet, sizeof packet);
    }
  }
}

/* The first IN_PHASE operands are known to be. */
template <int OPERANDS, int IN_PHASE = 0, int COUNT, bool PLAIN>
GL_INLINE void load_tiles(const gl_plan &plan, const gl_operand *operands, Span<COUNT, PLAIN> span,
                          float (*tiles)[COUNT]) {
  if constexpr (PLAIN) {
    if (span.inside && span.alike == GPULOSS_FLOAT32) {
      uint32_t words[OPERANDS][COUNT];
      load_alike<OPERANDS, 4>(plan, operands, span, words);
      memcpy(tiles, words, sizeof words);
      return;
    }
    if (span.inside && span.eights) {
      uint32_t words[OPERANDS][COUNT / 2];
      load_alike<OPERANDS, 2>(plan, operands, span, words);
#pragma unroll
      for (int i = 0; i < OPERANDS; i++) widen<COUNT>(span.alike, words[i], tiles[i]);
      return;
    }
    span.eights = false;
  }
  int encodings[OPERANDS];
#pragma unroll
  for (int i = 0; i < OPERANDS; i++) {
    auto own = span;
    own.any_phase &= i >= IN_PHASE;
    encodings[i] = fetch(plan, operands[i], own, tiles[i]);
  }
#pragma unroll
  for (int i = 0; i < OPERANDS; i++) decode<COUNT, PLAIN>(encodings[i], tiles[i]);
}

template <int OPERANDS, int IN_PHASE = 0>
GL_INLINE void load_tiles(const gl_plan &plan, const gl_operand *operands,
                          Span<GL_PACKET, false> span, double (*tiles)[GL_PACKET]) {
#pragma unroll
  for (int i = 0; i < OPERANDS; i++) {
    const char *start = start_of(plan, operands[i], span);
    const int64_t step = opaque(span.element_step) * operands[i].column_stride;
    double *tile = tiles[i];
    if (operands[i].dtype == GPULOSS_FLOAT64) {
#pragma unroll
      for (int e = 0; e < GL_PACKET; e++)
        tile[e] = has_bit(span.inside, e) ? __ldg((const double *)start + e * step) : 0;
      continue;
    }
    /* Shifting keeps the tile in registers without four copies of gl_load. */
    tile[0] = tile[1] = tile[2] = tile[3] = 0;
#pragma unroll 1
    for (int e = 0; e < GL_PACKET; e++) {
      tile[0] = tile[1], tile[1] = tile[2], tile[2] = tile[3];
      tile[3] = has_bit(span.inside, e) ? gl_load(start, operands[i].dtype, e * step) : 0;
    }
  }
}

/* Collects element e of every input, as a formula takes it. */
template <int OPERANDS, class real, int COUNT>
GL_INLINE void element_of(const real (*tiles)[COUNT], int e, real *x) {
#pragma unroll
  for (int i = 0; i < OPERANDS; i++) x[i] = tiles[i][e];
}

/* Overwrites the elements whose bit is clear. Most tiles have none. */
template <class real, int COUNT>
GL_INLINE void fill_except(real (&tile)[COUNT], unsigned bits, real value) {
  if (bits == WHOLE<COUNT>) return;
  bits = opaque(bits);
#pragma unroll
  for (int e = 0; e < COUNT; e++) tile[e] = has_bit(bits, e) ? tile[e] : value;
}

/* Pairwise, so that a large element rounds fewer of the others. */
template <int COUNT, class real>
GL_INLINE real sum_of(const real *tile) {
  if constexpr (COUNT == 1) {
    return tile[0];
  } else {
    return sum_of<COUNT / 2>(tile) + sum_of<COUNT - COUNT / 2>(tile + COUNT / 2);
  }
}

/* For weights, whose sum need not fit their type. */
template <class real, int COUNT>
GL_INLINE double wide_sum_of(const real (&tile)[COUNT]) {
  real mean = 0;
#pragma unroll
  for (int e = 0; e < COUNT; e++) mean = fma(tile[e], (real)1 / COUNT, mean);
  return (double)mean * COUNT;
}

/* A bit per element that is inside the row and not masked. */
template <class real, int COUNT, bool PLAIN>
GL_INLINE unsigned kept_bits(const gl_plan &plan, Span<COUNT, PLAIN> span) {
  const gl_operand &mask = plan.mask;
  if (mask.dtype == GPULOSS_ABSENT || !span.inside) return span.inside;
  char *start = start_of(plan, mask, span);
  unsigned kept = 0, misfits = 0;
  if (mask.column_stride == 0) {
    const double value = gl_load(start, mask.dtype, 0);
    kept = value != 0 ? span.inside : 0;
    misfits = value != 1 ? kept : 0;
  } else if (moves_in_packets(mask, span) && mask.bytes == 1) {
#pragma unroll
    for (int e = 0; e < COUNT; e += GL_PACKET) {
      const uint32_t bytes = load_packet<uint32_t>(start, span, e);
      const uint32_t nonzero = (((bytes & 0x7f7f7f7fu) + 0x7f7f7f7fu) | bytes) & 0x80808080u;
      kept |= nonzero * 0x00204081u >> 28 << e; /* gathers the four top bits */
      misfits |= bytes & 0xfefefefeu;
    }
  } else {
    real tile[1][COUNT];
    load_tiles<1>(plan, &mask, span, tile);
#pragma unroll
    for (int e = 0; e < COUNT; e++) {
      kept |= tile[0][e] != 0 ? 1u << e : 0;
      misfits |= tile[0][e] != 1 ? 1u << e : 0;
    }
    misfits &= kept & span.inside;
  }
  if (misfits && mask.dtype != GPULOSS_UINT8) reject(GL_BAD_MASK);
  return kept & span.inside;
}

template <int COUNT>
GL_INLINE void pack_halves(int dtype, const float *tile, uint32_t *words) {
  if (dtype == GPULOSS_FLOAT16) {
#pragma unroll
    for (int e = 0; e < COUNT; e += 2) {
      const __half2 pair = __floats2half2_rn(tile[e], tile[e + 1]);
      memcpy(&words[e / 2], &pair, sizeof pair);
    }
    return;
  }
#pragma unroll
  for (int e = 0; e < COUNT; e += 2) {
    const __nv_bfloat162 pair = __floats2bfloat162_rn(tile[e], tile[e + 1]);
    memcpy(&words[e / 2], &pair, sizeof pair);
  }
}

template <int COUNT, bool PLAIN>
GL_INLINE void store_tile_at(char *start, const gl_operand &operand, Span<COUNT, PLAIN> span,
                             const float *tile) {
  const bool packets = PLAIN || moves_in_packets(operand, span);
  if (operand.dtype == GPULOSS_FLOAT32) {
    if (packets) {
#pragma unroll
      for (int e = 0; e < COUNT; e += GL_PACKET) {
        const float4 packet = make_float4(tile[e], tile[e + 1], tile[e + 2], tile[e + 3]);
        if (has_bit(span.inside, e)) __stwb(packet_at<float4>(start, span, e), packet);
      }
    } else if constexpr (!PLAIN) {
      Walk<float> walk(start, operand, span);
#pragma unroll
      for (int e = 0; e < COUNT; e++) {
        if (walk.reach(e)) __stwb(walk.at, tile[e]);
      }
    }
    return;
  }
  uint32_t words[COUNT / 2];
  pack_halves<COUNT>(operand.dtype, tile, words);
  if (span.eights) {
#pragma unroll
    for (int e = 0; e < COUNT; e += 8) {
      const uint32_t *own = words + e / 2;
      if (has_bit(span.inside, e))
        __stwb(packet_at<uint4>(start, span, e / 2), make_uint4(own[0], own[1], own[2], own[3]));
    }
  } else if (packets) {
#pragma unroll
    for (int e = 0; e < COUNT; e += GL_PACKET) {
      const uint2 packet = make_uint2(words[e / 2], words[e / 2 + 1]);
      if (has_bit(span.inside, e)) __stwb(packet_at<uint2>(start, span, e), packet);
    }
  } else if constexpr (!PLAIN) {
    Walk<uint16_t> walk(start, operand, span);
#pragma unroll
    for (int e = 0; e < COUNT; e++) {
      if (walk.reach(e)) __stwb(walk.at, (uint16_t)(words[e / 2] >> e % 2 * 16));
    }
  }
}

GL_INLINE void store_tile_at(char *start, const gl_operand &operand, Span<GL_PACKET, false> span,
                             const double *tile) {
  const int64_t step = opaque(span.element_step) * operand.column_stride;
#pragma unroll
  for (int e = 0; e < GL_PACKET; e++) {
    if (has_bit(span.inside, e)) gl_store(start, operand.dtype, e * step, tile[e]);
  }
}

template <int COUNT, bool PLAIN, class real>
GL_INLINE void store_tile(const gl_plan &plan, const gl_operand &operand, Span<COUNT, PLAIN> span,
                          const real *tile) {
  store_tile_at(start_of(plan, operand, span), operand, span, tile);
}

#endif
