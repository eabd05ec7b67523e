/* The rowwise engine. Forward gives each row to a team of threads, which keeps it in registers if
 * it fits and otherwise reads it twice. Backward needs only the row's saved statistics. */
#include "cuda/formulas.cuh"
#include "cuda/sums.cuh"
#include "cuda/tile.cuh"
#ifndef GL_PREFETCH_FROM
#define GL_PREFETCH_FROM 8
#endif
#ifndef GL_PREFETCH_EARLY
#define GL_PREFETCH_EARLY 0
#endif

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
  real largest[Formula::INPUTS][WARP], totals[Formula::INPUTS][WARP], sums[Formula::SUMS][WARP];
};

/* Never fused into a later subtraction, so that equal logits give equal probabilities. */
GL_INLINE float rounded_product(float a, float b) { return __fmul_rn(a, b); }
GL_INLINE double rounded_product(double a, double b) { return __dmul_rn(a, b); }

template <class real>
GL_INLINE real largest_inside(real *tile, unsigned inside) {
  fill_except(tile, inside, (real)-INFINITY);
  real largest = tile[0];
#pragma unroll
  for (int e = 1; e < TILE<real>; e++) largest = fmax(largest, tile[e]);
  return largest;
}

/* Replaces logits by exp(logit - largest) and returns their sum. */
template <class real>
GL_INLINE real exponentiate(real *tile, real largest) {
  real total = 0;
#pragma unroll
  for (int e = 0; e < TILE<real>; e++) total += tile[e] = softmax_exp(tile[e] - largest);
  return total;
}

template <class real>
GL_INLINE void scale_tile(real *tile, real factor) {
#pragma unroll
  for (int e = 0; e < TILE<real>; e++) tile[e] = rounded_product(tile[e], factor);
}

template <class Formula, class real, bool PLAIN>
GL_INLINE void load_probabilities(const gl_plan &plan, Span<PLAIN> span,
                                  const Statistics<Formula, real> &statistics,
                                  real (*tiles)[TILE<real>]) {
  load_tiles<Formula::INPUTS>(plan, plan.inputs, span, tiles);
#pragma unroll
  for (int i = 0; i < Formula::SOFTMAXES; i++) {
    exponentiate(tiles[i], statistics.largest[i]);
    scale_tile(tiles[i], statistics.inverse[i]);
  }
}

template <class Formula, class real>
GL_INLINE void accumulate(const gl_plan &plan, const real (*tiles)[TILE<real>], unsigned inside,
                          real *sums) {
#pragma unroll
  for (int i = 0; i < Formula::SUMS; i++) sums[i] = 0;
  real x[Formula::INPUTS];
  if (inside == WHOLE_TILE<real>) {
#pragma unroll
    for (int e = 0; e < TILE<real>; e++) {
      element_of<Formula::INPUTS>(tiles, e, x);
      Formula::template accumulate<real>(x, parameters_of<real>(plan), sums);
    }
    return;
  }
  inside = opaque((int)inside);
#pragma unroll
  for (int e = 0; e < TILE<real>; e++) {
    element_of<Formula::INPUTS>(tiles, e, x);
    if (has_bit(inside, e))
      Formula::template accumulate<real>(x, parameters_of<real>(plan), sums);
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
template <class real, bool PLAIN>
GL_INLINE Span<PLAIN> span_if(bool kept, const gl_plan &plan, gl_row row, int64_t chunk) {
  Span<PLAIN> span = span_of<real, PLAIN>(plan, row, chunk);
  if (!kept) span.inside = 0;
  return span;
}

/* Registers hold one row, so without this the memory would idle while the team computes. */
template <int INPUTS, bool PLAIN>
GL_INLINE void prefetch_row(const gl_plan &plan, int64_t index) {
  if (index >= plan.rows) return;
  const gl_row row = row_at<PLAIN>(plan, index);
  if (!is_kept<PLAIN>(plan, row)) return;
#pragma unroll
  for (int i = 0; i < INPUTS; i++) {
    const gl_operand &input = plan.inputs[i];
    if (input.column_stride != 1) continue;
    const char *start = (const char *)input.data + offset_of<PLAIN>(plan, input, row) * input.bytes;
    const int bytes = (int)plan.width * input.bytes;
#if __CUDA_ARCH__ >= 900 && !defined(GL_PORTABLE)
    const int head = (int)(-(uintptr_t)start & 15), aligned_bytes = (bytes - head) & ~15;
    if (team_lane(plan) == 0 && aligned_bytes > 0)
      asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(start + head),
                   "r"(aligned_bytes));
#else
    const int line = 64 * team_lane(plan); /* a tile is at most 64 bytes */
    if (line < bytes) asm volatile("prefetch.global.L2 [%0];" ::"l"(start + line));
#endif
  }
}

template <bool PLAIN, class Formula, class real>
GL_INLINE void measure_resident_row(const gl_plan &plan, int64_t index, gl_row row, bool kept,
                                    Statistics<Formula, real> &statistics,
                                    Exchange<Formula, real> &exchange) {
  const int team_log2 = plan.launch.team_log2;
  const Span<PLAIN> span = span_if<real, PLAIN>(kept, plan, row, 0);
  real tiles[Formula::INPUTS][TILE<real>], totals[Formula::INPUTS];
  if (team_log2 >= GL_PREFETCH_FROM && GL_PREFETCH_EARLY)
    prefetch_row<Formula::INPUTS, PLAIN>(plan, index + team_count(plan));
  load_tiles<Formula::INPUTS>(plan, plan.inputs, span, tiles);
  if (team_log2 >= GL_PREFETCH_FROM && !GL_PREFETCH_EARLY)
    prefetch_row<Formula::INPUTS, PLAIN>(plan, index + team_count(plan));
#pragma unroll
  for (int i = 0; i < Formula::SOFTMAXES; i++) statistics.largest[i] = largest_inside(tiles[i], span.inside);
  combine_team<LARGEST, Formula::SOFTMAXES>(statistics.largest, team_log2, exchange.largest);
#pragma unroll
  for (int i = 0; i < Formula::SOFTMAXES; i++)
    totals[i] = exponentiate(tiles[i], statistics.largest[i]);
  combine_team<ADD, Formula::SOFTMAXES>(totals, team_log2, exchange.totals);
#pragma unroll
  for (int i = 0; i < Formula::SOFTMAXES; i++) {
    statistics.inverse[i] = 1 / totals[i];
    scale_tile(tiles[i], statistics.inverse[i]);
  }
  accumulate<Formula>(plan, tiles, span.inside, statistics.sums);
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
  real tiles[Formula::INPUTS][TILE<real>], own_largest[Formula::INPUTS], totals[Formula::INPUTS];
  double running[Formula::INPUTS];
#pragma unroll
  for (int i = 0; i < Formula::SOFTMAXES; i++) own_largest[i] = -INFINITY, running[i] = 0;
  for (int64_t chunk = 0; chunk < plan.launch.chunks; chunk++) {
    const Span<PLAIN> span = span_if<real, PLAIN>(kept, plan, row, chunk);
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
  for (int i = 0; i < Formula::SOFTMAXES; i++) statistics.inverse[i] = 1 / totals[i];
}

template <bool PLAIN, class Formula, class real>
GL_INLINE void measure_streamed_row(const gl_plan &plan, gl_row row, bool kept,
                                    Statistics<Formula, real> &statistics,
                                    Exchange<Formula, real> &exchange) {
  measure_streamed_softmaxes<PLAIN>(plan, row, kept, statistics, exchange);
  double running[Formula::SUMS] = {};
  /* Backwards, because the row's end is the part most likely to be in the cache still. */
  for (int64_t chunk = plan.launch.chunks - 1; chunk >= 0; chunk--) {
    const Span<PLAIN> span = span_if<real, PLAIN>(kept, plan, row, chunk);
    real tiles[Formula::INPUTS][TILE<real>], sums[Formula::SUMS];
    load_probabilities(plan, span, statistics, tiles);
    accumulate<Formula>(plan, tiles, span.inside, sums);
#pragma unroll
    for (int i = 0; i < Formula::SUMS; i++) running[i] += (double)sums[i];
  }
#pragma unroll
  for (int i = 0; i < Formula::SUMS; i++) statistics.sums[i] = (real)running[i];
  combine_team<ADD, Formula::SUMS>(statistics.sums, plan.launch.team_log2, exchange.sums);
}

template <class Formula, class real, bool PLAIN, bool RESIDENT>
GL_INLINE void measure_rows(const gl_plan &plan, gl_sum_slot *slot) {
  static_assert(Formula::SOFTMAXES > 0, "a lone team-wide step would reuse its buffer too soon");
  __shared__ Exchange<Formula, real> exchange;
  double sum = 0;
  int64_t kept_count = 0;
  /* The block's first team decides when to stop, so that all threads meet every barrier. */
  const int team_in_block = (int)threadIdx.x >> plan.launch.team_log2;
  for (int64_t index = team_index(plan); index - team_in_block < plan.rows;
       index += team_count(plan)) {
    const gl_row row = row_at<PLAIN>(plan, index);
    const bool kept = index < plan.rows && is_kept<PLAIN>(plan, row);
    Statistics<Formula, real> statistics;
    if constexpr (RESIDENT) {
      measure_resident_row<PLAIN>(plan, index, row, kept, statistics, exchange);
    } else {
      measure_streamed_row<PLAIN>(plan, row, kept, statistics, exchange);
    }
    if (team_lane(plan) != 0 || index >= plan.rows) continue;
    const double term =
        kept ? (double)Formula::template term<real>(statistics.sums, parameters_of<real>(plan)) : 0;
    sum += term;
    kept_count += kept;
    if (plan.reduction == GPULOSS_NONE)
      gl_store(plan.output.data, plan.output.dtype, offset_of<PLAIN>(plan, plan.output, row), term);
    if (!plan.row_statistics) continue;
#pragma unroll
    for (int i = 0; i < statistics.COUNT; i++)
      ((real *)plan.row_statistics)[index * statistics.COUNT + i] = kept ? statistics.at(i) : 0;
  }
  if (plan.reduction != GPULOSS_NONE) finish_sum(plan, slot, sum, (double)kept_count);
}

template <class Formula, class real, bool PLAIN>
static __global__ __launch_bounds__(GL_MAX_TEAM) void rowwise_resident(
    const __grid_constant__ gl_plan plan, gl_sum_slot *slot) {
  measure_rows<Formula, real, PLAIN, true>(plan, slot);
}

template <class Formula, class real, bool PLAIN>
static __global__ __launch_bounds__(GL_MAX_TEAM) void rowwise_streamed(
    const __grid_constant__ gl_plan plan, gl_sum_slot *slot) {
  measure_rows<Formula, real, PLAIN, false>(plan, slot);
}

template <class Formula, class real, bool PLAIN>
static __global__ __launch_bounds__(GL_BLOCK, PLAIN ? GL_BACK_BLOCKS : 2) void rowwise_backward(
    const __grid_constant__ gl_plan plan) {
  const bool reduced = plan.reduction != GPULOSS_NONE;
  const real reduced_upstream = reduced ? (real)gl_reduced_upstream(&plan) : 0;
  const int64_t units = plan.rows * plan.launch.chunks;
  for (int64_t index = team_index(plan); index < units; index += team_count(plan)) {
    const Unit unit = unit_at(plan, index);
    const gl_row row = row_at<PLAIN>(plan, unit.row);
    const bool kept = is_kept<PLAIN>(plan, row);
    const real upstream = reduced ? reduced_upstream : (real)load_per_row<PLAIN>(plan, plan.output, row);
    Statistics<Formula, real> statistics;
#pragma unroll
    for (int i = 0; i < statistics.COUNT; i++)
      statistics.at(i) = __ldg((const real *)plan.row_statistics + unit.row * statistics.COUNT + i);
    real tiles[Formula::INPUTS][TILE<real>];
    load_probabilities(plan, span_if<real, PLAIN>(kept, plan, row, unit.chunk), statistics, tiles);
#pragma unroll
    for (int input = 0; input < Formula::INPUTS; input++) {
      if (plan.gradients[input].dtype == GPULOSS_ABSENT) continue;
      real gradient[TILE<real>], x[Formula::INPUTS];
#pragma unroll
      for (int e = 0; e < TILE<real>; e++) {
        element_of<Formula::INPUTS>(tiles, e, x);
        const real slope = Formula::template derivative<real>(input, x, parameters_of<real>(plan),
                                                              statistics.sums);
        gradient[e] = upstream * slope;
      }
      fill_except(gradient, kept ? WHOLE_TILE<real> : 0, (real)0);
      store_tile(plan, plan.gradients[input], span_of<real, PLAIN>(plan, row, unit.chunk), gradient);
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
    return gl_launch_plan(&choice->backward, plan, slot, context);
  }
  gl_launch_by_row(plan, gpu.multiprocessors);
  GL_TRY(gl_find_sum_slot(plan, gpu, context, &slot));
  return gl_launch_plan(plan->launch.chunks <= 1 ? &choice->resident : &choice->streamed, plan, slot,
                        context);
}
