/* Rowwise kernels for [N, C, ...] images, where a row's neighbour in memory is the next row. A
 * thread has four adjacent rows to itself, and a packet is one class of each. `Pixels` says how it
 * reads them. */
#ifndef GL_CUDA_ROWS_ACROSS_ROWS_CUH
#define GL_CUDA_ROWS_ACROSS_ROWS_CUH

#include "cuda/rows/held_pixels.cuh"
#include "cuda/rows/stacked_pixels.cuh"

enum { ACROSS_BLOCKS = 2 };

/* Opens the four rows from `first` on, and returns whether any is kept. */
template <class Formula, bool PLAIN>
GL_INLINE bool open_rows(const gl_plan &plan, gl_row first, OpenRow<float> *rows) {
  const int64_t label = offset_of<PLAIN>(plan, plan.label, first);
  unsigned kept = WHOLE<GL_PACKET>;
  if (plan.mask.dtype != GPULOSS_ABSENT) {
#pragma unroll 1
    for (int r = 0; r < GL_PACKET; r++)
      kept ^= is_kept<PLAIN>(plan, {first.inner + r, first.outer}) ? 0 : 1u << r;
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

#define FOR_EACH_FOUR_ROWS(plan, index)                                   \
  for (int64_t index = team_index(plan) * GL_PACKET; index < (plan).rows; \
       index += team_count(plan) * GL_PACKET)

/* A STEP goes on to the gradients, for which registers or the cache still have the rows. */
template <class Formula, class Pixels, bool STEP>
static __global__ __launch_bounds__(GL_BLOCK, ACROSS_BLOCKS) void rowwise_across(
    const __grid_constant__ gl_plan plan, gl_sum_slot *slot) {
  constexpr int SAVED = Formula::SAVED;
  const Upstream<Formula, float> upstream(plan, STEP);
  Total total = {0, 0};
  FOR_EACH_FOUR_ROWS(plan, index) {
    const gl_row first = row_at<Pixels::PLAIN>(plan, index);
    const Pixels pixels(plan, first);
    OpenRow<float> rows[GL_PACKET];
    RunningSums<Formula, float, false> sums[GL_PACKET];
    const bool any = open_rows<Formula, Pixels::PLAIN>(plan, first, rows);
#pragma unroll
    for (int r = 0; r < GL_PACKET; r++) sums[r].start(rows[r]);
    pixels.add_to(plan, any, sums);
    float saved[GL_PACKET * SAVED] = {};
    double terms[GL_PACKET];
#pragma unroll
    for (int r = 0; r < GL_PACKET; r++) {
      total.sum += terms[r] = sums[r].finish(saved + r * SAVED);
      total.count += count_of(plan, sums[r].row);
    }
    if (plan.reduction == GPULOSS_NONE) {
      const int64_t offset = offset_of<Pixels::PLAIN>(plan, plan.output, first);
#pragma unroll
      for (int r = 0; r < GL_PACKET; r++)
        gl_store(plan.output.data, plan.output.dtype, offset + r * plan.output.row_strides[0],
                 terms[r]);
    }
    write_saved<GL_PACKET * SAVED>(plan, index / GL_PACKET, saved);
    if constexpr (STEP) {
#pragma unroll
      for (int i = 0; i < GL_PACKET * SAVED; i++) rows[i / SAVED].state.saved[i % SAVED] = saved[i];
      float upstreams[GL_PACKET];
#pragma unroll
      for (int r = 0; r < GL_PACKET; r++) {
        upstreams[r] = upstream.factor;
        upstream.balance(rows[r].state);
      }
      pixels.differentiate(plan, first, rows, any, upstreams);
    }
  }
  finish_rows(plan, slot, total);
}

template <class Formula, class Pixels>
static __global__ __launch_bounds__(GL_BLOCK, ACROSS_BLOCKS) void rowwise_across_backward(
    const __grid_constant__ gl_plan plan) {
  constexpr int SAVED = Formula::SAVED;
  if (has_nothing_to_do(plan)) return;
  const bool reduced = plan.reduction != GPULOSS_NONE;
  const Upstream<Formula, float> reduced_upstream(plan, reduced);
  FOR_EACH_FOUR_ROWS(plan, index) {
    const gl_row first = row_at<Pixels::PLAIN>(plan, index);
    const Pixels pixels(plan, first);
    float saved[GL_PACKET * GL_MAX_SAVED];
    read_saved<GL_PACKET * SAVED>(plan, index / GL_PACKET, saved);
    OpenRow<float> rows[GL_PACKET];
    const bool any = open_rows<Formula, Pixels::PLAIN>(plan, first, rows);
    const int64_t output = reduced ? 0 : offset_of<Pixels::PLAIN>(plan, plan.output, first);
    float upstreams[GL_PACKET];
#pragma unroll
    for (int r = 0; r < GL_PACKET; r++) {
      upstreams[r] = reduced
                         ? reduced_upstream.factor
                         : load_real<float>(plan.output, output + r * plan.output.row_strides[0]);
#pragma unroll
      for (int i = 0; i < SAVED; i++) rows[r].state.saved[i] = saved[r * SAVED + i];
      reduced_upstream.balance(rows[r].state);
    }
    pixels.differentiate(plan, first, rows, any, upstreams);
  }
}

template <class Formula, class Pixels>
static const void *across_kernel_with(gl_pass pass) {
  if (pass == GL_FORWARD) return (const void *)rowwise_across<Formula, Pixels, false>;
  if (pass == GL_STEP) return (const void *)rowwise_across<Formula, Pixels, true>;
  return (const void *)rowwise_across_backward<Formula, Pixels>;
}

template <class Formula>
static const void *across_kernel(gl_plan *plan, gl_pass pass) {
  if constexpr (CAN_BE_HELD<Formula>) {
    if (gl_hold_classes(plan, pass)) {
      return plan->inputs[0].dtype == GPULOSS_FLOAT16
                 ? across_kernel_with<Formula, HeldPixels<Formula, GPULOSS_FLOAT16>>(pass)
                 : across_kernel_with<Formula, HeldPixels<Formula, GPULOSS_BFLOAT16>>(pass);
    }
  }
  return across_kernel_with<Formula, StackedPixels<Formula>>(pass);
}

#endif
