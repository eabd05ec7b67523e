/* A thread's elements of every input, and a formula applied to them. */
#ifndef GL_CUDA_POINTWISE_ELEMENTS_CUH
#define GL_CUDA_POINTWISE_ELEMENTS_CUH

#include "cuda/device/formulas.cuh"
#include "cuda/pointwise/operands.cuh"

/* In a thread's tile. */
template <class Formula, class real>
constexpr int ELEMENTS = TILE<real, Formula::FLOATS>;

/* Where a thread works. */
template <class Formula, class real, bool PLAIN>
struct Work {
  Index<PLAIN> unit;
  Span<ELEMENTS<Formula, real>, PLAIN> span;
  unsigned kept;

  __device__ __forceinline__ Work(const gl_plan &plan, Index<PLAIN> unit)
      : unit(unit),
        span(span_at<ELEMENTS<Formula, real>, PLAIN>(plan, unit)),
        kept(kept_elements<real>(plan, span)) {}
};

/* The weight follows the inputs. */
template <class Formula>
GL_INLINE bool has_weight(const gl_plan &plan) {
  if constexpr (Formula::WEIGHTED) return plan.inputs[Formula::INPUTS].dtype != GPULOSS_ABSENT;
  return false;
}

template <class Formula, int COUNT, bool PLAIN>
GL_INLINE void load_element(const gl_plan &plan, Span<COUNT, PLAIN> span, int e, double *x) {
  x[Formula::INPUTS] = 1;
#pragma unroll
  for (int i = 0; i < Formula::INPUTS + Formula::WEIGHTED; i++)
    x[i] = read_element(plan, plan.inputs[i], span, e);
}

/* A formula's results are its derivatives by each input, and then its term. */
template <class Formula>
constexpr int TERM = Formula::INPUTS;

/* Finds the results that have a bit in `wanted`. They share work, which the compiler finds only
 * where no branch lies between them. With COPIES each switch leads to two copies of the formula,
 * which are faster but take time to compile. */
template <class Formula, bool COPIES, int KNOWN = 0, int SWITCHES = 0, class real, int COUNT>
GL_INLINE void apply_formula(const gl_plan &plan, unsigned wanted, const real (*tiles)[COUNT],
                             real (*results)[COUNT]) {
  if constexpr (COPIES && KNOWN < Formula::SWITCHES) {
    if (plan.float_parameters[KNOWN] != 0) {
      apply_formula<Formula, COPIES, KNOWN + 1, SWITCHES | 1 << KNOWN>(plan, wanted, tiles,
                                                                       results);
    } else {
      apply_formula<Formula, COPIES, KNOWN + 1, SWITCHES>(plan, wanted, tiles, results);
    }
  } else {
    real parameters[GL_MAX_PARAMETERS];
    read_parameters<KNOWN>(plan, parameters, SWITCHES);
    /* In float64 a long formula gains nothing from copies, which take seconds to compile. */
    constexpr int AT_ONCE = Formula::LONG && !REAL_IS_FLOAT ? 1 : COUNT;
#pragma unroll AT_ONCE
    for (int e = 0; e < COUNT; e++) {
      real x[Formula::INPUTS];
      element_of<Formula::INPUTS>(tiles, e, x);
      if (has_bit(wanted, TERM<Formula>)) {
        const real term = Formula::template term<real>(x, parameters);
        results[TERM<Formula>][e] = Formula::template fault<real>(x) != nullptr ? NAN : term;
      }
#pragma unroll
      for (int input = 0; input < Formula::INPUTS; input++) {
        if (has_bit(wanted, input))
          results[input][e] = Formula::template derivative<real>(input, x, parameters);
      }
    }
  }
}

template <class real, int COUNT>
GL_INLINE void multiply(real (&tile)[COUNT], const real *factors) {
#pragma unroll
  for (int e = 0; e < COUNT; e++) tile[e] *= factors[e];
}

#endif
