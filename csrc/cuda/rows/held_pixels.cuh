/* Four adjacent rows of an image in a half type, with so few classes that registers hold them all.
 * They then cost one wait for memory, and the sums are never rebased. See across_rows.cuh. */
#ifndef GL_CUDA_ROWS_HELD_PIXELS_CUH
#define GL_CUDA_ROWS_HELD_PIXELS_CUH

#include "cuda/rows/running_sums.cuh"

template <class Formula>
constexpr bool CAN_BE_HELD = Formula::INPUTS == 1;

template <class Formula, int DTYPE>
struct HeldPixels {
  static constexpr bool PLAIN = true;
  const uint16_t *start;
  uint2 packets[GL_MOST_HELD_CLASSES];

  __device__ __forceinline__ HeldPixels(const gl_plan &plan, gl_row first) {
    const gl_operand &input = plan.inputs[0];
    start = (const uint16_t *)input.data + offset_of<true>(plan, input, first);
    const uint16_t *at = start;
#pragma unroll
    for (int column = 0; column < GL_MOST_HELD_CLASSES; column++) {
      if (column >= (int)plan.width) break;
      packets[column] = __ldg((const uint2 *)at);
      at += input.column_stride;
    }
  }

  /* Calls visit(column, x), where x[r] is that of row r. */
  template <class Visit>
  __device__ __forceinline__ void for_each_class(const gl_plan &plan, Visit visit) const {
#pragma unroll
    for (int column = 0; column < GL_MOST_HELD_CLASSES; column++) {
      if (column >= (int)plan.width) break;
      const uint32_t words[] = {opaque(packets[column].x), opaque(packets[column].y)};
      float x[GL_PACKET];
      widen<GL_PACKET>(DTYPE, words, x);
      visit(column, x);
    }
  }

  __device__ __forceinline__ void add_to(const gl_plan &plan, bool,
                                         RunningSums<Formula, float, false> *sums) const {
    uint32_t picked[GL_PACKET];
#pragma unroll
    for (int r = 0; r < GL_PACKET; r++) {
      const int label = sums[r].row.kept ? (int)sums[r].row.label : 0;
      picked[r] = __ldg(start + r + label * (int64_t)(int)plan.inputs[0].column_stride);
    }
    for_each_class(plan, [&](int column, const float *x) {
#pragma unroll
      for (int r = 0; r < GL_PACKET; r++)
        sums[r].find_peaks(x + r, place_in_row(column, (int)sums[r].row.label));
    });
    for_each_class(plan, [&](int column, const float *x) {
#pragma unroll
      for (int r = 0; r < GL_PACKET; r++)
        sums[r].add_below_peaks(x + r, place_in_row(column, (int)sums[r].row.label));
    });
#pragma unroll
    for (int r = 0; r < GL_PACKET; r++) widen<1>(DTYPE, picked + r, &sums[r].row.state.picked);
  }

  __device__ __forceinline__ void differentiate(const gl_plan &plan, gl_row first,
                                                const OpenRow<float> *rows, bool,
                                                const float *upstreams) const {
    const gl_operand &target = plan.gradients[0];
    uint16_t *at = (uint16_t *)target.data + offset_of<true>(plan, target, first);
    const uint32_t kept[] = {both_halves(rows[0].kept, rows[1].kept),
                             both_halves(rows[2].kept, rows[3].kept)};
    for_each_class(plan, [&](int column, const float *x) {
      float gradient[GL_PACKET];
#pragma unroll
      for (int r = 0; r < GL_PACKET; r++) {
        const Place at = {column, column == (int)rows[r].label};
        gradient[r] =
            upstreams[r] * Formula::template derivative<float>(0, x + r, at, &rows[r].state);
      }
      uint32_t words[2];
      pack_halves<GL_PACKET>(DTYPE, gradient, words);
      __stwb((uint2 *)at, make_uint2(words[0] & kept[0], words[1] & kept[1]));
      at += target.column_stride;
    });
  }

  GL_INLINE uint32_t both_halves(bool low, bool high) {
    return (low ? 0xffffu : 0) | (high ? 0xffff0000u : 0);
  }
};

#endif
