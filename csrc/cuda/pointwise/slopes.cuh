/* Turns a pointwise loss's derivatives into gradients, and stores or sums those. */
#ifndef GL_CUDA_POINTWISE_SLOPES_CUH
#define GL_CUDA_POINTWISE_SLOPES_CUH

#include "cuda/pointwise/elements.cuh"
#include "cuda/pointwise/gradient_sums.cuh"

GL_INLINE bool is_wanted(const gl_plan &plan, int input) {
  return plan.gradients[input].dtype != GPULOSS_ABSENT;
}

template <class Formula>
GL_INLINE bool is_summed(const gl_plan &plan, int input) {
  return Formula::SUMS_GRADIENTS && has_bit(summed_inputs(plan), input);
}

/* Otherwise the output holds each term's upstream gradient. A plain step has no registers for that,
 * and leaves it to the general kernel. */
template <class Formula, bool PLAIN>
GL_INLINE bool has_uniform_upstream(const gl_plan &plan) {
  return (PLAIN && !Formula::INTERNAL) || plan.launch.pass == GL_STEP ||
         plan.reduction != GPULOSS_NONE;
}

/* The terms' own upstream gradients, unless they are uniform. One load serves all gradients, since
 * each copy of its code costs the build a second. A loss's tiles leave no registers for them, so
 * they wait in local memory, which a step never touches. */
template <class Formula, class real, bool PLAIN>
struct TermUpstreams {
  static constexpr int COUNT = ELEMENTS<Formula, real>;
  real stored[COUNT];

  /* Always 0, but ptxas keeps in registers whatever a known index reaches. */
  GL_INLINE int first() { return Formula::INTERNAL || PLAIN || !REAL_IS_FLOAT ? 0 : blockIdx.z; }

  __device__ __forceinline__ TermUpstreams(const gl_plan &plan,
                                           const Work<Formula, real, PLAIN> &work) {
    if (has_uniform_upstream<Formula, PLAIN>(plan)) return;
    real tile[COUNT];
    load_operands<1>(plan, &plan.output, opaque(work.span), &tile);
    real *to = stored + first();
#pragma unroll
    for (int e = 0; e < COUNT; e++) to[e] = tile[e];
  }
};

/* What multiplies every derivative. A mean over huge weights leaves too few digits in float32, and
 * NaN then sends it all to float64. */
template <class Formula, class real, bool PLAIN>
GL_INLINE real common_upstream(const gl_plan &plan) {
  if (!Formula::IDENTITY && !has_uniform_upstream<Formula, PLAIN>(plan)) return 1;
  const double exact = gl_reduced_upstream(&plan);
  const bool underflows = REAL_IS_FLOAT && exact != 0 && fabs(exact) < FLT_MIN;
  return Formula::WEIGHTED && underflows ? (real)NAN : (real)exact;
}

/* What has become of a tile's gradients so far. */
template <class real>
struct Written {
  real zero_if_finite = 0;
  unsigned added = 0; /* a bit for each summed gradient that holds this tile */
};

/* `first` is the tile of the first input, which only the identity reads. */
template <class Formula, class real, bool PLAIN, int COUNT>
GL_INLINE void write_gradient(const gl_plan &plan, const Work<Formula, real, PLAIN> &work,
                              int input, real (&slopes)[COUNT], real upstream,
                              const TermUpstreams<Formula, real, PLAIN> &of_terms,
                              const real *first, Written<real> &written) {
#pragma unroll
  for (int e = 0; e < COUNT; e++) slopes[e] *= upstream;
  if (!has_uniform_upstream<Formula, PLAIN>(plan)) {
    const real *each = of_terms.stored + of_terms.first();
    multiply(slopes, each);
    if (Formula::IDENTITY && plan.zero_cancels) {
#pragma unroll
      for (int e = 0; e < COUNT; e++) slopes[e] = each[e] == 0 ? 0 : slopes[e];
    }
  }
  if (Formula::IDENTITY && plan.scales) {
#pragma unroll
    for (int e = 0; e < COUNT; e++) slopes[e] = first[e] == 0 ? first[e] : slopes[e];
  }
  const bool is_cancelled = Formula::IDENTITY && plan.zero_cancels && upstream == 0;
  fill_except(slopes, is_cancelled ? 0 : work.kept, (real)0);
  if (!is_summed<Formula>(plan, input)) store_tile(plan, plan.gradients[input], work.span, slopes);
#pragma unroll
  for (int e = 0; e < COUNT; e++) written.zero_if_finite += slopes[e] * 0;
  if (is_summed<Formula>(plan, input) && (!REAL_IS_FLOAT || written.zero_if_finite == 0)) {
    written.added |= 1u << input;
    double *sums = own_sum<COUNT>(plan, input, 0);
#pragma unroll
    for (int e = 0; e < COUNT; e++) sums[e * GL_BLOCK] += slopes[e];
  }
}

template <class Formula, bool PLAIN>
GL_INLINE void retry_gradients(const gl_plan &plan, Index<PLAIN> unit, unsigned kept,
                               unsigned added) {
  const auto span = span_at<Formula::FLOATS, PLAIN>(plan, unit);
  double x[Formula::INPUTS + 1];
  for (; kept; kept &= kept - 1) {
    const int e = __ffs(kept) - 1;
    load_element<Formula>(plan, span, e, x);
    const double upstream = has_uniform_upstream<Formula, PLAIN>(plan)
                                ? gl_reduced_upstream(&plan)
                                : read_element(plan, plan.output, span, e);
#pragma unroll 1
    for (int input = 0; input < Formula::INPUTS + Formula::WEIGHTED; input++) {
      const gl_operand &gradient = plan.gradients[input];
      if (!is_wanted(plan, input) || has_bit(added, input)) continue;
      const double slope =
          Formula::WEIGHTED && input == Formula::INPUTS
              ? Formula::template term<double>(x, plan.parameters) - gl_saved_mean_term(&plan)
              : Formula::template derivative<double>(input, x, plan.parameters) *
                    x[Formula::INPUTS];
      if (is_summed<Formula>(plan, input)) {
        *own_sum<Formula::FLOATS>(plan, input, e) += upstream * slope;
      } else {
        gl_store(gradient.data, gradient.dtype, index_of(plan, gradient, span, e),
                 upstream * slope);
      }
    }
  }
}

#endif
