/* Rowwise kernels for [N, C, ...] images, where a row's neighbour in memory is the next row. A
 * thread has four adjacent rows to itself, and a packet is one class of each. */
#ifndef GL_CUDA_ACROSS_ROWS_CUH
#define GL_CUDA_ACROSS_ROWS_CUH

#include "cuda/row_gradients.cuh"
#include "cuda/running_sums.cuh"

/* The losses whose classes torch puts on axis 1. None reads the row's class before its term. */
template <class Formula>
constexpr bool TAKES_IMAGES =
    std::is_same_v<nll_formula, Formula> || std::is_same_v<cross_entropy_formula, Formula> ||
    std::is_same_v<weighted_smoothing_formula, Formula> ||
    std::is_base_of_v<soft_cross_entropy_formula, Formula>;

enum { ACROSS_BLOCKS = 2 };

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

/* Opens the four rows from `first` on, and returns whether any is kept. */
template <class Formula>
GL_INLINE bool open_rows(const gl_plan &plan, gl_row first, OpenRow<float> *rows) {
  const int64_t label = gl_row_offset(&plan, &plan.label, first);
  unsigned kept = WHOLE<GL_PACKET>;
  if (plan.mask.dtype != GPULOSS_ABSENT) {
#pragma unroll 1
    for (int r = 0; r < GL_PACKET; r++)
      kept ^= is_kept<false>(plan, {first.inner + r, first.outer}) ? 0 : 1u << r;
  }
  /* All four loads are in flight before the first is checked. */
  int64_t classes[GL_PACKET];
#pragma unroll
  for (int r = 0; r < GL_PACKET; r++)
    classes[r] = class_at<Formula>(plan, label + r * plan.label.row_strides[0]);
  bool any = false;
#pragma unroll
  for (int r = 0; r < GL_PACKET; r++) {
    rows[r] = open_row<Formula, float>(plan, classes[r], has_bit(kept, r));
    any |= rows[r].kept;
  }
  return any;
}

template <class Formula>
GL_INLINE void differentiate_four_rows(const gl_plan &plan, gl_row first,
                                       const OpenRow<float> *rows, bool any,
                                       const float *upstreams) {
  int64_t offsets[Formula::INPUTS], targets[Formula::GRADIENTS];
#pragma unroll
  for (int i = 0; i < Formula::INPUTS; i++) {
    offsets[i] = gl_row_offset(&plan, &plan.inputs[i], first);
    if (i < Formula::GRADIENTS) targets[i] = gl_row_offset(&plan, &plan.gradients[i], first);
  }
  for_each_stack<PLAIN_TILE<Formula>>(plan, [&](auto stack) {
    constexpr int COUNT = stack.SIZE;
    constexpr unsigned ROW_BITS = WHOLE<COUNT> / 15; /* every fourth */
    float tiles[Formula::INPUTS][COUNT] = {};
    if (Formula::SUMS > 0 && any) load_stacks<Formula::INPUTS>(plan, offsets, stack, tiles);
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
        gradient[e] = upstreams[e % GL_PACKET] *
                      Formula::template derivative<float>(input, x, has_bit(at_label, e),
                                                          &rows[e % GL_PACKET].state);
      }
      fill_except(gradient, reached, 0.0f);
      store_tile_at(stack.start(target, targets[input]), target, stack.span(target), gradient);
    }
  });
}

#define FOR_EACH_FOUR_ROWS(plan, index)                                   \
  for (int64_t index = team_index(plan) * GL_PACKET; index < (plan).rows; \
       index += team_count(plan) * GL_PACKET)

/* A STEP goes on to the gradients, for which the cache still has the rows. */
template <class Formula, bool STEP>
static __global__ __launch_bounds__(GL_BLOCK, ACROSS_BLOCKS) void rowwise_across(
    const __grid_constant__ gl_plan plan, gl_sum_slot *slot) {
  constexpr int COUNT = PLAIN_TILE<Formula>, SAVED = Formula::SAVED;
  const float upstream = STEP ? (float)gl_reduced_upstream(&plan) : 0;
  Total total = {0, 0};
  FOR_EACH_FOUR_ROWS(plan, index) {
    const gl_row first = gl_split_row(&plan, index);
    int64_t offsets[Formula::INPUTS];
#pragma unroll
    for (int i = 0; i < Formula::INPUTS; i++)
      offsets[i] = gl_row_offset(&plan, &plan.inputs[i], first);
    OpenRow<float> rows[GL_PACKET];
    RunningSums<Formula, float, false> sums[GL_PACKET];
    const bool any = open_rows<Formula>(plan, first, rows);
#pragma unroll
    for (int r = 0; r < GL_PACKET; r++) sums[r].start(rows[r]);
    if (any)
      for_each_stack<COUNT>(plan, [&](auto stack) {
        float tiles[Formula::INPUTS][stack.SIZE];
        load_stacks<Formula::INPUTS>(plan, offsets, stack, tiles);
#pragma unroll
        for (int r = 0; r < GL_PACKET; r++)
          sums[r].template add<GL_PACKET>(tiles, stack.inside, 0, r);
      });
#pragma unroll
    for (int r = 0; r < GL_PACKET; r++) pick<Formula>(plan, offsets[0] + r, sums[r].row);
    float saved[GL_PACKET * SAVED] = {};
    double terms[GL_PACKET];
#pragma unroll
    for (int r = 0; r < GL_PACKET; r++) {
      total.sum += terms[r] = sums[r].finish(saved + r * SAVED);
      total.count += count_of(plan, sums[r].row);
    }
    if (plan.reduction == GPULOSS_NONE) {
      const int64_t offset = gl_row_offset(&plan, &plan.output, first);
#pragma unroll
      for (int r = 0; r < GL_PACKET; r++)
        gl_store(plan.output.data, plan.output.dtype, offset + r * plan.output.row_strides[0],
                 terms[r]);
    }
    write_saved<GL_PACKET * SAVED>(plan, index / GL_PACKET, saved);
    if constexpr (STEP) {
#pragma unroll
      for (int i = 0; i < GL_PACKET * SAVED; i++) rows[i / SAVED].state.saved[i % SAVED] = saved[i];
      const float upstreams[GL_PACKET] = {upstream, upstream, upstream, upstream};
      differentiate_four_rows<Formula>(plan, first, rows, any, upstreams);
    }
  }
  finish_rows(plan, slot, total);
}

template <class Formula>
static __global__ __launch_bounds__(GL_BLOCK, ACROSS_BLOCKS) void rowwise_across_backward(
    const __grid_constant__ gl_plan plan) {
  constexpr int SAVED = Formula::SAVED;
  if (has_nothing_to_do(plan)) return;
  const bool reduced = plan.reduction != GPULOSS_NONE;
  const float reduced_upstream = reduced ? (float)gl_reduced_upstream(&plan) : 0;
  FOR_EACH_FOUR_ROWS(plan, index) {
    const gl_row first = gl_split_row(&plan, index);
    float saved[GL_PACKET * GL_MAX_SAVED];
    read_saved<GL_PACKET * SAVED>(plan, index / GL_PACKET, saved);
    OpenRow<float> rows[GL_PACKET];
    const bool any = open_rows<Formula>(plan, first, rows);
    const int64_t output = reduced ? 0 : gl_row_offset(&plan, &plan.output, first);
    float upstreams[GL_PACKET];
#pragma unroll
    for (int r = 0; r < GL_PACKET; r++) {
      upstreams[r] = reduced
                         ? reduced_upstream
                         : load_real<float>(plan.output, output + r * plan.output.row_strides[0]);
#pragma unroll
      for (int i = 0; i < SAVED; i++) rows[r].state.saved[i] = saved[r * SAVED + i];
    }
    differentiate_four_rows<Formula>(plan, first, rows, any, upstreams);
  }
}

template <class Formula>
static const void *across_kernel(gl_pass pass) {
  if constexpr (Formula::SUMS > 0) {
    if (pass == GL_FORWARD) return (const void *)rowwise_across<Formula, false>;
    if (pass == GL_STEP) return (const void *)rowwise_across<Formula, true>;
  }
  return (const void *)rowwise_across_backward<Formula>;
}

#endif
