/* The epilogues of SigLIP, and of the losses with a softmax. A block takes one anchor's scores.
 *
 * SigLIP's pairs are independent, so one sweep sums their terms and writes their gradient. A
 * softmax takes three: the first finds the rivals' peak and sum, the second adds the positives'
 * shares, and the third writes the gradient, going backwards to meet what is still in the cache. */
#include "cuda/products/contrastive.cuh"

template <class stored>
static __global__ void __launch_bounds__(GL_MAX_TEAM, 2)
    sigmoid_rows(const __grid_constant__ gl_pairs pairs, const __grid_constant__ gl_rows rows) {
  using real = typename Scores<stored>::real;
  using Packet = typename Scores<stored>::Packet;
  __shared__ double exchange[3][MOST_WARPS];
  LogitRow<stored> row(pairs, rows);
  const real bias = (real)row.anchor.bias, upstream = (real)row.anchor.upstream;
  real term = 0, by_bias = 0;
  if (row.anchor.kept) {
    row.template sweep<Sweep::FORWARDS>([&](int first, const Packet &scores, auto relations) {
      Packet gradient;
      real shares = 0, slopes = 0;
#pragma unroll
      for (int i = 0; i < row.WIDTH; i++) {
        real slope;
        const real share = Contrastive<real>::sigmoid_share(fma(scores.at[i], row.scale, bias),
                                                            relations[i] == GL_POSITIVE, &slope);
        const bool paired = relations[i] != GL_NO_PAIR;
        shares += paired ? share : 0;
        slopes += gradient.at[i] = paired ? slope * upstream : 0;
      }
      term += shares;
      by_bias += slopes;
      if (pairs.wants_gradient) row.write(first, scores, gradient);
    });
  } else if (pairs.wants_gradient) {
    row.write_zeros();
  }
  double sums[] = {term, row.by_score, by_bias};
  combine_team<ADD, 3>(sums, block_log2(), exchange);
  if (threadIdx.x == 0)
    gl_record_anchor(&pairs, &row.anchor, sums[0], row.anchor.kept, sums[1], sums[2]);
  leave_strip(pairs, rows);
}

/* The first warp calls it. It leaves the logit's slope in the anchor's partner. */
GL_INLINE double logit_with_margin(const gl_pairs &pairs, int row, int column) {
  double slope;
  const double cosine =
      gl_cosine_with_margin(&pairs, row, column, measure_chords(pairs, row, column), &slope);
  if (threadIdx.x == 0) pairs.partners.pulls[blockIdx.x] = slope;
  return pairs.scale * cosine;
}

/* With a MARGIN the one positive is a partner, or is left to another shard. */
template <class stored, bool MARGIN>
struct SoftmaxRow : LogitRow<stored> {
  using Base = LogitRow<stored>;
  using Base::anchor;
  using Base::Base;
  using Base::pairs;
  using Base::WIDTH;
  using typename Base::Packet;
  using typename Base::real;
  using Formula = Contrastive<real>;
  /* As it starts, it gives every pair a gradient of 0. */
  typename Formula::anchor_softmax softmax = {
      pairs.ranking == GL_SOFTMAX_OF_ALL, (real)INFINITY, 0, 0, 0, 0};

  __device__ __forceinline__ void sum_rivals() {
    __shared__ real peaks[1][MOST_WARPS], sums[1][MOST_WARPS];
    const gl_relation last_rival = softmax.holds_positives ? GL_POSITIVE : GL_NEGATIVE;
    RunningSoftmax<real> own;
    this->template sweep<Sweep::FORWARDS>([&](int, const Packet &scores, auto relations) {
      Packet logits = this->logits_of(scores);
#pragma unroll
      for (int i = 0; i < WIDTH; i++) {
        if (relations.MIXED && relations[i] > last_rival) logits.at[i] = -(real)INFINITY;
      }
      own.add(logits.at);
    });
    softmax.peak = own.peak;
    combine_team<LARGEST, 1>(&softmax.peak, block_log2(), peaks);
    softmax.sum = own.sum * softmax_exp(own.peak - softmax.peak, (real)1);
    combine_team<ADD, 1>(&softmax.sum, block_log2(), sums);
    softmax.log_sum = log(softmax.sum);
  }

  /* Without labels there is one, which each thread reads before the sweeps. */
  __device__ __forceinline__ real lone_positive() const {
    if (MARGIN ? pairs.shard : pairs.labelled) return 0;
    if (MARGIN) {
      __shared__ real shared;
      if (threadIdx.x < WARP) {
        const real own = (real)logit_with_margin(pairs, anchor.index, anchor.special);
        if (threadIdx.x == 0) shared = own;
      }
      __syncthreads();
      return shared;
    }
    real score = (real)this->scores[anchor.special];
    if (has_units<stored>(pairs))
      score = unmagnified(score, this->row_unit, pairs.sides[GL_RIGHT].units[anchor.special]);
    return rounded_product(score, this->scale);
  }

  /* Returns the term. */
  __device__ __forceinline__ double sum_positives(real lone, double *count) {
    __shared__ double exchange[3][MOST_WARPS];
    if (MARGIN && pairs.shard) return Formula::negatives_term(&softmax, anchor.upstream, count);
    real positives = 0, shares = 0, slopes = 0;
    const auto add = [&](real logit, bool positive) {
      real slope;
      const real share = Formula::positive_share(&softmax, logit, &slope);
      if (positive) positives++, shares += share, slopes += slope;
    };
    if (pairs.labelled) {
      this->template sweep<Sweep::MIXED_ONLY>([&](int, const Packet &scores, auto relations) {
        const Packet logits = this->logits_of(scores);
#pragma unroll
        for (int i = 0; i < WIDTH; i++) add(logits.at[i], relations[i] == GL_POSITIVE);
      });
    } else {
      add(lone, true);
      if (MARGIN && threadIdx.x == 0) {
        const double pull = pairs.partners.pulls[blockIdx.x] * anchor.upstream * slopes;
        gl_record_partner(&pairs, blockIdx.x, anchor.special, pull);
      }
    }
    double sums[] = {positives, shares, slopes};
    if (pairs.labelled) combine_team<ADD, 3>(sums, block_log2(), exchange);
    return Formula::softmax_term(&softmax, sums[0], sums[1], sums[2],
                                 sums[0] < (double)gl_pairs_per_anchor(&pairs), anchor.upstream,
                                 count);
  }

  __device__ __forceinline__ void write_gradients() {
    __syncwarp(); /* in a block of one warp, no barrier has followed the lone positive's read */
    const real *logsumexp = (const real *)pairs.columns.logsumexp;
    this->template sweep<Sweep::BACKWARDS>([&](int first, const Packet &scores, auto relations) {
      const Packet logits = this->logits_of(scores);
      Packet gradient;
#pragma unroll
      for (int i = 0; i < WIDTH; i++)
        gradient.at[i] = Formula::negative_gradient(&softmax, logits.at[i]);
      if (!MARGIN && pairs.symmetric) {
        const Packet columns = load_group<WIDTH>(logsumexp + first);
#pragma unroll
        for (int i = 0; i < WIDTH; i++)
          gradient.at[i] += softmax_exp(logits.at[i] - columns.at[i], (real)1);
      }
#pragma unroll
      for (int i = 0; i < WIDTH; i++) {
        const real positive = Formula::positive_gradient(&softmax, logits.at[i]) - column_pull;
        if (relations[i] != GL_NEGATIVE)
          gradient.at[i] = relations[i] == GL_POSITIVE && !MARGIN ? positive : 0;
      }
      this->write(first, scores, gradient);
    });
  }

  real column_pull = 0;
};

template <class stored, bool MARGIN = false>
static __global__ void __launch_bounds__(GL_MAX_TEAM, 2)
    softmax_rows(const __grid_constant__ gl_pairs pairs, const __grid_constant__ gl_rows rows) {
  using real = typename Scores<stored>::real;
  __shared__ double exchange[1][MOST_WARPS];
  __shared__ double term, count; /* so that no register holds them through the last sweep */
  SoftmaxRow<stored, MARGIN> row(pairs, rows);
  double own_term = 0, own_count = 0, by_score = 0;
  if (row.anchor.kept) {
    const real lone = row.lone_positive();
    row.sum_rivals();
    own_term = row.sum_positives(lone, &own_count);
  } else if (MARGIN && threadIdx.x == 0) {
    gl_record_partner(&pairs, blockIdx.x, -1, 0);
  }
  if (threadIdx.x == 0) term = own_term, count = own_count;
  if (pairs.wants_gradient) {
    const bool ranked = pairs.symmetric && row.anchor.index < pairs.sides[GL_LEFT].rows;
    if (ranked) row.column_pull = ((const real *)pairs.columns.pulls)[row.anchor.index];
    if (row.anchor.kept || ranked) {
      row.write_gradients();
    } else {
      row.write_zeros();
    }
    by_score = row.by_score;
    if (pairs.scale_input.dtype != GPULOSS_ABSENT)
      combine_team<ADD, 1>(&by_score, block_log2(), exchange);
  }
  if (threadIdx.x == 0) gl_record_anchor(&pairs, &row.anchor, term, count, by_score, 0);
  leave_strip(pairs, rows);
}

template <class stored>
static constexpr auto margin_rows = softmax_rows<stored, true>;

gpuloss_status gl_cuda_contrastive(const gl_pairs *pairs, gl_rows rows, const gl_context *context) {
  const void *kernel = pairs->ranking == GL_SIGMOIDS ? GL_FOR_STRIP(pairs, sigmoid_rows)
                       : pairs->ranking == GL_SOFTMAX_WITH_MARGIN
                           ? GL_FOR_STRIP(pairs, margin_rows)
                           : GL_FOR_STRIP(pairs, softmax_rows);
  void *arguments[] = {(void *)pairs, &rows};
  return gl_launch_kernel(kernel, (unsigned)rows.count, threads_per_anchor(pairs), arguments, 0,
                          context);
}
