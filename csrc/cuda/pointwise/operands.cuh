/* Reading a pointwise plan's operands. In a flat launch all rows are laid end to end, so that short
 * or odd ones still fill aligned tiles. An operand whose own rows do not follow each other, such as
 * a weight per column, then jumps at the end of each. */
#ifndef GL_CUDA_POINTWISE_OPERANDS_CUH
#define GL_CUDA_POINTWISE_OPERANDS_CUH

#include "cuda/device/tile.cuh"
#include "formulas/prelude.h"

/* As span_of_unit, but a plain launch divides by its chunks with a product. */
template <int COUNT, bool PLAIN>
GL_INLINE Span<COUNT, PLAIN> span_at(const gl_plan &plan, Index<PLAIN> unit) {
  if constexpr (PLAIN) {
    const uint32_t row = divided(plan, unit);
    return span_of<COUNT, true>(plan, {row, 0}, unit - row * (uint32_t)plan.launch.chunks);
  } else {
    return span_of_unit<COUNT, false>(plan, unit);
  }
}

/* For a rare path, whose addresses the compiler would otherwise find ahead of time. */
template <int COUNT, bool PLAIN>
GL_INLINE Span<COUNT, PLAIN> opaque(Span<COUNT, PLAIN> span) {
  span.row.inner = opaque((Index<PLAIN>)span.row.inner);
  span.column = opaque(span.column);
  return span;
}

GL_INLINE bool jumps(const gl_plan &plan, const gl_operand &operand) {
  return plan.launch.flat && operand.row_strides[0] != 0;
}

/* A backward jump wraps around, and the sum fits again. */
GL_INLINE uint32_t index_after_jumps(const gl_plan &plan, const gl_operand &operand,
                                     uint32_t column) {
  const uint32_t rows = divided(plan, column);
  return column * (uint32_t)operand.column_stride + rows * (uint32_t)operand.row_strides[0];
}

template <int COUNT, bool PLAIN>
GL_INLINE double read_element(const gl_plan &plan, const gl_operand &operand,
                              Span<COUNT, PLAIN> span, int e) {
  const int64_t index = !PLAIN && jumps(plan, operand)
                            ? index_after_jumps(plan, operand, (uint32_t)column_of(span, e))
                            : index_of(plan, operand, span, e);
  return gl_load(operand.data, operand.dtype, index);
}

/* Replaces each index with the bits of that element. */
template <class T, int COUNT>
GL_INLINE void fetch_indexed(const gl_operand &operand, unsigned inside, float *tile) {
  inside = opaque(inside);
#pragma unroll
  for (int e = 0; e < COUNT; e++) {
    const T *element = (const T *)operand.data + __float_as_uint(tile[e]);
    if (has_bit(inside, e)) tile[e] = __uint_as_float(__ldg(element));
  }
}

/* As `fetch` does. A flat launch always has packets. */
template <int COUNT>
GL_INLINE int fetch_with_jumps(const gl_plan &plan, const gl_operand &operand,
                               Span<COUNT, false> span, float *tile) {
  const Span<COUNT, true> own = {{}, opaque((uint32_t)span.column), 1, opaque(span.team)};
#pragma unroll
  for (int e = 0; e < COUNT; e++)
    tile[e] = __uint_as_float(index_after_jumps(plan, operand, column_of(own, e)));
  if (operand.bytes == 4) {
    fetch_indexed<uint32_t, COUNT>(operand, span.inside, tile);
  } else if (operand.bytes == 2) {
    fetch_indexed<uint16_t, COUNT>(operand, span.inside, tile);
  } else {
    fetch_indexed<uint8_t, COUNT>(operand, span.inside, tile);
  }
  return operand.dtype;
}

template <int OPERANDS, class real, int COUNT, bool PLAIN>
GL_INLINE void load_operands(const gl_plan &plan, const gl_operand *operands,
                             Span<COUNT, PLAIN> span, real (*tiles)[COUNT]) {
  if constexpr (PLAIN || !REAL_IS_FLOAT) {
    load_tiles<OPERANDS>(plan, operands, span, tiles);
  } else {
    int encodings[OPERANDS];
#pragma unroll
    for (int i = 0; i < OPERANDS; i++) {
      encodings[i] = jumps(plan, operands[i]) ? fetch_with_jumps(plan, operands[i], span, tiles[i])
                                              : fetch(plan, operands[i], span, tiles[i]);
    }
#pragma unroll
    for (int i = 0; i < OPERANDS; i++) decode<COUNT, false>(encodings[i], tiles[i]);
  }
}

/* As load_alike, in packets of four elements. */
template <int INPUTS, class Packet, int COUNT, bool PLAIN>
GL_INLINE void load_packed(const gl_plan &plan, Span<COUNT, PLAIN> span, float (*tiles)[COUNT]) {
  constexpr int BYTES = sizeof(Packet) / GL_PACKET;
  uint32_t words[INPUTS][COUNT * BYTES / 4];
#pragma unroll
  for (int i = 0; i < INPUTS; i++) {
    const int64_t index = offset_of<true>(plan, plan.inputs[i], span.row) + span.column;
#pragma unroll
    for (int e = 0; e < COUNT; e += GL_PACKET) {
      const auto packet = load_packet<Packet>((char *)plan.inputs[i].data + index * BYTES, span, e);
      memcpy(words[i] + e * BYTES / 4, &packet, sizeof packet);
    }
  }
  if constexpr (BYTES == sizeof(float)) {
    memcpy(tiles, words, sizeof words);
  } else {
#pragma unroll
    for (int i = 0; i < INPUTS; i++) widen<COUNT>(plan.launch.alike, words[i], tiles[i]);
  }
}

/* The plan's first inputs, which mostly are alike, and with WEIGHTED any weight after them. A plain
 * kernel for a weight always has one. */
template <int INPUTS, bool WEIGHTED, class real, int COUNT, bool PLAIN>
GL_INLINE void load_inputs(const gl_plan &plan, Span<COUNT, PLAIN> span, real (*tiles)[COUNT]) {
  const int alike = plan.launch.alike;
  if constexpr (PLAIN) {
    if (span.inside && gl_is_half(alike))
      return load_packed<INPUTS + WEIGHTED, uint2>(plan, span, tiles);
    span.alike = alike; /* load_packed here would make mixed inputs wait for each other */
  } else if constexpr (REAL_IS_FLOAT) {
    if (span.inside && __popc(span.inside) % GL_PACKET == 0 &&
        (!WEIGHTED || plan.input_count == INPUTS)) {
      if (gl_is_half(alike)) return load_packed<INPUTS, uint2>(plan, span, tiles);
      if (alike == GPULOSS_FLOAT32) return load_packed<INPUTS, uint4>(plan, span, tiles);
    }
  }
  load_operands<INPUTS + WEIGHTED>(plan, plan.inputs, span, tiles);
}

/* As kept_bits. A mask that jumps is of booleans. */
template <class real, int COUNT, bool PLAIN>
GL_INLINE unsigned kept_elements(const gl_plan &plan, Span<COUNT, PLAIN> span) {
  if constexpr (!PLAIN && REAL_IS_FLOAT) {
    if (jumps(plan, plan.mask)) {
      float bits[COUNT];
      __builtin_assume(plan.mask.bytes == 1);
      fetch_with_jumps(plan, plan.mask, span, bits);
      unsigned kept = 0;
#pragma unroll
      for (int e = 0; e < COUNT; e++) kept |= __float_as_uint(bits[e]) != 0 ? 1u << e : 0;
      return kept & span.inside;
    }
  }
  return kept_bits<real>(plan, span);
}

#endif
