/* The rowwise engine's backward kernel. It needs only a row's saved numbers, and no barrier. */
#ifndef GL_CUDA_ROW_GRADIENTS_CUH
#define GL_CUDA_ROW_GRADIENTS_CUH

#include "cuda/row_statistics.cuh"

/* A lone input gets a longer tile, to keep as many bytes in flight as two. */
template <class Formula>
constexpr int PLAIN_TILE = Formula::INPUTS == 1 ? GL_ROW_TILE : GL_TILE;

template <class Formula, class real, bool PLAIN>
constexpr int TILE_OF = TILE < real,
              PLAIN ? PLAIN_TILE<Formula> : GL_TILE > ;

template <class Formula, bool PLAIN>
constexpr int GRADIENT_BLOCKS = PLAIN ? (Formula::INPUTS < 3 ? 4 : 3) : 2;

/* Of a formula without sums, only the class's own element has a gradient. */
template <class Formula, int COUNT>
GL_INLINE unsigned reached_bits(bool kept, unsigned at_label) {
  return !kept ? 0 : Formula::SUMS > 0 ? WHOLE<COUNT> : at_label;
}

template <class Formula, class real, bool PLAIN>
static __global__ __launch_bounds__(
    GL_BLOCK,
    (GRADIENT_BLOCKS<Formula, PLAIN>)) void rowwise_backward(const __grid_constant__ gl_plan plan) {
  constexpr int COUNT = TILE_OF<Formula, real, PLAIN>, SOFTMAXES = Formula::SOFTMAXES;
  const bool reduced = plan.reduction != GPULOSS_NONE;
  const real reduced_upstream = reduced ? (real)gl_reduced_upstream(&plan) : 0;
  FOR_EACH_UNIT(PLAIN, plan, index) {
    const auto unit = unit_at<PLAIN>(plan, index);
    const gl_row place = row_at<PLAIN>(plan, unit.row);
    real statistics[2 * SOFTMAXES + GL_MAX_SAVED];
    read_saved<2 * SOFTMAXES + Formula::SAVED>(plan, unit.row, statistics);
    const real upstream =
        reduced ? reduced_upstream : (real)load_per_row<PLAIN>(plan, plan.output, place);
    OpenRow<real> row = open_row<Formula, real, PLAIN>(plan, place, true);
    Softmax<real> softmaxes[Formula::INPUTS];
#pragma unroll
    for (int i = 0; i < SOFTMAXES; i++) softmaxes[i] = {statistics[2 * i], statistics[2 * i + 1]};
#pragma unroll
    for (int i = 0; i < Formula::SAVED; i++) row.state.saved[i] = statistics[2 * SOFTMAXES + i];

    real tiles[Formula::INPUTS][COUNT] = {};
    if constexpr (Formula::SUMS > 0)
      load_probabilities<Formula>(plan, span_if<COUNT, PLAIN>(row.kept, plan, place, unit.chunk),
                                  softmaxes, tiles);
    const unsigned at_label = label_bit<Formula, COUNT, PLAIN>(plan, row.label, unit.chunk);
#pragma unroll
    for (int input = 0; input < Formula::GRADIENTS; input++) {
      if (plan.gradients[input].dtype == GPULOSS_ABSENT) continue;
      real gradient[COUNT], x[Formula::INPUTS];
#pragma unroll
      for (int e = 0; e < COUNT; e++) {
        element_of<Formula::INPUTS>(tiles, e, x);
        gradient[e] = upstream * Formula::template derivative<real>(input, x, has_bit(at_label, e),
                                                                    &row.state);
      }
      fill_except(gradient, reached_bits<Formula, COUNT>(row.kept, at_label), (real)0);
      store_tile(plan, plan.gradients[input], span_of<COUNT, PLAIN>(plan, place, unit.chunk),
                 gradient);
    }
  }
}

template <class Formula>
static gpuloss_status launch_row_gradients(gl_plan *plan, gl_gpu gpu, const gl_context *context) {
  static const gl_variants kernels = GL_VARIANTS(rowwise_backward, Formula);
  gl_launch_by_chunk(plan, true,
                     {gpu.multiprocessors, GRADIENT_BLOCKS<Formula, true>,
                      GRADIENT_BLOCKS<Formula, false>, PLAIN_TILE<Formula>});
  return gl_launch_plan(&kernels, plan, nullptr, 0, context);
}

#endif
