/* Four adjacent rows of an image, read a few classes at a time. See across_rows.cuh. */
#ifndef GL_CUDA_ROWS_STACKED_PIXELS_CUH
#define GL_CUDA_ROWS_STACKED_PIXELS_CUH

#include "cuda/rows/row_gradients.cuh"
#include "cuda/rows/running_sums.cuh"

/* Element e of a tile is class `first_class` + e / GL_PACKET of row e % GL_PACKET. */
template <int COUNT>
struct Stack {
  static constexpr int SIZE = COUNT, CLASSES = COUNT / GL_PACKET;
  int64_t first_class;
  unsigned inside;

  __device__ __forceinline__ Span<COUNT, true> span(const gl_operand &operand) const {
    return {{}, 0, 1, (int)(operand.column_stride / GL_PACKET), inside};
  }

  __device__ __forceinline__ char *start(const gl_operand &operand, int64_t offset) const {
    return (char *)operand.data + (offset + first_class * operand.column_stride) * operand.bytes;
  }

  __device__ __forceinline__ unsigned label_bit(int64_t label, int row) const {
    const uint64_t own = label - first_class;
    return own < CLASSES ? 1u << ((int)own * GL_PACKET + row) : 0;
  }
};

/* Whole stacks need no test per element, and shorter ones for the rest waste less. */
template <int COUNT, class Visit>
GL_INLINE void for_each_stack(const gl_plan &plan, Visit visit) {
  constexpr int SHORT = GL_TILE;
  int64_t column = 0;
  for (; column + Stack<COUNT>::CLASSES <= plan.width; column += Stack<COUNT>::CLASSES)
    visit(Stack<COUNT>{column, WHOLE<COUNT>});
#pragma unroll 1
  for (; column < plan.width; column += Stack<SHORT>::CLASSES) {
    const int missing = (int)max(column + Stack<SHORT>::CLASSES - plan.width, (int64_t)0);
    visit(Stack<SHORT>{column, WHOLE<SHORT> >> GL_PACKET * missing});
  }
}

template <int OPERANDS, int COUNT>
GL_INLINE void load_stacks(const gl_plan &plan, const int64_t *offsets, Stack<COUNT> stack,
                           float (*tiles)[COUNT]) {
  int encodings[OPERANDS];
#pragma unroll
  for (int i = 0; i < OPERANDS; i++) {
    const gl_operand &input = plan.inputs[i];
    if (i == 0 || input.row_strides[0] != 0) {
      encodings[i] =
          fetch_packets(stack.start(input, offsets[i]), input, stack.span(input), tiles[i]);
      continue;
    }
    encodings[i] = GPULOSS_FLOAT32;
#pragma unroll
    for (int e = 0; e < COUNT; e += GL_PACKET) {
      const int64_t column = min(stack.first_class + e / GL_PACKET, plan.width - 1);
      tiles[i][e] = tiles[i][e + 1] = tiles[i][e + 2] = tiles[i][e + 3] =
          load_real<float>(input, offsets[i] + column * input.column_stride);
    }
  }
#pragma unroll
  for (int i = 0; i < OPERANDS; i++) decode<COUNT, true>(encodings[i], tiles[i]);
}

template <class Formula>
struct StackedPixels {
  static constexpr bool PLAIN = false;
  int64_t offsets[Formula::INPUTS];

  __device__ __forceinline__ StackedPixels(const gl_plan &plan, gl_row first) {
#pragma unroll
    for (int i = 0; i < Formula::INPUTS; i++)
      offsets[i] = gl_row_offset(&plan, &plan.inputs[i], first);
  }

  __device__ __forceinline__ void add_to(const gl_plan &plan, bool any,
                                         RunningSums<Formula, float, false> *sums) const {
    if (any)
      for_each_stack<PLAIN_TILE<Formula>>(plan, [&](auto stack) {
        float tiles[Formula::INPUTS][stack.SIZE];
        load_stacks<Formula::INPUTS>(plan, offsets, stack, tiles);
#pragma unroll
        for (int r = 0; r < GL_PACKET; r++)
          sums[r].template add<GL_PACKET>(
              tiles, stack.inside,
              [&](int e) {
                return place_in_row(stack.first_class + e / GL_PACKET, sums[r].row.label);
              },
              r);
      });
#pragma unroll
    for (int r = 0; r < GL_PACKET; r++) pick<Formula>(plan, offsets[0] + r, sums[r].row);
  }

  __device__ __forceinline__ void differentiate(const gl_plan &plan, gl_row first,
                                                const OpenRow<float> *rows, bool any,
                                                const float *upstreams) const {
    int64_t targets[Formula::GRADIENTS];
#pragma unroll
    for (int i = 0; i < Formula::GRADIENTS; i++)
      targets[i] = gl_row_offset(&plan, &plan.gradients[i], first);
    for_each_stack<PLAIN_TILE<Formula>>(plan, [&](auto stack) {
      constexpr int COUNT = stack.SIZE;
      constexpr unsigned ROW_BITS = WHOLE<COUNT> / 15; /* every fourth */
      float tiles[Formula::INPUTS][COUNT] = {};
      if (any) load_stacks<Formula::INPUTS>(plan, offsets, stack, tiles);
      unsigned at_label = 0, reached = 0;
#pragma unroll
      for (int r = 0; r < GL_PACKET; r++) {
        if (HAS_CLASS<Formula>) at_label |= stack.label_bit(rows[r].label, r);
        reached |= reached_bits<Formula, COUNT>(rows[r].kept, at_label) & ROW_BITS << r;
      }
#pragma unroll
      for (int input = 0; input < Formula::GRADIENTS; input++) {
        const gl_operand &target = plan.gradients[input];
        if (target.dtype == GPULOSS_ABSENT) continue;
        float gradient[COUNT], x[Formula::INPUTS];
#pragma unroll
        for (int e = 0; e < COUNT; e++) {
          element_of<Formula::INPUTS>(tiles, e, x);
          const Place at = {stack.first_class + e / GL_PACKET, has_bit(at_label, e)};
          gradient[e] = upstreams[e % GL_PACKET] * Formula::template derivative<float>(
                                                       input, x, at, &rows[e % GL_PACKET].state);
        }
        fill_except(gradient, reached, 0.0f);
        store_tile_at(stack.start(target, targets[input]), target, stack.span(target), gradient);
      }
    });
  }
};

#endif
