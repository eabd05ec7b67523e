/* FastAP's epilogue. A block takes one anchor's scores.
 *
 * A first sweep splits each pair's weight between the two bins next to its distance, in a histogram
 * in shared memory. One warp turns that into the term, and into a slope for each bin. A second
 * sweep finds each pair's bin again, and writes that slope over its score. */
#include <algorithm>

#include "cuda/products/pair_rows.cuh"
#include "formulas/prelude.h"

template <class real>
struct Formula {
#include "formulas/histograms.h"
};

/* Sums weights in fixed point. Integer sums do not depend on their order, so the bits repeat. The
 * unit is as fine as a distance's own rounding. Each lane has its own copy of the words where they
 * fit, so that a warp's atomics never meet. With more bins, lanes share a copy, but the pairs
 * spread over more entries. */
template <class real>
struct Histogram {
  static constexpr bool WIDE = sizeof(real) == sizeof(double);
  using Word = std::conditional_t<WIDE, unsigned long long, unsigned>;
  static constexpr Word ONE = (Word)1 << (WIDE ? 51 : 22);

  int entries, copies;
  double *table;
  Word *words;       /* [entry][copy] */
  unsigned *carries; /* out of any copy of an entry */

  static __host__ __device__ int bytes(int entries, int copies) {
    return entries * (int)(sizeof(double) + copies * sizeof(Word) + sizeof(unsigned));
  }

  __device__ Histogram(double *memory, int entries, int copies)
      : entries(entries),
        copies(copies),
        table(memory),
        words((Word *)(memory + entries)),
        carries((unsigned *)(words + entries * copies)) {}

  __device__ __forceinline__ void clear() const {
    for (int i = threadIdx.x; i < entries * copies; i += blockDim.x) words[i] = 0;
    for (int i = threadIdx.x; i < entries; i += blockDim.x) carries[i] = 0;
  }

  /* Adding 2 leaves the weight in the low bits. */
  GL_INLINE Word in_units(real weight) {
    const real numbers[] = {weight + 2, 2};
    Word bits[2];
    memcpy(bits, numbers, sizeof bits);
    return bits[0] - bits[1];
  }

  template <int COUNT>
  __device__ __forceinline__ void add(const int (&entry)[COUNT], const real (&upper)[COUNT]) const {
    Word *own = words + (threadIdx.x & (copies - 1));
    Word added[2 * COUNT], before[2 * COUNT], fullest = 0;
#pragma unroll
    for (int i = 0; i < 2 * COUNT; i++) {
      added[i] = i % 2 ? in_units(upper[i / 2]) : ONE - in_units(upper[i / 2]);
      before[i] = atomicAdd(own + entry[i / 2] * copies + i % 2 * 2 * copies, added[i]);
      fullest = max(fullest, before[i]);
    }
    if (fullest <= ~ONE) return;
#pragma unroll
    for (int i = 0; i < 2 * COUNT; i++) {
      if (before[i] > ~added[i]) atomicAdd(carries + entry[i / 2] + i % 2 * 2, 1u);
    }
  }

  __device__ __forceinline__ void fill_table(bool poisoned) const {
    for (int entry = threadIdx.x; entry < entries; entry += blockDim.x) {
      double sum = carries[entry] * (WIDE ? 0x1p64 : 0x1p32);
      /* Each starts at another copy, and so in another bank. */
      for (int i = 0; i < copies; i++)
        sum += (double)words[entry * copies + ((entry + i) & (copies - 1))];
      table[entry] = poisoned ? (double)NAN : sum / (double)ONE;
    }
  }
};

/* Where a packet's pairs fall. A column that is no pair goes to two cells past the table's. */
template <class real>
struct Located {
  static constexpr int WIDTH = Scores<real>::WIDTH;
  int entry[WIDTH];
  real upper[WIDTH];
};

static __host__ __device__ int entries_for(int bins) { return 2 * (bins + 4); }

template <class real>
struct Ranking : ScoreRow<real> {
  using ScoreRow<real>::WIDTH;
  real squared_length, by_score;

  __device__ Ranking(const gl_pairs &pairs, const gl_rows &rows)
      : ScoreRow<real>(pairs, rows),
        squared_length(((const real *)pairs.sides[GL_LEFT].squared_lengths)[this->anchor.index]),
        by_score((real)(-2 * gl_score_unit(&pairs))) {}

  template <class Kinds>
  __device__ __forceinline__ Located<real> locate(int first, const Group<real, WIDTH> &scores,
                                                  Kinds relations) const {
    const gl_pairs &pairs = this->pairs;
    Group<real, WIDTH> others;
    if (Kinds::MIXED)
      others = load_group<WIDTH>((const real *)pairs.sides[GL_RIGHT].squared_lengths + first);
    Located<real> found;
#pragma unroll
    for (int i = 0; i < WIDTH; i++) {
      const real lengths = squared_length + (Kinds::MIXED ? others.at[i] : 1);
      found.entry[i] = Formula<real>::histogram_locate(fma(by_score, scores.at[i], lengths),
                                                       relations[i] == GL_POSITIVE, pairs.bins,
                                                       pairs.centers, &found.upper[i]);
      if (relations[i] == GL_NO_PAIR) found.entry[i] = 2 * (pairs.bins + 2), found.upper[i] = 0;
    }
    return found;
  }
};

/* The sum over the lanes below this one, or those above. */
template <bool BELOW, class Sums>
GL_INLINE Sums sum_of_other_lanes(Sums sums) {
  const int lanes_beyond = BELOW ? threadIdx.x : WARP - 1 - threadIdx.x;
  const auto from = [&](double value, int distance) {
    const double other =
        BELOW ? __shfl_up_sync(~0u, value, distance) : __shfl_down_sync(~0u, value, distance);
    return distance <= lanes_beyond ? other : 0;
  };
  sums = {from(sums.all, 1), from(sums.positives, 1)};
#pragma unroll
  for (int distance = 1; distance < WARP; distance *= 2)
    sums = {sums.all + from(sums.all, distance), sums.positives + from(sums.positives, distance)};
  return sums;
}

/* The first warp turns the table into the anchor's term and the slopes. Each lane has a range. */
template <class real>
GL_INLINE void score_table(const gl_pairs &pairs, const gl_anchor &anchor, double *table,
                           real *slopes) {
  using F = Formula<real>;
  const int bins = pairs.bins, centers = pairs.centers, cells = bins / WARP + 1;
  const int first = centers + (int)threadIdx.x * cells;
  const typename F::histogram_range range = {table, first, min(first + cells, bins + 1), centers};
  const auto weights = F::histogram_weights(range), below = sum_of_other_lanes<true>(weights);
  double totals[] = {0, weights.positives};
  const auto by = F::histogram_ascend(range, below, &totals[0]);
  combine_lanes<ADD, 2>(totals, WARP_LOG2);
  const double area = totals[0], mass = totals[1] + F::histogram_eps(centers);
  if (threadIdx.x == 0)
    gl_record_anchor(&pairs, &anchor, F::histogram_term(area, mass),
                     F::histogram_counts(area, mass), 0, 0);
  if (!pairs.wants_gradient) return;
  F::histogram_descend(range, below, sum_of_other_lanes<false>(by), centers ? area / mass : 0);
  __syncwarp(); /* a slope needs the next lane's cell */
  const double scale = F::histogram_slope_scale(area, mass, bins, anchor.upstream);
  for (int entry = threadIdx.x; entry < entries_for(bins); entry += WARP)
    slopes[entry] =
        entry < 2 * bins + 2 ? F::histogram_slope(table, entry, bins, centers, scale) : 0;
}

template <class real>
static __global__ void __launch_bounds__(GL_MAX_TEAM, 2)
    histogram_rows(const __grid_constant__ gl_pairs pairs, const __grid_constant__ gl_rows rows,
                   int copies) {
  extern __shared__ double memory[];
  using Packet = typename Scores<real>::Packet;
  const Ranking<real> row(pairs, rows);
  if (row.anchor.kept) {
    const Histogram<real> histogram(memory, entries_for(pairs.bins), copies);
    histogram.clear();
    __syncthreads(); /* the words are zero before any is added to */
    real weights = 0;
    row.template sweep<Sweep::FORWARDS>([&](int first, const Packet &scores, auto relations) {
      const Located<real> found = row.locate(first, scores, relations);
      histogram.add(found.entry, found.upper);
      for (const real upper : found.upper) weights += upper;
    });
    /* An integer cannot carry a NaN. The barrier also completes the words. */
    histogram.fill_table(__syncthreads_or(isnan(weights)));
    __syncthreads(); /* the table is complete, and the slopes may replace the words */
    real *slopes = (real *)histogram.words;
    if (threadIdx.x < WARP) score_table(pairs, row.anchor, histogram.table, slopes);
    if (pairs.wants_gradient) {
      __syncthreads(); /* the slopes are written before they are looked up */
      row.template sweep<Sweep::BACKWARDS>([&](int first, const Packet &scores, auto relations) {
        const Located<real> found = row.locate(first, scores, relations);
        Packet gradient;
#pragma unroll
        for (int i = 0; i < row.WIDTH; i++) gradient.at[i] = slopes[found.entry[i]];
        row.write_gradient(first, gradient);
      });
    }
  } else {
    if (threadIdx.x == 0) gl_record_anchor(&pairs, &row.anchor, 0, 0, 0, 0);
    if (pairs.wants_gradient) row.write_zeros();
  }
  leave_strip(pairs, rows);
}

template <class real>
static gpuloss_status launch(const gl_pairs *pairs, gl_rows rows, const gl_context *context) {
  const int entries = entries_for(pairs->bins);
  int copies = WARP;
  while (Histogram<real>::bytes(entries, copies) > GL_GRANTED_SHARED_BYTES) copies /= 2;
  /* Enough to clear and add up the words in a few steps. */
  const int threads = std::max(threads_per_anchor(pairs), entries > 2 * WARP ? (int)GL_BLOCK : 0);
  void *arguments[] = {(void *)pairs, &rows, &copies};
  return gl_launch_kernel((const void *)histogram_rows<real>, (unsigned)rows.count, threads,
                          arguments, Histogram<real>::bytes(entries, copies), context);
}

gpuloss_status gl_cuda_histograms(const gl_pairs *pairs, gl_rows rows, const gl_context *context) {
  const bool wide = pairs->strip_dtype == GPULOSS_FLOAT64;
  return (wide ? launch<double> : launch<float>)(pairs, rows, context);
}
