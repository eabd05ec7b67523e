/* The pointwise engine. Each thread loads a tile of every input into registers. One kernel applies
 * the formula and adds the terms to the thread's sum. The other stores the derivatives, and in a
 * step takes the terms too, from the same load. The block that finishes last adds up all blocks'
 * sums.
 *
 * A float32 tile whose result is not finite is computed again in float64, so no formula has to
 * guard against intermediates that overflow. Bad data takes the same way out of the main loop, as
 * NaN. */
#ifndef GL_CUDA_POINTWISE_POINTWISE_CUH
#define GL_CUDA_POINTWISE_POINTWISE_CUH

#include "cuda/pointwise/count_elements.cuh"
#include "cuda/pointwise/slopes.cuh"
#include "cuda/pointwise/terms.cuh"

/* Blocks that are resident on a multiprocessor. The tiles take a register an element. */
template <class Formula, bool PLAIN>
constexpr int TERM_BLOCKS = PLAIN ? (Formula::INPUTS < 3 ? 4 : 3) : (Formula::INPUTS < 3 ? 3 : 2);
template <class Formula, bool PLAIN>
constexpr int SLOPE_BLOCKS =
    PLAIN && Formula::INPUTS + Formula::WEIGHTED < 3 + Formula::LONG ? 3 : 2;

template <class Formula, class real, bool PLAIN>
static __global__ __launch_bounds__(GL_BLOCK, (TERM_BLOCKS<Formula, PLAIN>)) void pointwise_forward(
    const __grid_constant__ gl_plan plan, gl_sum_slot *slot) {
  constexpr int INPUTS = Formula::INPUTS, COUNT = ELEMENTS<Formula, real>;
  TermTotal<Formula, PLAIN> total;
  FOR_EACH_UNIT(PLAIN, plan, unit) {
    const Work<Formula, real, PLAIN> work(plan, unit);
    real tiles[INPUTS][COUNT], results[INPUTS + 1][COUNT], weights[COUNT];
    load_inputs<INPUTS, false>(plan, work.span, tiles);
    add_statistics(plan, work, tiles, total);
    apply_formula<Formula, REAL_IS_FLOAT>(plan, 1u << TERM<Formula>, tiles, results);
    if (has_weight<Formula>(plan))
      load_operands<1>(plan, plan.inputs + INPUTS, work.span, &weights);
    add_terms(plan, work, take_terms(plan, work, results[TERM<Formula>], weights, total), total);
  }
  finish_terms(plan, slot, total);
}

/* The results that are found together, whether or not each is wanted. The core's own passes take
 * no step, and so need no term. */
template <class Formula>
constexpr unsigned JOINT = (Formula::LONG ? WHOLE<Formula::INPUTS> & ~(1u << Formula::APART) : 1u) |
                           (Formula::INTERNAL ? 0 : 1u << TERM<Formula>);

/* Keeps arithmetic from moving past this point. The compiler would finish each result only where it
 * is used, and hold all its parts until then. */
template <class real, int COUNT>
GL_INLINE void settle(unsigned which, real (*tiles)[COUNT]) {
#pragma unroll
  for (int i = 0; i < (GL_MAX_INPUTS + 1) * COUNT; i++) {
    if (!has_bit(which, i / COUNT)) continue;
    if constexpr (REAL_IS_FLOAT) asm volatile("" : "+f"(tiles[i / COUNT][i % COUNT]));
  }
}

template <class Formula, class real, bool PLAIN>
GL_INLINE void differentiate(const gl_plan &plan, const Work<Formula, real, PLAIN> &work,
                             bool is_step, real upstream, TermTotal<Formula, PLAIN> &total) {
  constexpr int INPUTS = Formula::INPUTS, COUNT = ELEMENTS<Formula, real>;
  real tiles[INPUTS + 1][COUNT], results[INPUTS + 1][COUNT];
  auto &weights = tiles[INPUTS], &terms = results[TERM<Formula>];
  Written<real> written;
  load_inputs<INPUTS, Formula::WEIGHTED>(plan, work.span, tiles);
  const TermUpstreams<Formula, real, PLAIN> of_terms(plan, work);
  if (is_step) add_statistics(plan, work, tiles, total);

  /* The others go first, so that the joint results can take the inputs' registers. */
#pragma unroll
  for (int input = 0; input < INPUTS; input++) {
    if (has_bit(JOINT<Formula>, input) || !is_wanted(plan, input)) continue;
    apply_formula<Formula, PLAIN>(plan, 1u << input, tiles, results);
    if (has_weight<Formula>(plan)) multiply(results[input], weights);
    write_gradient(plan, work, input, results[input], upstream, of_terms, tiles[0], written);
  }

  settle(WHOLE<INPUTS>, tiles);
  apply_formula<Formula, REAL_IS_FLOAT>(plan, JOINT<Formula>, tiles, results);
  settle(JOINT<Formula>, results);
  if (Formula::WEIGHTED && is_wanted(plan, INPUTS)) {
    const real mean = (real)gl_saved_mean_term(&plan);
    real slopes[COUNT];
#pragma unroll
    for (int e = 0; e < COUNT; e++) slopes[e] = terms[e] - mean;
    write_gradient(plan, work, INPUTS, slopes, upstream, of_terms, tiles[0], written);
  }
  const auto sum = is_step ? take_terms(plan, work, terms, weights, total) : 0;
#pragma unroll
  for (int input = 0; input < INPUTS; input++) {
    if (!has_bit(JOINT<Formula>, input) || !is_wanted(plan, input)) continue;
    if (has_weight<Formula>(plan)) multiply(results[input], weights);
    write_gradient(plan, work, input, results[input], upstream, of_terms, tiles[0], written);
  }

  if constexpr (!Formula::INTERNAL) add_terms(plan, work, sum, total);
  /* A second try reads the input again, which the identity's gradient may have replaced. */
  if (REAL_IS_FLOAT && !Formula::IDENTITY && written.zero_if_finite != 0)
    retry_gradients<Formula, PLAIN>(plan, opaque(work.unit), work.kept, written.added);
}

template <class Formula, class real, bool PLAIN>
static __global__ __launch_bounds__(
    GL_BLOCK,
    (SLOPE_BLOCKS<Formula, PLAIN>)) void pointwise_gradients(const __grid_constant__ gl_plan plan,
                                                             gl_sum_slot *slot, real *partials) {
  constexpr int COUNT = ELEMENTS<Formula, real>;
  if (Formula::IDENTITY ? gl_scales_by_one(&plan) : has_nothing_to_do(plan)) return;
  const real upstream = common_upstream<Formula, real, PLAIN>(plan);
  const bool is_step = !Formula::INTERNAL && plan.launch.pass == GL_STEP;
  const bool by_columns = Formula::SUMS_GRADIENTS && plan.column_sums;
  TermTotal<Formula, PLAIN> total;
  if constexpr (Formula::SUMS_GRADIENTS) clear_gradient_sums<COUNT>(plan);
  FOR_EACH_UNIT_FROM(by_columns ? first_unit_by_columns(plan) : team_index(plan), PLAIN, plan, unit)
    differentiate(plan, Work<Formula, real, PLAIN>(plan, unit), is_step, upstream, total);
  if constexpr (Formula::SUMS_GRADIENTS) {
    static_assert(Formula::STATISTICS == 0, "whole sums take their place in the slot");
    if (by_columns) finish_column_sums<real, COUNT, PLAIN>(plan, slot, partials);
    if (plan.whole_sums)
      return finish_whole_sums<COUNT>(plan, slot, total.sum, (double)total.count);
  }
  if (is_step) finish_terms(plan, slot, total);
}

/* Without code for a weight, the plain kernels keep their tiles in registers. */
template <class Formula>
struct Unweighted : Formula {
  static constexpr bool WEIGHTED = false;
};

template <class Formula, class Plain>
static gpuloss_status launch_pointwise(gl_plan *plan, gl_pass pass, gl_gpu gpu,
                                       const gl_context *context) {
  static const gl_variants forward = GL_VARIANTS(pointwise_forward, Plain, Formula),
                           gradients = GL_VARIANTS(pointwise_gradients, Plain, Formula);
  if (pass == GL_FORWARD) {
    gl_launch_by_chunk(plan, pass,
                       {gpu.multiprocessors, TERM_BLOCKS<Formula, true>,
                        TERM_BLOCKS<Formula, false>, Formula::FLOATS});
    return gl_launch_summing(&forward, plan, gpu, context);
  }
  const gl_capacity capacity = {gpu.multiprocessors, SLOPE_BLOCKS<Plain, true>,
                                SLOPE_BLOCKS<Formula, false>, Formula::FLOATS};
  const bool sums = gl_summed_inputs(plan) != 0;
  GL_TRY(gl_require_workspace(context, gl_column_workspace_bytes(plan)));
  (sums ? gl_launch_by_columns : gl_launch_by_chunk)(plan, pass, capacity);
  if (pass == GL_BACKWARD) {
    plan->launch.plain &= Formula::INTERNAL || plan->reduction != GPULOSS_NONE;
    return sums ? gl_launch_summing(&gradients, plan, gpu, context)
                : gl_launch_plan(&gradients, plan, nullptr, context);
  }
  if (Formula::INTERNAL || !gl_can_step_by_chunk(plan)) return GPULOSS_UNSUPPORTED;
  return gl_count_and_step(&gradients, plan, gl_count_elements<Formula::FLOATS>, gpu, context);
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
