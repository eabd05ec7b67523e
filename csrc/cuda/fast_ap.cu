/* FastAP's row function. */
#include "cuda/pair_rows.cuh"
#include "losses/prelude.h"

template <class real>
struct Formula {
#include "losses/fast_ap.h"
};

enum { SHARED_BYTES = 46 * 1024 }; /* a GPU grants this much without being asked */

/* Sums weights in fixed point. Integer sums do not depend on their order, so the bits repeat, and
 * a float's weight is a whole number of these units wherever its position is past 1/2. Each lane
 * has its own copy of the words where they fit, so that a warp's atomics never meet. With more
 * bins, lanes share a copy, but the pairs spread over more entries. */
template <class real>
struct Histogram {
  static constexpr bool WIDE = sizeof(real) == sizeof(double);
  using Word = std::conditional_t<WIDE, unsigned long long, unsigned>;
  static constexpr Word ONE = (Word)1 << (WIDE ? 52 : 24);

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

  /* A pair at a negative entry adds nothing. */
  template <int COUNT>
  __device__ __forceinline__ void add(const int (&entry)[COUNT], const real (&upper)[COUNT]) const {
    Word *own = words + (threadIdx.x & (copies - 1));
    unsigned overflows = 0;
#pragma unroll
    for (int i = 0; i < COUNT; i++) {
      if (entry[i] < 0) continue;
      const Word above = (Word)(upper[i] * (real)ONE), below = ONE - above;
      overflows |= (atomicAdd(own + entry[i] * copies, below) > ~below) << 2 * i;
      overflows |= (atomicAdd(own + (entry[i] + 2) * copies, above) > ~above) << (2 * i + 1);
    }
    if (overflows == 0) return;
#pragma unroll
    for (int i = 0; i < 2 * COUNT; i++) {
      if (overflows >> i & 1) atomicAdd(carries + entry[i / 2] + i % 2 * 2, 1u);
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

/* Where a packet's pairs fall. The entry is negative for a column that is no pair. */
template <class real>
struct Located {
  static constexpr int WIDTH = Scores<real>::WIDTH;
  int entry[WIDTH];
  real upper[WIDTH];
};

template <class real>
struct Ranking : ScoreRow<real> {
  using ScoreRow<real>::WIDTH;
  real squared_length, by_score;

  __device__ Ranking(const gl_pairs &pairs, const gl_rows &rows)
      : ScoreRow<real>(pairs, rows),
        squared_length(((const real *)pairs.sides[GL_LEFT].squared_lengths)[this->anchor.index]),
        by_score((real)(-2 * gl_score_unit(&pairs))) {}

  __device__ __forceinline__ Located<real> locate(int first, const Group<real, WIDTH> &scores,
                                                  bool plain) const {
    const gl_pairs &pairs = this->pairs;
    Located<real> found;
    const auto locate_one = [&](int i, real other_squared_length, bool positive) {
      const real distance = fma(by_score, scores.at[i], squared_length + other_squared_length);
      found.entry[i] = Formula<real>::fast_ap_locate(distance, positive, pairs.bins, pairs.centers,
                                                     &found.upper[i]);
    };
    if (plain) {
#pragma unroll
      for (int i = 0; i < WIDTH; i++) locate_one(i, 1, false);
      return found;
    }
    const Relations relations = this->relate(first);
    const auto others =
        load_group<WIDTH>((const real *)pairs.sides[GL_RIGHT].squared_lengths + first);
#pragma unroll
    for (int i = 0; i < WIDTH; i++) {
      locate_one(i, others.at[i], relations[i] == GL_POSITIVE);
      if (relations[i] == GL_NO_PAIR) found.entry[i] = -1, found.upper[i] = 0;
    }
    return found;
  }
};

template <class real>
static __global__ void __launch_bounds__(GL_MAX_TEAM, 2)
    fast_ap_rows(const __grid_constant__ gl_pairs pairs, const __grid_constant__ gl_rows rows,
                 int copies) {
  extern __shared__ double memory[];
  using Packet = typename Scores<real>::Packet;
  const Ranking<real> row(pairs, rows);
  if (!row.anchor.kept) {
    if (threadIdx.x == 0) gl_record_anchor(&pairs, &row.anchor, 0, 0, 0, 0);
    if (pairs.wants_gradient) row.write_zeros();
    leave_strip(pairs, rows);
    return;
  }
  const Histogram<real> histogram(memory, 2 * (pairs.bins + 2), copies);
  histogram.clear();
  __syncthreads(); /* the words are zero before any is added to */
  real weights = 0;
  row.template sweep<false>([&](int first, const Packet &scores, bool plain) {
    const Located<real> found = row.locate(first, scores, plain);
    histogram.add(found.entry, found.upper);
    for (const real upper : found.upper) weights += upper;
  });
  /* An integer cannot carry a NaN. The barrier also completes the words. */
  histogram.fill_table(__syncthreads_or(isnan(weights)));
  __syncthreads(); /* the table is complete, and the slopes may replace the words */
  real *slopes = (real *)histogram.words;
  if (threadIdx.x == 0) {
    int counted;
    const double term =
        Formula<real>::fast_ap_term(histogram.table, pairs.bins, pairs.centers, row.anchor.upstream,
                                    pairs.wants_gradient ? slopes : nullptr, &counted);
    gl_record_anchor(&pairs, &row.anchor, term, counted, 0, 0);
  }
  if (pairs.wants_gradient) {
    __syncthreads(); /* the slopes are written before they are looked up */
    row.template sweep<true>([&](int first, const Packet &scores, bool plain) {
      const Located<real> found = row.locate(first, scores, plain);
      Packet gradient;
#pragma unroll
      for (int i = 0; i < row.WIDTH; i++)
        gradient.at[i] = found.entry[i] < 0 ? 0 : slopes[found.entry[i]];
      row.write_gradient(first, gradient);
    });
  }
  leave_strip(pairs, rows);
}

template <class real>
static gpuloss_status launch(const gl_pairs *pairs, gl_rows rows, const gl_context *context) {
  const int entries = 2 * (pairs->bins + 2);
  int copies = WARP;
  while (Histogram<real>::bytes(entries, copies) > SHARED_BYTES) copies /= 2;
  void *arguments[] = {(void *)pairs, &rows, &copies};
  return gl_launch_kernel((const void *)fast_ap_rows<real>, (unsigned)rows.count,
                          threads_per_anchor(pairs), arguments,
                          Histogram<real>::bytes(entries, copies), context);
}

gpuloss_status gl_cuda_fast_ap(const gl_pairs *pairs, gl_rows rows, const gl_context *context) {
  const bool wide = pairs->strip_dtype == GPULOSS_FLOAT64;
  return (wide ? launch<double> : launch<float>)(pairs, rows, context);
}
