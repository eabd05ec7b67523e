/* The pointwise engine. Each thread loads a tile of every input into registers. Forward applies the
 * formula and adds the terms to the thread's sum, backward stores the derivatives, and a step does
 * both from one load. The block that finishes last adds up all blocks' sums.
 *
 * A float32 tile whose result is not finite is computed again in float64, so no formula has to
 * guard against intermediates that overflow. Bad data takes the same way out of the main loop, as
 * NaN. */
#ifndef GL_CUDA_POINTWISE_POINTWISE_CUH
#define GL_CUDA_POINTWISE_POINTWISE_CUH

#include "cuda/device/formulas.cuh"
#include "cuda/pointwise/gradient_sums.cuh"

enum { TERM = -1 };

/* In a thread's tile. */
template <class Formula, class real>
constexpr int ELEMENTS = TILE<real, Formula::FLOATS>;

/* Fills `results` with the tile's terms, or with their derivatives by one input. Each switch leads
 * to two copies of the formula. Only in PLAIN kernels, since copies take time to compile. */
template <class Formula, bool PLAIN, int KNOWN = 0, int SWITCHES = 0, class real>
GL_INLINE void apply_formula(const gl_plan &plan, int input,
                             const real (*tiles)[ELEMENTS<Formula, real>], real *results) {
  if constexpr (PLAIN && KNOWN < Formula::SWITCHES) {
    if (plan.float_parameters[KNOWN] != 0) {
      apply_formula<Formula, PLAIN, KNOWN + 1, SWITCHES | 1 << KNOWN>(plan, input, tiles, results);
    } else {
      apply_formula<Formula, PLAIN, KNOWN + 1, SWITCHES>(plan, input, tiles, results);
    }
  } else {
    real parameters[GL_MAX_PARAMETERS];
    read_parameters<KNOWN>(plan, parameters, SWITCHES);
#pragma unroll
    for (int e = 0; e < ELEMENTS<Formula, real>; e++) {
      real x[Formula::INPUTS];
      element_of<Formula::INPUTS>(tiles, e, x);
      results[e] = input == TERM ? Formula::template term<real>(x, parameters)
                                 : Formula::template derivative<real>(input, x, parameters);
      if (input == TERM && Formula::template fault<real>(x) != nullptr) results[e] = NAN;
    }
  }
}

/* The weight follows the inputs. */
template <class Formula, int COUNT, bool PLAIN>
GL_INLINE void load_element(const gl_plan &plan, Span<COUNT, PLAIN> span, int e, double *x) {
  x[Formula::INPUTS] = 1;
#pragma unroll
  for (int i = 0; i < Formula::INPUTS + Formula::WEIGHTED; i++)
    x[i] =
        gl_load(plan.inputs[i].data, plan.inputs[i].dtype, index_of(plan, plan.inputs[i], span, e));
}

template <class Formula, class real, bool PLAIN>
GL_INLINE double retry_terms(const gl_plan &plan, Index<PLAIN> unit, unsigned kept) {
  const auto span = span_of_unit<ELEMENTS<Formula, real>, PLAIN>(plan, unit);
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

/* Multiplies the tile by an operand, and returns the sum of the operand's `kept` elements. */
template <class real, int COUNT, bool PLAIN>
GL_INLINE double scale_by(const gl_plan &plan, const gl_operand &operand, Span<COUNT, PLAIN> span,
                          real *tile, unsigned kept = 0) {
  real factors[COUNT];
  load_tiles<1>(plan, &operand, span, &factors);
#pragma unroll
  for (int e = 0; e < COUNT; e++) tile[e] *= factors[e];
  fill_except(factors, kept, (real)0);
  return wide_sum_of(factors);
}

template <class Formula>
GL_INLINE const gl_operand &weight_of(const gl_plan &plan) {
  return plan.inputs[Formula::WEIGHTED ? Formula::INPUTS : 0];
}

template <class Formula>
GL_INLINE bool has_weight(const gl_plan &plan) {
  return Formula::WEIGHTED && weight_of<Formula>(plan).dtype != GPULOSS_ABSENT;
}

/* Blocks that are resident on a multiprocessor. The inputs' tiles take a register an element. */
template <class Formula, bool PLAIN>
constexpr int TERM_BLOCKS = PLAIN ? (Formula::INPUTS < 3 ? 4 : 3) : (Formula::INPUTS < 3 ? 3 : 2);
template <class Formula, bool PLAIN>
constexpr int SLOPE_BLOCKS = PLAIN ? (Formula::INPUTS < 3 + Formula::LONG ? 3 : 2) : 2;
/* A step holds a weight's tile too, from the terms until the derivatives. */
template <class Formula>
constexpr int STEP_BLOCKS = Formula::INPUTS + Formula::WEIGHTED < 3 ? 3 : 2;

/* A thread's tile of every input. */
template <class Formula, class real, bool PLAIN>
struct Tiles {
  Index<PLAIN> unit;
  Span<ELEMENTS<Formula, real>, PLAIN> span;
  unsigned kept;
  real inputs[Formula::INPUTS][ELEMENTS<Formula, real>];

  __device__ __forceinline__ Tiles(const gl_plan &plan, Index<PLAIN> unit)
      : unit(unit),
        span(span_of_unit<ELEMENTS<Formula, real>, PLAIN>(plan, unit)),
        kept(kept_bits<real>(plan, span)) {
    load_tiles<Formula::INPUTS>(plan, plan.inputs, span, inputs);
  }
};

template <class Formula>
struct TermTotal {
  double sum = 0;
  std::conditional_t<Formula::WEIGHTED, double, int64_t> count = 0;
  double statistics[GPULOSS_MAX_STATISTICS] = {};
};

template <class Formula>
GL_INLINE void finish_terms(const gl_plan &plan, gl_sum_slot *slot,
                            const TermTotal<Formula> &total) {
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

template <class Formula, bool PLAIN>
GL_INLINE double retry_statistic(const gl_plan &plan, Index<PLAIN> unit, unsigned kept, int index) {
  const auto span = span_of_unit<Formula::FLOATS, PLAIN>(plan, unit);
  double sum = 0, x[Formula::INPUTS + 1], statistics[Formula::STATISTICS];
  for (; kept; kept &= kept - 1) {
    load_element<Formula>(plan, span, __ffs(kept) - 1, x);
    Formula::template statistics<double>(x, plan.parameters, statistics);
    sum += statistics[index];
  }
  return sum;
}

template <class Formula, class real, bool PLAIN>
GL_INLINE void add_statistics(const gl_plan &plan, const Tiles<Formula, real, PLAIN> &tiles,
                              TermTotal<Formula> &total) {
  real parameters[GL_MAX_PARAMETERS], sums[Formula::STATISTICS] = {};
  read_parameters(plan, parameters);
#pragma unroll
  for (int e = 0; e < ELEMENTS<Formula, real>; e++) {
    real x[Formula::INPUTS], statistics[Formula::STATISTICS];
    element_of<Formula::INPUTS>(tiles.inputs, e, x);
    Formula::template statistics<real>(x, parameters, statistics);
#pragma unroll
    for (int i = 0; i < Formula::STATISTICS; i++) {
      if (has_bit(tiles.kept, e)) sums[i] += statistics[i];
    }
  }
#pragma unroll
  for (int i = 0; i < Formula::STATISTICS; i++) {
    const bool retry = REAL_IS_FLOAT && !isfinite(sums[i]);
    total.statistics[i] +=
        retry ? retry_statistic<Formula, PLAIN>(plan, opaque(tiles.unit), tiles.kept, i)
              : (double)sums[i];
  }
}

template <class Formula, class real, bool PLAIN>
GL_INLINE void add_terms(const gl_plan &plan, bool reduced,
                         const Tiles<Formula, real, PLAIN> &tiles, TermTotal<Formula> &total) {
  const unsigned kept = tiles.kept;
  real terms[ELEMENTS<Formula, real>];
  if constexpr (Formula::STATISTICS > 0) {
    if (plan.statistic_count > 0) add_statistics(plan, tiles, total);
  }
  apply_formula<Formula, PLAIN>(plan, TERM, tiles.inputs, terms);
  if (has_weight<Formula>(plan)) {
    const double weight = scale_by(plan, weight_of<Formula>(plan), tiles.span, terms, kept);
    total.count += plan.counts_weights ? weight : (double)__popc(kept);
  } else {
    total.count += __popc(kept);
  }
  fill_except(terms, kept, (real)0);
  if (!reduced) store_tile(plan, plan.output, tiles.span, terms);
  const real sum = sum_of(terms);
  const bool retry = (REAL_IS_FLOAT || Formula::CHECKED) && !isfinite(sum);
  total.sum +=
      retry ? retry_terms<Formula, real, PLAIN>(plan, opaque(tiles.unit), kept) : (double)sum;
}

template <class Formula, class real, bool PLAIN>
static __global__ __launch_bounds__(GL_BLOCK, (TERM_BLOCKS<Formula, PLAIN>)) void pointwise_forward(
    const __grid_constant__ gl_plan plan, gl_sum_slot *slot) {
  const bool reduced = plan.reduction != GPULOSS_NONE;
  TermTotal<Formula> total;
  FOR_EACH_UNIT(PLAIN, plan, unit)
    add_terms(plan, reduced, Tiles<Formula, real, PLAIN>(plan, unit), total);
  finish_terms(plan, slot, total);
}

template <class Formula>
GL_INLINE bool is_summed(const gl_plan &plan, int input) {
  return Formula::SUMS_GRADIENTS && has_bit(summed_inputs(plan), input);
}

/* `added` has a bit for each summed gradient that already holds this tile. */
template <class Formula, bool PLAIN>
GL_INLINE void retry_gradients(const gl_plan &plan, Index<PLAIN> unit, unsigned kept,
                               unsigned added, bool uniform) {
  const auto span = span_of_unit<Formula::FLOATS, PLAIN>(plan, unit);
  double x[Formula::INPUTS + 1];
  for (; kept; kept &= kept - 1) {
    const int e = __ffs(kept) - 1;
    load_element<Formula>(plan, span, e, x);
    const double upstream = !uniform ? gl_load(plan.output.data, plan.output.dtype,
                                               index_of(plan, plan.output, span, e))
                                     : gl_reduced_upstream(&plan);
#pragma unroll 1
    for (int input = 0; input < Formula::INPUTS + Formula::WEIGHTED; input++) {
      const gl_operand &gradient = plan.gradients[input];
      if (gradient.dtype == GPULOSS_ABSENT || has_bit(added, input)) continue;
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

/* A long formula's derivatives by all inputs but the one apart. They share most of their work,
 * which the compiler finds only where no branch lies between them. */
template <class Formula, class real, int COUNT>
GL_INLINE void find_joint_slopes(const real (*tiles)[COUNT], real (*slopes)[COUNT]) {
#pragma unroll
  for (int e = 0; e < COUNT; e++) {
    real x[Formula::INPUTS];
    element_of<Formula::INPUTS>(tiles, e, x);
#pragma unroll
    for (int input = 0; input < Formula::INPUTS; input++) {
      if (input != Formula::APART)
        slopes[input][e] = Formula::template derivative<real>(input, x, (const real *)nullptr);
    }
  }
}

/* A mean over huge weights leaves too few digits in float32. NaN then sends it all to float64. */
template <class Formula, class real>
GL_INLINE real reduced_upstream_of(const gl_plan &plan) {
  const double exact = gl_reduced_upstream(&plan);
  const bool underflows = REAL_IS_FLOAT && exact != 0 && fabs(exact) < FLT_MIN;
  return Formula::WEIGHTED && underflows ? (real)NAN : (real)exact;
}

/* Unless the upstream gradient is `uniform`, the output holds each term's. */
template <class Formula, class real, bool PLAIN>
GL_INLINE void write_slopes(const gl_plan &plan, bool uniform, real reduced_upstream,
                            const Tiles<Formula, real, PLAIN> &tiles) {
  constexpr int COUNT = ELEMENTS<Formula, real>;
  const auto span = tiles.span;
  real zero_if_finite = 0, joint[Formula::INPUTS][COUNT];
  unsigned added = 0;
#pragma unroll
  for (int turn = 0; turn < Formula::INPUTS + Formula::WEIGHTED; turn++) {
    /* The one apart goes first, so that the joint slopes can take the inputs' registers. */
    const int input =
        Formula::LONG && turn <= Formula::APART ? (turn > 0 ? turn - 1 : Formula::APART) : turn;
    if constexpr (Formula::LONG) {
      if (turn == 1) find_joint_slopes<Formula>(tiles.inputs, joint);
    }
    if (plan.gradients[input].dtype == GPULOSS_ABSENT) continue;
    real gradient[COUNT];
    if (input == Formula::INPUTS) {
      const real mean = (real)gl_saved_mean_term(&plan);
      apply_formula<Formula, PLAIN>(plan, TERM, tiles.inputs, gradient);
#pragma unroll
      for (int e = 0; e < COUNT; e++) gradient[e] -= mean;
    } else if (Formula::LONG && input != Formula::APART) {
#pragma unroll
      for (int e = 0; e < COUNT; e++) gradient[e] = joint[input][e];
    } else {
      apply_formula<Formula, PLAIN>(plan, input, tiles.inputs, gradient);
      if (has_weight<Formula>(plan)) scale_by(plan, weight_of<Formula>(plan), span, gradient);
    }
    if (uniform || Formula::IDENTITY) {
#pragma unroll
      for (int e = 0; e < COUNT; e++) gradient[e] *= reduced_upstream;
    }
    if (!uniform) scale_by(plan, plan.output, span, gradient);
    if (Formula::IDENTITY && plan.scales) {
#pragma unroll
      for (int e = 0; e < COUNT; e++) gradient[e] = tiles.inputs[0][e] == 0 ? 0 : gradient[e];
    }
    fill_except(gradient, tiles.kept, (real)0);
    if (!is_summed<Formula>(plan, input)) store_tile(plan, plan.gradients[input], span, gradient);
#pragma unroll
    for (int e = 0; e < COUNT; e++) zero_if_finite += gradient[e] * 0;
    if (is_summed<Formula>(plan, input) && (!REAL_IS_FLOAT || zero_if_finite == 0)) {
      added |= 1u << input;
      double *sums = own_sum<COUNT>(plan, input, 0);
#pragma unroll
      for (int e = 0; e < COUNT; e++) sums[e * GL_BLOCK] += gradient[e];
    }
  }
  /* A second try reads the input again, which the identity's gradient may have replaced. */
  if (REAL_IS_FLOAT && !Formula::IDENTITY && zero_if_finite != 0)
    retry_gradients<Formula, PLAIN>(plan, opaque(tiles.unit), tiles.kept, added, uniform);
}

template <class Formula, class real, bool PLAIN>
static __global__ __launch_bounds__(
    GL_BLOCK,
    (SLOPE_BLOCKS<Formula, PLAIN>)) void pointwise_backward(const __grid_constant__ gl_plan plan,
                                                            gl_sum_slot *slot, real *partials) {
  constexpr int COUNT = ELEMENTS<Formula, real>;
  if (Formula::IDENTITY ? gl_scales_by_one(&plan) : has_nothing_to_do(plan)) return;
  const bool reduced = plan.reduction != GPULOSS_NONE;
  const real upstream = reduced || Formula::IDENTITY ? reduced_upstream_of<Formula, real>(plan) : 0;
  const bool by_columns = Formula::SUMS_GRADIENTS && plan.column_sums;
  if constexpr (Formula::SUMS_GRADIENTS) clear_gradient_sums<COUNT>(plan);
  FOR_EACH_UNIT_FROM(by_columns ? first_unit_by_columns(plan) : team_index(plan), PLAIN, plan, unit)
    write_slopes(plan, reduced, upstream, Tiles<Formula, real, PLAIN>(plan, unit));
  if constexpr (Formula::SUMS_GRADIENTS) {
    if (by_columns) finish_column_sums<real, COUNT, PLAIN>(plan, slot, partials);
    if (plan.whole_sums) finish_whole_sums<COUNT>(plan, slot);
  }
}

template <class Formula>
static __global__ __launch_bounds__(GL_BLOCK, STEP_BLOCKS<Formula>) void pointwise_step(
    const __grid_constant__ gl_plan plan, gl_sum_slot *slot) {
  const float upstream = reduced_upstream_of<Formula, float>(plan);
  TermTotal<Formula> total;
  FOR_EACH_UNIT(true, plan, unit) {
    const Tiles<Formula, float, true> tiles(plan, unit);
    add_terms(plan, plan.reduction != GPULOSS_NONE, tiles, total);
    write_slopes(plan, true, upstream, tiles);
  }
  finish_terms(plan, slot, total);
}

gpuloss_status gl_count_elements(const gl_plan *plan, gl_sum_slot *slot, const gl_context *context);

/* Without code for a weight, the plain kernels keep their tiles in registers. */
template <class Formula>
struct Unweighted : Formula {
  static constexpr bool WEIGHTED = false;
};

template <class Formula, class Plain>
static gpuloss_status launch_step(gl_plan *plan, gl_gpu gpu, const gl_context *context) {
  /* Arithmetic is a long formula's bound, so a read saved gains nothing. The core's own passes
   * take no step. */
  if constexpr (Formula::LONG || Formula::SUMS_GRADIENTS || Formula::INTERNAL) {
    return GPULOSS_UNSUPPORTED;
  } else {
    /* The gradient of the weights that a mean divides by needs that mean. */
    if (plan->counts_weights && plan->gradients[Formula::INPUTS].dtype != GPULOSS_ABSENT)
      return GPULOSS_UNSUPPORTED;
    gl_launch_step_by_chunk(plan, {gpu.multiprocessors, STEP_BLOCKS<Plain>, 1, GL_TILE});
    return gl_launch_step((const void *)pointwise_step<Plain>, plan, gl_count_elements, gpu,
                          context);
  }
}

template <class Formula, class Plain>
static gpuloss_status launch_pointwise(gl_plan *plan, gl_pass pass, gl_gpu gpu,
                                       const gl_context *context) {
  if (pass == GL_STEP) return launch_step<Formula, Plain>(plan, gpu, context);
  static const gl_variants forward = GL_VARIANTS(pointwise_forward, Plain, Formula),
                           gradients = GL_VARIANTS(pointwise_backward, Plain, Formula);
  if (gl_summed_inputs(plan)) {
    GL_TRY(gl_require_workspace(context, gl_column_workspace_bytes(plan)));
    gl_launch_by_columns(plan, {gpu.multiprocessors, SLOPE_BLOCKS<Formula, true>,
                                SLOPE_BLOCKS<Formula, false>, Formula::FLOATS});
    return gl_launch_summing(&gradients, plan, gpu, context);
  }
  gl_launch_by_chunk(plan, pass == GL_BACKWARD,
                     {gpu.multiprocessors, TERM_BLOCKS<Formula, true>, TERM_BLOCKS<Formula, false>,
                      Formula::FLOATS});
  return pass == GL_BACKWARD ? gl_launch_plan(&gradients, plan, nullptr, context)
                             : gl_launch_summing(&forward, plan, gpu, context);
}

template <class Formula>
static gpuloss_status launch_elements(gl_plan *plan, gl_pass pass, gl_gpu gpu,
                                      const gl_context *context) {
  if constexpr (Formula::WEIGHTED) {
    if (plan->input_count == Formula::INPUTS)
      return launch_pointwise<Formula, Unweighted<Formula>>(plan, pass, gpu, context);
  }
  return launch_pointwise<Formula, Formula>(plan, pass, gpu, context);
}

#endif
