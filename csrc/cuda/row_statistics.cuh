/* How a team of threads finds one row's softmaxes and sums. */
#ifndef GL_CUDA_ROW_STATISTICS_CUH
#define GL_CUDA_ROW_STATISTICS_CUH

#include "cuda/rows.cuh"

template <class real>
constexpr int ROW_TILE = TILE<real, GL_ROW_TILE>;

template <class real>
struct Softmax {
  real largest, inverse;
};

template <class Formula, class real>
struct Statistics {
  real largest[Formula::INPUTS], inverse[Formula::INPUTS], sums[Formula::SUMS];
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
                                  const Softmax<real> *softmaxes, real (*tiles)[COUNT]) {
  load_tiles<Formula::INPUTS>(plan, plan.inputs, span, tiles);
#pragma unroll
  for (int i = 0; i < Formula::SOFTMAXES; i++) {
    exponentiate(tiles[i], softmaxes[i].largest);
    scale_tile(tiles[i], softmaxes[i].inverse);
  }
}

/* Sets the first NEEDED sums and zeroes the rest, whose arithmetic the compiler then drops. */
template <class Formula, int NEEDED, class real, int COUNT>
GL_INLINE void accumulate_first(const gl_plan &plan, const real (*tiles)[COUNT], unsigned inside,
                                real *sums) {
  const RowState<real> state = blank_state<real>(plan);
  real x[Formula::INPUTS], all[Formula::SUMS] = {};
#pragma unroll
  for (int e = 0; e < COUNT; e++) {
    element_of<Formula::INPUTS>(tiles, e, x);
    if (has_bit(inside, e)) Formula::template accumulate<real>(x, false, &state, all);
  }
#pragma unroll
  for (int i = 0; i < Formula::SUMS; i++) sums[i] = i < NEEDED ? all[i] : 0;
}

template <class Formula, class real, int COUNT>
GL_INLINE void accumulate(const gl_plan &plan, const real (*tiles)[COUNT], unsigned inside,
                          real *sums) {
  if (inside != WHOLE<COUNT>) {
    accumulate_first<Formula, Formula::SUMS>(plan, tiles, opaque(inside), sums);
  } else if (plan.row_statistics) {
    accumulate_first<Formula, Formula::SUMS>(plan, tiles, WHOLE<COUNT>, sums);
  } else {
    accumulate_first<Formula, Formula::TERM_SUMS>(plan, tiles, WHOLE<COUNT>, sums);
  }
}

/* Takes the team's largest logits, and leaves the sums on offer. */
template <class Formula, class real, int COUNT>
GL_INLINE void measure_resident_row(const gl_plan &plan, real (*tiles)[COUNT], unsigned inside,
                                    Statistics<Formula, real> &statistics,
                                    Exchange<Formula, real> &exchange) {
  const int team_log2 = plan.launch.team_log2;
  real totals[Formula::INPUTS];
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
  offer_to_team<ADD, Formula::SUMS>(statistics.sums, team_log2, exchange.sums);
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
  real tiles[Formula::INPUTS][ROW_TILE<real>], own_largest[Formula::INPUTS],
      totals[Formula::INPUTS];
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
  Softmax<real> softmaxes[Formula::INPUTS];
#pragma unroll
  for (int i = 0; i < Formula::SOFTMAXES; i++)
    softmaxes[i] = {statistics.largest[i], statistics.inverse[i]};
  double running[Formula::SUMS] = {};
  /* Backwards, because the row's end is the part most likely to be in the cache still. */
  for (int64_t chunk = plan.launch.chunks - 1; chunk >= 0; chunk--) {
    const auto span = span_if<ROW_TILE<real>, PLAIN>(kept, plan, row, chunk);
    real tiles[Formula::INPUTS][ROW_TILE<real>], sums[Formula::SUMS];
    load_probabilities<Formula>(plan, span, softmaxes, tiles);
    accumulate<Formula>(plan, tiles, span.inside, sums);
#pragma unroll
    for (int i = 0; i < Formula::SUMS; i++) running[i] += (double)sums[i];
  }
#pragma unroll
  for (int i = 0; i < Formula::SUMS; i++) statistics.sums[i] = (real)running[i];
  combine_team<ADD, Formula::SUMS>(statistics.sums, plan.launch.team_log2, exchange.sums);
}

#endif
