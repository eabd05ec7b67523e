/* The rowwise engine. Forward gives each row to a team of threads, which keeps it in registers if
 * it fits and otherwise reads it twice. Backward needs only the row's saved statistics. */
#include "cuda/formulas.cuh"
#include "cuda/staging.cuh"
#include "cuda/sums.cuh"
#include "cuda/tile.cuh"

template <class real>
constexpr int ROW_TILE = TILE<real, GL_ROW_TILE>;

template <class Formula, class real>
struct Statistics {
  static constexpr int COUNT = 2 * Formula::SOFTMAXES + Formula::SUMS;
  real largest[Formula::INPUTS], inverse[Formula::INPUTS], sums[Formula::SUMS];

  /* In the order of gl_plan.row_statistics. */
  __device__ __forceinline__ real &at(int index) {
    if (index >= 2 * Formula::SOFTMAXES) return sums[index - 2 * Formula::SOFTMAXES];
    return index % 2 ? inverse[index / 2] : largest[index / 2];
  }
};

/* One buffer per team-wide step: each step's barrier then frees the previous step's buffer. */
template <class Formula, class real>
struct Exchange {
  static_assert(Formula::SOFTMAXES > 0, "a lone team-wide step would reuse its buffer too soon");
  real largest[Formula::INPUTS][WARP], totals[Formula::INPUTS][WARP], sums[Formula::SUMS][WARP];
};

/* The sum is at least 1, so one Newton step does what a division with all its cases would. */
template <class real>
GL_INLINE real softmax_inverse(real sum) {
  const real estimate = reciprocal(sum);
  return fma(estimate, fma(-sum, estimate, (real)1), estimate);
}

/* Never fused into a later subtraction, so that equal logits give equal probabilities. */
GL_INLINE float rounded_product(float a, float b) { return __fmul_rn(a, b); }
GL_INLINE double rounded_product(double a, double b) { return __dmul_rn(a, b); }

template <class real, int COUNT>
GL_INLINE real largest_inside(real (&tile)[COUNT], unsigned inside) {
  fill_except(tile, inside, (real)-INFINITY);
  real largest = tile[0];
#pragma unroll
  for (int e = 1; e < COUNT; e++) largest = fmax(largest, tile[e]);
  return largest;
}

/* Replaces logits by exp(logit - largest) and returns their sum. */
template <class real, int COUNT>
GL_INLINE real exponentiate(real (&tile)[COUNT], real largest) {
  real total = 0;
#pragma unroll
  for (int e = 0; e < COUNT; e++) total += tile[e] = softmax_exp(tile[e] - largest);
  return total;
}

template <class real, int COUNT>
GL_INLINE void scale_tile(real (&tile)[COUNT], real factor) {
#pragma unroll
  for (int e = 0; e < COUNT; e++) tile[e] = rounded_product(tile[e], factor);
}

template <class Formula, class real, int COUNT, bool PLAIN>
GL_INLINE void load_probabilities(const gl_plan &plan, Span<COUNT, PLAIN> span,
                                  const Statistics<Formula, real> &statistics,
                                  real (*tiles)[COUNT]) {
  load_tiles<Formula::INPUTS>(plan, plan.inputs, span, tiles);
#pragma unroll
  for (int i = 0; i < Formula::SOFTMAXES; i++) {
    exponentiate(tiles[i], statistics.largest[i]);
    scale_tile(tiles[i], statistics.inverse[i]);
  }
}

template <class Formula, class real, int COUNT>
GL_INLINE void accumulate(const gl_plan &plan, const real (*tiles)[COUNT], unsigned inside,
                          real *sums) {
#pragma unroll
  for (int i = 0; i < Formula::SUMS; i++) sums[i] = 0;
  const Parameters<real> parameters(plan);
  real x[Formula::INPUTS];
  if (inside == WHOLE<COUNT>) {
#pragma unroll
    for (int e = 0; e < COUNT; e++) {
      element_of<Formula::INPUTS>(tiles, e, x);
      Formula::template accumulate<real>(x, parameters.at, sums);
    }
    return;
  }
  inside = opaque((int)inside);
#pragma unroll
  for (int e = 0; e < COUNT; e++) {
    element_of<Formula::INPUTS>(tiles, e, x);
    if (has_bit(inside, e))
      Formula::template accumulate<real>(x, parameters.at, sums);
  }
}

template <bool PLAIN>
GL_INLINE double load_per_row(const gl_plan &plan, const gl_operand &operand, gl_row row) {
  return gl_load(operand.data, operand.dtype, offset_of<PLAIN>(plan, operand, row));
}

template <bool PLAIN>
GL_INLINE bool is_kept(const gl_plan &plan, gl_row row) {
  return plan.mask.dtype == GPULOSS_ABSENT || load_per_row<PLAIN>(plan, plan.mask, row) != 0;
}

/* A dropped row is an empty span: it is not read, but its threads still meet the barriers. */
template <int COUNT, bool PLAIN>
GL_INLINE Span<COUNT, PLAIN> span_if(bool kept, const gl_plan &plan, gl_row row, int64_t chunk) {
  auto span = span_of<COUNT, PLAIN>(plan, row, chunk);
  if (!kept) span.inside = 0;
  return span;
}

template <class Formula, class real, int COUNT>
GL_INLINE void measure_resident_row(const gl_plan &plan, real (*tiles)[COUNT], unsigned inside,
                                    Statistics<Formula, real> &statistics,
                                    Exchange<Formula, real> &exchange) {
  const int team_log2 = plan.launch.team_log2;
  real totals[Formula::INPUTS];
  combine_team<LARGEST, Formula::SOFTMAXES>(statistics.largest, team_log2, exchange.largest);
#pragma unroll
  for (int i = 0; i < Formula::SOFTMAXES; i++)
    totals[i] = exponentiate(tiles[i], statistics.largest[i]);
  combine_team<ADD, Formula::SOFTMAXES>(totals, team_log2, exchange.totals);
#pragma unroll
  for (int i = 0; i < Formula::SOFTMAXES; i++) {
    statistics.inverse[i] = softmax_inverse(totals[i]);
    scale_tile(tiles[i], statistics.inverse[i]);
  }
  accumulate<Formula>(plan, tiles, inside, statistics.sums);
  combine_team<ADD, Formula::SUMS>(statistics.sums, team_log2, exchange.sums);
}

/* What exponentials are taken against: never -inf, since tiles of nothing but -inf must add 0. */
template <class real>
GL_INLINE real reference_of(real largest) {
  return largest == -INFINITY ? 0 : largest;
}

template <bool PLAIN, class Formula, class real>
GL_INLINE void measure_streamed_softmaxes(const gl_plan &plan, gl_row row, bool kept,
                                          Statistics<Formula, real> &statistics,
                                          Exchange<Formula, real> &exchange) {
  real tiles[Formula::INPUTS][ROW_TILE<real>], own_largest[Formula::INPUTS], totals[Formula::INPUTS];
  double running[Formula::INPUTS];
#pragma unroll
  for (int i = 0; i < Formula::SOFTMAXES; i++) own_largest[i] = -INFINITY, running[i] = 0;
  for (int64_t chunk = 0; chunk < plan.launch.chunks; chunk++) {
    const auto span = span_if<ROW_TILE<real>, PLAIN>(kept, plan, row, chunk);
    load_tiles<Formula::INPUTS>(plan, plan.inputs, span, tiles);
#pragma unroll
    for (int i = 0; i < Formula::SOFTMAXES; i++) {
      const real largest = fmax(own_largest[i], largest_inside(tiles[i], span.inside));
      const real reference = reference_of(largest);
      running[i] = running[i] * (double)softmax_exp(own_largest[i] - reference) +
                   (double)exponentiate(tiles[i], reference);
      own_largest[i] = largest;
    }
  }
#pragma unroll
  for (int i = 0; i < Formula::SOFTMAXES; i++) statistics.largest[i] = own_largest[i];
  combine_team<LARGEST, Formula::SOFTMAXES>(statistics.largest, plan.launch.team_log2,
                                            exchange.largest);
#pragma unroll
  for (int i = 0; i < Formula::SOFTMAXES; i++)
    totals[i] = (real)running[i] * softmax_exp(own_largest[i] - statistics.largest[i]);
  combine_team<ADD, Formula::SOFTMAXES>(totals, plan.launch.team_log2, exchange.totals);
#pragma unroll
  for (int i = 0; i < Formula::SOFTMAXES; i++) statistics.inverse[i] = softmax_inverse(totals[i]);
}

template <bool PLAIN, class Formula, class real>
GL_INLINE void measure_streamed_row(const gl_plan &plan, gl_row row, bool kept,
                                    Statistics<Formula, real> &statistics,
                                    Exchange<Formula, real> &exchange) {
  measure_streamed_softmaxes<PLAIN>(plan, row, kept, statistics, exchange);
  double running[Formula::SUMS] = {};
  /* Backwards, because the row's end is the part most likely to be in the cache still. */
  for (int64_t chunk = plan.launch.chunks - 1; chunk >= 0; chunk--) {
    const auto span = span_if<ROW_TILE<real>, PLAIN>(kept, plan, row, chunk);
    real tiles[Formula::INPUTS][ROW_TILE<real>], sums[Formula::SUMS];
    load_probabilities(plan, span, statistics, tiles);
    accumulate<Formula>(plan, tiles, span.inside, sums);
#pragma unroll
    for (int i = 0; i < Formula::SUMS; i++) running[i] += (double)sums[i];
  }
#pragma unroll
  for (int i = 0; i < Formula::SUMS; i++) statistics.sums[i] = (real)running[i];
  combine_team<ADD, Formula::SUMS>(statistics.sums, plan.launch.team_log2, exchange.sums);
}

struct Total {
  double sum, kept;
};

template <bool PLAIN, class Formula, class real>
GL_INLINE void record_row(const gl_plan &plan, int64_t index, bool kept,
                          Statistics<Formula, real> &statistics, Total &total) {
  if (team_lane(plan) != 0 || index >= plan.rows) return;
  const double term =
      kept ? (double)Formula::template term<real>(statistics.sums, Parameters<real>(plan).at) : 0;
  total.sum += term;
  total.kept += kept;
  if (plan.reduction == GPULOSS_NONE)
    gl_store(plan.output.data, plan.output.dtype,
             offset_of<PLAIN>(plan, plan.output, row_at<PLAIN>(plan, index)), term);
  if (!plan.row_statistics) return;
#pragma unroll
  for (int i = 0; i < statistics.COUNT; i++)
    ((real *)plan.row_statistics)[index * statistics.COUNT + i] = kept ? statistics.at(i) : 0;
}

/* A block takes as many rows at a time as it has teams. All its threads loop alike, so that they
 * meet every barrier; a team past the last row idles. */
GL_INLINE int64_t first_row_of_block(const gl_plan &plan) {
  return (int64_t)blockIdx.x * (blockDim.x >> plan.launch.team_log2);
}
GL_INLINE int team_in_block(const gl_plan &plan) { return (int)threadIdx.x >> plan.launch.team_log2; }

template <bool PLAIN>
GL_INLINE bool exists_and_is_kept(const gl_plan &plan, int64_t index) {
  return index < plan.rows && is_kept<PLAIN>(plan, row_at<PLAIN>(plan, index));
}

/* Registers hold one row. The PLAIN kernel copies the next into shared memory meanwhile, or the
 * memory would idle while the team computes. */
template <class Formula, class real, bool PLAIN>
static __global__ __launch_bounds__(GL_MAX_TEAM) void rowwise_resident(
    const __grid_constant__ gl_plan plan, gl_sum_slot *slot) {
  __shared__ Exchange<Formula, real> exchange;
  Total total = {0, 0};
  const int64_t step = team_count(plan);
  int64_t index = team_index(plan);
  bool kept = exists_and_is_kept<PLAIN>(plan, index);
  auto span = span_of<ROW_TILE<real>, PLAIN>(plan, row_at<PLAIN>(plan, index), 0);
  if constexpr (PLAIN) {
    if (kept) stage_tiles<Formula::INPUTS>(plan, span);
  }
  for (int64_t first = first_row_of_block(plan); first < plan.rows; first += step, index += step) {
    const bool next_kept = exists_and_is_kept<PLAIN>(plan, index + step);
    Statistics<Formula, real> statistics;
    real tiles[Formula::INPUTS][ROW_TILE<real>];
    if constexpr (PLAIN) {
      load_staged_tiles<Formula::INPUTS>(plan, tiles);
    } else {
      load_tiles<Formula::INPUTS>(
          plan, plan.inputs, span_if<ROW_TILE<real>, PLAIN>(kept, plan, row_at<PLAIN>(plan, index), 0), tiles);
    }
#pragma unroll
    for (int i = 0; i < Formula::SOFTMAXES; i++)
      statistics.largest[i] = largest_inside(tiles[i], span.inside);
    if constexpr (PLAIN) {
      span.row = row_at<PLAIN>(plan, index + step);
      if (next_kept) stage_tiles<Formula::INPUTS>(plan, span);
    }
    measure_resident_row(plan, tiles, span.inside, statistics, exchange);
    record_row<PLAIN>(plan, index, kept, statistics, total);
    kept = next_kept;
  }
  if (plan.reduction != GPULOSS_NONE) finish_sum(plan, slot, total.sum, total.kept);
}

template <class Formula, class real, bool PLAIN>
static __global__ __launch_bounds__(GL_MAX_TEAM) void rowwise_streamed(
    const __grid_constant__ gl_plan plan, gl_sum_slot *slot) {
  __shared__ Exchange<Formula, real> exchange;
  Total total = {0, 0};
  for (int64_t first = first_row_of_block(plan); first < plan.rows; first += team_count(plan)) {
    const int64_t index = first + team_in_block(plan);
    const bool kept = exists_and_is_kept<PLAIN>(plan, index);
    Statistics<Formula, real> statistics;
    measure_streamed_row<PLAIN>(plan, row_at<PLAIN>(plan, index), kept, statistics, exchange);
    record_row<PLAIN>(plan, index, kept, statistics, total);
  }
  if (plan.reduction != GPULOSS_NONE) finish_sum(plan, slot, total.sum, total.kept);
}

template <class Formula, class real, bool PLAIN>
static __global__ __launch_bounds__(GL_BLOCK, PLAIN ? 3 : 2) void rowwise_backward(
    const __grid_constant__ gl_plan plan) {
  const Parameters<real> parameters(plan);
  const bool reduced = plan.reduction != GPULOSS_NONE;
  const real reduced_upstream = reduced ? (real)gl_reduced_upstream(&plan) : 0;
  FOR_EACH_UNIT(PLAIN, plan, index) {
    const auto unit = unit_at<PLAIN>(plan, index);
    const gl_row row = row_at<PLAIN>(plan, unit.row);
    const bool kept = is_kept<PLAIN>(plan, row);
    const real upstream = reduced ? reduced_upstream : (real)load_per_row<PLAIN>(plan, plan.output, row);
    Statistics<Formula, real> statistics;
#pragma unroll
    for (int i = 0; i < statistics.COUNT; i++)
      statistics.at(i) = __ldg((const real *)plan.row_statistics + (int64_t)unit.row * statistics.COUNT + i);
    real tiles[Formula::INPUTS][TILE<real>];
    load_probabilities(plan, span_if<TILE<real>, PLAIN>(kept, plan, row, unit.chunk), statistics, tiles);
#pragma unroll
    for (int input = 0; input < Formula::INPUTS; input++) {
      if (plan.gradients[input].dtype == GPULOSS_ABSENT) continue;
      real gradient[TILE<real>], x[Formula::INPUTS];
#pragma unroll
      for (int e = 0; e < TILE<real>; e++) {
        element_of<Formula::INPUTS>(tiles, e, x);
        const real slope = Formula::template derivative<real>(input, x, parameters.at,
                                                              statistics.sums);
        gradient[e] = upstream * slope;
      }
      fill_except(gradient, kept ? WHOLE<TILE<real>> : 0, (real)0);
      store_tile(plan, plan.gradients[input], span_of<TILE<real>, PLAIN>(plan, row, unit.chunk), gradient);
    }
  }
}

struct Kernels {
  gl_variants resident, streamed, backward;
};

#define KERNELS(name, ...)                                                                 \
  {GL_VARIANTS(rowwise_resident, name##_formula), GL_VARIANTS(rowwise_streamed, name##_formula), \
   GL_VARIANTS(rowwise_backward, name##_formula)},
static const Kernels kernels[] = {GL_ROWWISE_LOSSES(KERNELS)};

gpuloss_status gl_cuda_rowwise(gl_plan *plan, bool backward, const gl_context *context) {
  const Kernels *choice = &kernels[plan->formula];
  gl_gpu gpu;
  gl_sum_slot *slot = nullptr;
  GL_TRY(gl_current_gpu(context, &gpu));
  if (backward) {
    gl_launch_by_chunk(plan, true, gpu.multiprocessors);
    return gl_launch_plan(&choice->backward, plan, slot, 0, context);
  }
  gl_launch_by_row(plan, gpu.multiprocessors);
  GL_TRY(gl_find_sum_slot(plan, gpu, context, &slot));
  if (plan->launch.chunks > 1) return gl_launch_plan(&choice->streamed, plan, slot, 0, context);
  size_t staging_bytes = 0;
  GL_TRY(plan_staging(choice->resident.plain, gpu, context, plan, &staging_bytes));
  return gl_launch_plan(&choice->resident, plan, slot, staging_bytes, context);
}
