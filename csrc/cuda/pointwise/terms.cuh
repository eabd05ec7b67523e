/* Stores and adds up a pointwise loss's terms, and its statistics. */
#ifndef GL_CUDA_POINTWISE_TERMS_CUH
#define GL_CUDA_POINTWISE_TERMS_CUH

#include "cuda/device/sums.cuh"
#include "cuda/pointwise/elements.cuh"

template <class Formula, bool PLAIN>
struct TermTotal {
  double sum = 0;
  std::conditional_t<Formula::WEIGHTED, double, Index<PLAIN>> count = 0;
  double statistics[GPULOSS_MAX_STATISTICS] = {};
};

template <class Formula, bool PLAIN>
GL_INLINE double retry_statistic(const gl_plan &plan, Index<PLAIN> unit, unsigned kept, int index) {
  const auto span = span_at<Formula::FLOATS, PLAIN>(plan, unit);
  double sum = 0, x[Formula::INPUTS + 1], statistics[Formula::STATISTICS];
  for (; kept; kept &= kept - 1) {
    load_element<Formula>(plan, span, __ffs(kept) - 1, x);
    Formula::template statistics<double>(x, plan.parameters, statistics);
    sum += statistics[index];
  }
  return sum;
}

template <class Formula, class real, bool PLAIN, int COUNT>
GL_INLINE void add_statistics(const gl_plan &plan, const Work<Formula, real, PLAIN> &work,
                              const real (*tiles)[COUNT], TermTotal<Formula, PLAIN> &total) {
  if constexpr (Formula::STATISTICS > 0) {
    if (plan.statistic_count == 0) return;
    real parameters[GL_MAX_PARAMETERS], sums[Formula::STATISTICS] = {};
    read_parameters(plan, parameters);
#pragma unroll
    for (int e = 0; e < COUNT; e++) {
      real x[Formula::INPUTS], statistics[Formula::STATISTICS];
      element_of<Formula::INPUTS>(tiles, e, x);
      Formula::template statistics<real>(x, parameters, statistics);
#pragma unroll
      for (int i = 0; i < Formula::STATISTICS; i++) {
        if (has_bit(work.kept, e)) sums[i] += statistics[i];
      }
    }
#pragma unroll
    for (int i = 0; i < Formula::STATISTICS; i++) {
      const bool retry = REAL_IS_FLOAT && !isfinite(sums[i]);
      total.statistics[i] +=
          retry ? retry_statistic<Formula, PLAIN>(plan, opaque(work.unit), work.kept, i)
                : (double)sums[i];
    }
  }
}

/* Weights of both signs cancel, which leaves the products' rounding. Float64 holds them exactly,
 * but the plain kernels have no registers to spare for it. */
template <class Formula, class real, bool PLAIN>
using TileSum = std::conditional_t<Formula::WEIGHTED && !PLAIN, double, real>;

template <class real, int COUNT>
GL_INLINE double sum_of_exact_products(const real (&terms)[COUNT], const real (&weights)[COUNT],
                                       unsigned kept) {
  double sum = 0;
#pragma unroll
  for (int e = 0; e < COUNT; e++) {
    if (has_bit(kept, e)) sum = fma((double)terms[e], (double)weights[e], sum);
  }
  return sum;
}

/* Weighs, counts and stores the terms. Returns their sum, for add_terms. */
template <class Formula, class real, bool PLAIN, int COUNT>
GL_INLINE TileSum<Formula, real, PLAIN> take_terms(const gl_plan &plan,
                                                   const Work<Formula, real, PLAIN> &work,
                                                   real (&terms)[COUNT], real (&weights)[COUNT],
                                                   TermTotal<Formula, PLAIN> &total) {
  const bool is_exact = REAL_IS_FLOAT && !PLAIN && has_weight<Formula>(plan);
  TileSum<Formula, real, PLAIN> exact = 0;
  if (has_weight<Formula>(plan)) {
    if (is_exact) exact = sum_of_exact_products(terms, weights, work.kept);
    multiply(terms, weights);
    if (plan.counts_weights) fill_except(weights, work.kept, (real)0);
    total.count += plan.counts_weights ? wide_sum_of(weights) : (double)__popc(work.kept);
  } else {
    total.count += __popc(work.kept);
  }
  fill_except(terms, work.kept, (real)0);
  if (plan.reduction == GPULOSS_NONE) store_tile(plan, plan.output, opaque(work.span), terms);
  return is_exact ? exact : sum_of<COUNT>(terms);
}

template <class Formula, class real, bool PLAIN>
GL_INLINE double retry_terms(const gl_plan &plan, Index<PLAIN> unit, unsigned kept) {
  const auto span = span_at<ELEMENTS<Formula, real>, PLAIN>(plan, unit);
  double sum = 0, x[Formula::INPUTS + 1];
  for (; kept; kept &= kept - 1) {
    const int e = __ffs(kept) - 1;
    load_element<Formula>(plan, span, e, x);
    if (const char *fault = Formula::template fault<double>(x)) reject(fault);
    const double term = Formula::template term<double>(x, plan.parameters) * x[Formula::INPUTS];
    sum += term;
    if (plan.reduction == GPULOSS_NONE)
      gl_store(plan.output.data, plan.output.dtype, index_of(plan, plan.output, span, e), term);
  }
  return sum;
}

/* Comes when no tile is left in registers, which a second try would spill. */
template <class Formula, class real, bool PLAIN>
GL_INLINE void add_terms(const gl_plan &plan, const Work<Formula, real, PLAIN> &work,
                         TileSum<Formula, real, PLAIN> sum, TermTotal<Formula, PLAIN> &total) {
  const bool retry = (REAL_IS_FLOAT || Formula::CHECKED) && !isfinite(sum);
  total.sum +=
      retry ? retry_terms<Formula, real, PLAIN>(plan, opaque(work.unit), work.kept) : (double)sum;
}

template <class Formula, bool PLAIN>
GL_INLINE void finish_terms(const gl_plan &plan, gl_sum_slot *slot,
                            const TermTotal<Formula, PLAIN> &total) {
  const bool reduced = plan.reduction != GPULOSS_NONE;
  if (Formula::STATISTICS == 0 || plan.statistic_count == 0) {
    if (reduced) finish_sum(plan, slot, total.sum, (double)total.count);
    return;
  }
  double totals[] = {total.sum, (double)total.count, total.statistics[0], total.statistics[1]};
  if (!sum_over_grid(slot, totals)) return;
  if (reduced) gl_write_total(&plan, totals[0], totals[1]);
#pragma unroll
  for (int i = 0; i < Formula::STATISTICS; i++)
    gl_write_statistic(&plan, i, totals[2 + i], totals[1]);
}

#endif
