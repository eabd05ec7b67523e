/* The epilogues that look for an anchor's hardest pairs. A block takes one anchor's scores.
 *
 * Multi-similarity takes three sweeps: for the hardest pair of each kind, for the sums, and for the
 * gradient. The batch-hard triplet takes one, or two if the products leave a doubt, and leaves the
 * rest to its two partners. */
#include <algorithm>

#include "cuda/products/contrastive.cuh"

template <class real>
struct Mining {
#include "formulas/mining.h"
};

template <class stored>
struct SimilarityRow : LogitRow<stored> {
  using Base = LogitRow<stored>;
  using Base::Base;
  using Base::WIDTH;
  using typename Base::Packet;
  using typename Base::real;
  using Formula = Mining<real>;
  typename Formula::pair_kind negatives, positives;

  __device__ __forceinline__ void open_kinds() {
    __shared__ real exchange[2][MOST_WARPS];
    real hardest[] = {-(real)INFINITY, -(real)INFINITY};
    real &negative = hardest[GL_NEGATIVE], &positive = hardest[GL_POSITIVE];
    this->template sweep<Sweep::FORWARDS>([&](int, const Packet &scores, auto relations) {
      const Packet similarities = this->logits_of(scores);
#pragma unroll
      for (int i = 0; i < WIDTH; i++) {
        if (relations[i] == GL_NEGATIVE) negative = fmax(negative, similarities.at[i]);
        if (relations[i] == GL_POSITIVE) positive = fmax(positive, -similarities.at[i]);
      }
    });
    combine_team<LARGEST, 2>(hardest, block_log2(), exchange);
    const gl_similarities &given = this->pairs.similarities;
    negatives =
        Formula::open_kind(given.beta, given.base, given.mines, given.epsilon, negative, positive);
    positives = Formula::open_kind(given.alpha, -given.base, given.mines, given.epsilon, positive,
                                   negative);
  }

  __device__ __forceinline__ real exponential(real similarity, gl_relation relation) const {
    if (relation == GL_NEGATIVE) return Formula::kind_exponential(&negatives, similarity);
    return relation == GL_POSITIVE ? Formula::kind_exponential(&positives, -similarity) : 0;
  }

  /* Returns the term. */
  __device__ __forceinline__ double close_kinds() {
    __shared__ real exchange[2][MOST_WARPS];
    real sums[] = {0, 0};
    this->template sweep<Sweep::BACKWARDS>([&](int, const Packet &scores, auto relations) {
      const Packet similarities = this->logits_of(scores);
#pragma unroll
      for (int i = 0; i < WIDTH; i++) {
        const real own = exponential(similarities.at[i], relations[i]);
        if (relations[i] == GL_NEGATIVE) sums[GL_NEGATIVE] += own;
        if (relations[i] == GL_POSITIVE) sums[GL_POSITIVE] += own;
      }
    });
    combine_team<ADD, 2>(sums, block_log2(), exchange);
    return Formula::close_kind(&negatives, sums[GL_NEGATIVE], this->anchor.upstream) +
           Formula::close_kind(&positives, sums[GL_POSITIVE], -this->anchor.upstream);
  }

  __device__ __forceinline__ void write_gradients() const {
    this->template sweep<Sweep::FORWARDS>([&](int first, const Packet &scores, auto relations) {
      Packet gradient = this->logits_of(scores);
#pragma unroll
      for (int i = 0; i < WIDTH; i++) {
        const real weight = relations[i] == GL_NEGATIVE   ? negatives.weight
                            : relations[i] == GL_POSITIVE ? positives.weight
                                                          : 0;
        gradient.at[i] = exponential(gradient.at[i], relations[i]) * weight;
      }
      this->write_gradient(first, gradient);
    });
  }
};

template <class stored>
static __global__ void __launch_bounds__(GL_MAX_TEAM, 2)
    similarity_rows(const __grid_constant__ gl_pairs pairs, const __grid_constant__ gl_rows rows) {
  SimilarityRow<stored> row(pairs, rows);
  double term = 0;
  if (row.anchor.kept) {
    row.open_kinds();
    term = row.close_kinds();
  }
  if (threadIdx.x == 0) gl_record_anchor(&pairs, &row.anchor, term, row.anchor.kept, 0, 0);
  if (pairs.wants_gradient && row.anchor.kept) row.write_gradients();
  if (pairs.wants_gradient && !row.anchor.kept) row.write_zeros();
  leave_strip(pairs, rows);
}

struct Choice {
  double hardness[2];
  int32_t columns[2];
};

/* Every thread gets the block's best candidates. A barrier must come between two calls. */
template <class Candidate>
GL_INLINE Choice choose_in_block(const Candidate (&own)[2]) {
  __shared__ double exchanges[2][2][MOST_WARPS];
  Choice best = {{own[0].hardness, own[1].hardness}};
  double lowest[2];
  combine_team<LARGEST, 2>(best.hardness, block_log2(), exchanges[0]);
#pragma unroll
  for (int i = 0; i < 2; i++) {
    const bool is_best = own[i].column >= 0 && own[i].hardness == best.hardness[i];
    lowest[i] = is_best ? -own[i].column : -(double)INFINITY;
  }
  combine_team<LARGEST, 2>(lowest, block_log2(), exchanges[1]);
#pragma unroll
  for (int i = 0; i < 2; i++) best.columns[i] = isinf(lowest[i]) ? -1 : (int32_t)-lowest[i];
  return best;
}

/* The squared distances, but for the anchor's own squared length. */
template <class real, class Packet>
GL_INLINE Packet farness_of(const LogitRow<real> &row, int first, const Packet &scores) {
  constexpr int WIDTH = Scores<real>::WIDTH;
  const real *lengths = (const real *)row.pairs.sides[GL_RIGHT].squared_lengths;
  Packet farness = load_group<WIDTH>(lengths + first);
  const Packet products = row.logits_of(scores);
#pragma unroll
  for (int i = 0; i < WIDTH; i++) farness.at[i] = fma(products.at[i], (real)-2, farness.at[i]);
  return farness;
}

/* Of one kind, by the rows themselves, among the columns whose hardness by the products is `least`
 * or more. A warp measures each together, and all its lanes return the same. */
template <class real>
GL_INLINE auto measure_contenders(const LogitRow<real> &row, int kind, double least) {
  constexpr int WIDTH = Scores<real>::WIDTH;
  auto best = Mining<double>::no_candidate();
  const int lane = threadIdx.x % WARP;
  for (int start = (threadIdx.x - lane) * WIDTH; start < row.columns; start += blockDim.x * WIDTH) {
    const int first = start + lane * WIDTH;
    unsigned contenders = 0;
    if (first < row.columns) {
      const auto scores = row.with_units(first, row.widen(row.load(row.scores + first)));
      const auto farness = farness_of(row, first, scores);
      const Relations relations = row.relate(first);
#pragma unroll
      for (int i = 0; i < WIDTH; i++) {
        const bool is_hard = gl_hardness(kind, farness.at[i]) >= least;
        contenders |= (is_hard && gl_is_of_kind(relations[i], kind)) << i;
      }
    }
#pragma unroll 1
    for (int i = 0; i < WIDTH; i++) {
      for (unsigned lanes = __ballot_sync(~0u, contenders >> i & 1); lanes; lanes &= lanes - 1) {
        const int column = start + (__ffs(lanes) - 1) * WIDTH + i;
        const double apart = measure_chords(row.pairs, row.anchor.index, column).apart;
        Mining<double>::offer(&best, gl_hardness(kind, gl_settled(&row.pairs, apart)), column);
      }
    }
  }
  return best;
}

/* Out of line, so that the usual sweep keeps its registers. */
template <class real>
static __device__ __noinline__ int32_t settle_doubt(const gl_pairs &pairs, const gl_rows &rows,
                                                    int kind, double least) {
  const auto own = measure_contenders(LogitRow<real>(pairs, rows), kind, least);
  const decltype(own) both[] = {own, own};
  return choose_in_block(both).columns[0];
}

template <class real>
static __global__ void __launch_bounds__(GL_MAX_TEAM, 2)
    hardest_rows(const __grid_constant__ gl_pairs pairs, const __grid_constant__ gl_rows rows) {
  using Formula = Mining<real>;
  using Packet = typename Scores<real>::Packet;
  const LogitRow<real> row(pairs, rows);
  typename Formula::candidate best[] = {Formula::no_candidate(), Formula::no_candidate()};
  if (row.anchor.kept) {
    row.template sweep<Sweep::FORWARDS>([&](int first, const Packet &scores, auto relations) {
      const Packet farness = farness_of(row, first, scores);
#pragma unroll
      for (int i = 0; i < Scores<real>::WIDTH; i++) {
        if (relations[i] == GL_POSITIVE)
          Formula::offer(&best[GL_FARTHEST_POSITIVE], farness.at[i], first + i);
        if (relations[i] == GL_NEGATIVE)
          Formula::offer(&best[GL_NEAREST_NEGATIVE], -farness.at[i], first + i);
      }
    });
  }
  Choice choice = choose_in_block(best);
  int32_t(&columns)[2] = choice.columns;
#pragma unroll
  for (int i = 0; i < 2; i++) {
    const double least =
        choice.hardness[i] - gl_products_doubt(&pairs, row.anchor.index, columns[i]);
    const real rival = best[i].column == columns[i] ? best[i].runner_up : best[i].hardness;
    if (__syncthreads_or(isfinite(least) && rival >= least))
      columns[i] = settle_doubt<real>(pairs, rows, i, least);
  }
  __shared__ double exchange[2][MOST_WARPS];
  double squares[2], count;
#pragma unroll
  for (int i = 0; i < 2; i++)
    squares[i] =
        columns[i] < 0
            ? 0
            : gl_sum_chords(&pairs, row.anchor.index, columns[i], threadIdx.x, blockDim.x).apart;
  combine_team<ADD, 2>(squares, block_log2(), exchange);
  if (threadIdx.x == 0) {
    const double term =
        gl_hardest_triplet(&pairs, &row.anchor, blockIdx.x, columns, squares, &count);
    gl_record_anchor(&pairs, &row.anchor, term, count, 0, 0);
  }
  leave_strip(pairs, rows);
}

gpuloss_status gl_cuda_mining(const gl_pairs *pairs, gl_rows rows, const gl_context *context) {
  const void *kernel = pairs->ranking == GL_SOFTMAX_OF_EACH_KIND
                           ? GL_FOR_STRIP(pairs, similarity_rows)
                       : pairs->strip_dtype == GPULOSS_FLOAT64 ? (const void *)hardest_rows<double>
                                                               : (const void *)hardest_rows<float>;
  /* One sweep needs nothing of the cache, and small blocks hide each other's last steps. */
  const int most = pairs->ranking == GL_HARDEST_PAIRS ? 4 * WARP : GL_MAX_TEAM;
  void *arguments[] = {(void *)pairs, &rows};
  return gl_launch_kernel(kernel, (unsigned)rows.count, std::min(threads_per_anchor(pairs), most),
                          arguments, 0, context);
}
