/* The pointwise engine. A float32 tile whose result is not finite is computed again in float64, so
 * no formula has to guard against intermediates that overflow. */
#include "cuda/formulas.cuh"
#include "cuda/sums.cuh"
#include "cuda/tile.cuh"

template <class real, bool PLAIN>
GL_INLINE Span<TILE<real>, PLAIN> span_of_unit(const gl_plan &plan, Index<PLAIN> index) {
  const auto unit = unit_at<PLAIN>(plan, index);
  return span_of<TILE<real>, PLAIN>(plan, row_at<PLAIN>(plan, unit.row), unit.chunk);
}

enum { TERM = -1 };

/* Fills `results` with the tile's terms, or with their derivatives by one input. Each switch leads
 * to two copies of the formula. Only in PLAIN kernels, since copies take time to compile. */
template <class Formula, bool PLAIN, int KNOWN = 0, int SWITCHES = 0, class real>
GL_INLINE void apply_formula(const gl_plan &plan, int input, const real (*tiles)[TILE<real>],
                             real *results) {
  if constexpr (PLAIN && KNOWN < Formula::SWITCHES) {
    if (plan.float_parameters[KNOWN] != 0) {
      apply_formula<Formula, PLAIN, KNOWN + 1, SWITCHES | 1 << KNOWN>(plan, input, tiles, results);
    } else {
      apply_formula<Formula, PLAIN, KNOWN + 1, SWITCHES>(plan, input, tiles, results);
    }
  } else {
    const Parameters<real, KNOWN> parameters(plan, SWITCHES);
#pragma unroll
    for (int e = 0; e < TILE<real>; e++) {
      real x[Formula::INPUTS];
      element_of<Formula::INPUTS>(tiles, e, x);
      results[e] = input == TERM ? Formula::template term<real>(x, parameters.at)
                                 : Formula::template derivative<real>(input, x, parameters.at);
    }
  }
}

template <int INPUTS, bool PLAIN>
GL_INLINE void load_element(const gl_plan &plan, Span<GL_TILE, PLAIN> span, int e, double *x) {
#pragma unroll
  for (int i = 0; i < INPUTS; i++)
    x[i] =
        gl_load(plan.inputs[i].data, plan.inputs[i].dtype, index_of(plan, plan.inputs[i], span, e));
}

template <class Formula, bool PLAIN>
GL_INLINE double retry_terms(const gl_plan &plan, Index<PLAIN> unit, unsigned kept) {
  const auto span = span_of_unit<float, PLAIN>(plan, unit);
  double sum = 0, x[Formula::INPUTS];
  for (; kept; kept &= kept - 1) {
    const int e = __ffs(kept) - 1;
    load_element<Formula::INPUTS>(plan, span, e, x);
    const double term = Formula::template term<double>(x, plan.parameters);
    sum += term;
    if (plan.reduction == GPULOSS_NONE)
      gl_store(plan.output.data, plan.output.dtype, index_of(plan, plan.output, span, e), term);
  }
  return sum;
}

template <class Formula, class real, bool PLAIN>
static __global__ __launch_bounds__(GL_BLOCK, PLAIN ? 4 : 3) void pointwise_forward(
    const __grid_constant__ gl_plan plan, gl_sum_slot *slot) {
  double sum = 0;
  int64_t kept_count = 0;
  FOR_EACH_UNIT(PLAIN, plan, unit) {
    const auto span = span_of_unit<real, PLAIN>(plan, unit);
    const unsigned kept = kept_bits<real>(plan, span);
    kept_count += __popc(kept);
    real tiles[Formula::INPUTS][TILE<real>], terms[TILE<real>], tile_sum = 0;
    load_tiles<Formula::INPUTS>(plan, plan.inputs, span, tiles);
    apply_formula<Formula, PLAIN>(plan, TERM, tiles, terms);
    fill_except(terms, kept, (real)0);
    if (plan.reduction == GPULOSS_NONE) store_tile(plan, plan.output, span, terms);
#pragma unroll
    for (int e = 0; e < TILE<real>; e++) tile_sum += terms[e];
    const bool retry = sizeof(real) == sizeof(float) && !isfinite(tile_sum);
    sum += retry ? retry_terms<Formula, PLAIN>(plan, opaque(unit), kept) : (double)tile_sum;
  }
  if (plan.reduction != GPULOSS_NONE) finish_sum(plan, slot, sum, (double)kept_count);
}

template <class real, int COUNT, bool PLAIN>
GL_INLINE void scale_by_upstream(const gl_plan &plan, Span<COUNT, PLAIN> span, real *gradient) {
  real upstream[COUNT];
  load_tiles<1>(plan, &plan.output, span, &upstream);
#pragma unroll
  for (int e = 0; e < COUNT; e++) gradient[e] *= upstream[e];
}

template <class Formula, bool PLAIN>
GL_INLINE void retry_gradients(const gl_plan &plan, Index<PLAIN> unit, unsigned kept) {
  const auto span = span_of_unit<float, PLAIN>(plan, unit);
  double x[Formula::INPUTS];
  for (; kept; kept &= kept - 1) {
    const int e = __ffs(kept) - 1;
    load_element<Formula::INPUTS>(plan, span, e, x);
    const double upstream =
        plan.reduction == GPULOSS_NONE
            ? gl_load(plan.output.data, plan.output.dtype, index_of(plan, plan.output, span, e))
            : gl_reduced_upstream(&plan);
#pragma unroll 1
    for (int input = 0; input < Formula::INPUTS; input++) {
      const gl_operand &gradient = plan.gradients[input];
      if (gradient.dtype == GPULOSS_ABSENT) continue;
      gl_store(gradient.data, gradient.dtype, index_of(plan, gradient, span, e),
               upstream * Formula::template derivative<double>(input, x, plan.parameters));
    }
  }
}

template <class Formula, class real, bool PLAIN>
static __global__ __launch_bounds__(GL_BLOCK, PLAIN ? 3 : 2) void pointwise_backward(
    const __grid_constant__ gl_plan plan) {
  const bool reduced = plan.reduction != GPULOSS_NONE;
  const real reduced_upstream = reduced ? (real)gl_reduced_upstream(&plan) : 0;
  FOR_EACH_UNIT(PLAIN, plan, unit) {
    const auto span = span_of_unit<real, PLAIN>(plan, unit);
    const unsigned kept = kept_bits<real>(plan, span);
    real tiles[Formula::INPUTS][TILE<real>], zero_if_finite = 0;
    load_tiles<Formula::INPUTS>(plan, plan.inputs, span, tiles);
#pragma unroll
    for (int input = 0; input < Formula::INPUTS; input++) {
      if (plan.gradients[input].dtype == GPULOSS_ABSENT) continue;
      real gradient[TILE<real>];
      apply_formula<Formula, PLAIN>(plan, input, tiles, gradient);
      if (reduced) {
#pragma unroll
        for (int e = 0; e < TILE<real>; e++) gradient[e] *= reduced_upstream;
      } else {
        scale_by_upstream(plan, span, gradient);
      }
      fill_except(gradient, kept, (real)0);
      store_tile(plan, plan.gradients[input], span, gradient);
#pragma unroll
      for (int e = 0; e < TILE<real>; e++) zero_if_finite += gradient[e] * 0;
    }
    if (sizeof(real) == sizeof(float) && zero_if_finite != 0)
      retry_gradients<Formula, PLAIN>(plan, opaque(unit), kept);
  }
}

#define KERNELS(name, ...) \
  {GL_VARIANTS(pointwise_forward, name##_formula), GL_VARIANTS(pointwise_backward, name##_formula)},
static const gl_variants kernels[][2] = {GL_POINTWISE_FORMULAS(KERNELS)};

gpuloss_status gl_cuda_pointwise(gl_plan *plan, bool backward, const gl_context *context) {
  gl_gpu gpu;
  gl_sum_slot *slot = nullptr;
  GL_TRY(gl_current_gpu(context, &gpu));
  gl_launch_by_chunk(plan, backward, gpu.multiprocessors);
  if (!backward) GL_TRY(gl_find_sum_slot(plan, gpu, context, &slot));
  return gl_launch_plan(&kernels[plan->formula][backward], plan, slot, 0, context);
}
