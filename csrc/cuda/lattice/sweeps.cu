/* A lattice's sweeps, as tracks.h has them: one launch on the way in, and one on the way out.
 *
 * A block takes one sweep of one sequence, and a thread keeps one column in registers. At each step
 * it hands one value to its neighbour through shared memory. Nothing else waits: the nodes of a run
 * of steps are loaded while the run before it is computed.
 *
 * A target that is wider than the block is swept a panel of columns at a time. What crosses from
 * one panel to the next waits in the sweep's border, and one thread of the block only replays that.
 */
#include "cuda/lattice/lattice.cuh"

enum { MOST_THREADS = 512 };

template <class real>
constexpr int RUN = REAL_IS_FLOAT ? Alignments<real>::STEPS_PER_RESCALING : 2;

template <class real>
using Pair = typename Alignments<real>::node_pair;
template <class real>
using Mass = typename Alignments<real>::mass;

/* A thread's way through memory. */
template <class real>
struct Walk {
  real *numbers;
  gl_track track;
  Pair<real> absent; /* what it reads outside its steps */
  bool stores;
};

/* Where one of a walk's two numbers is in each step of a run, and a bit for each that has it. */
template <class real, int DIRECTION>
struct Places {
  real *first;
  int stride;
  unsigned bits;

  __device__ __forceinline__ Places(const Walk<real> &walk, int64_t index, gl_steps steps, int step)
      : first(walk.numbers + index + (int64_t)step * walk.track.stride),
        stride(DIRECTION * walk.track.stride) {
    const auto below = [](int count) { return (1u << min(max(count, 0), RUN<real>)) - 1; };
    bits = DIRECTION > 0 ? below(steps.end - step) & ~below(steps.first - step)
                         : below(step + 1 - steps.first) & ~below(step + 1 - steps.end);
  }

  __device__ __forceinline__ bool has(int i) const { return bits >> i & 1; }
  __device__ __forceinline__ real &operator[](int i) const {
    return *(real *)((char *)first + (int64_t)stride * (i * (int)sizeof(real)));
  }
};

/* Only a transducer's two numbers are in different nodes. */
template <class real, int DIRECTION, bool TRANSDUCES>
struct Run {
  Places<real, DIRECTION> blank, label;

  __device__ __forceinline__ Run(const Walk<real> &walk, int step)
      : blank(walk, walk.track.blank_index, walk.track.blank_steps, step),
        label(walk, walk.track.label_index, walk.track.label_steps, step) {}

  __device__ __forceinline__ real &label_at(int i) const {
    return TRANSDUCES ? label[i] : (&blank[i])[1];
  }

  /* A transducer's share takes one number. */
  static constexpr bool LOADS_LABELS = !TRANSDUCES || DIRECTION > 0;
  static constexpr bool STORES_LABELS = !TRANSDUCES || DIRECTION < 0;

  __device__ __forceinline__ void load(Pair<real> (&pairs)[RUN<real>], Pair<real> absent) const {
#pragma unroll
    for (int i = 0; i < RUN<real>; i++) {
      pairs[i] = absent;
      if (blank.has(i)) pairs[i].blank = blank[i];
      if (LOADS_LABELS && label.has(i)) pairs[i].label = label_at(i);
    }
  }

  __device__ __forceinline__ void store(int i, Pair<real> pair) const {
    if (blank.has(i)) blank[i] = pair.blank;
    if (STORES_LABELS && label.has(i)) label_at(i) = pair.label;
  }
};

template <class real>
GL_INLINE Pair<real> *border_of(const gl_lattice &lattice) {
  return (Pair<real> *)lattice.borders + blockIdx.x * lattice.most_steps;
}

template <class real>
GL_INLINE Walk<real> walk_along_border(const gl_lattice &lattice, gl_steps written,
                                       Pair<real> absent) {
  return {(real *)border_of<real>(lattice), {0, 1, written, written, 2, false}, absent, false};
}

/* Replaces each step's numbers by take(step, turn, numbers), from the first step on or from the
 * last back, and calls end_run() after each run. */
template <int DIRECTION, bool TRANSDUCES, class real, class Take, class EndRun>
GL_INLINE void walk_steps(const Walk<real> &walk, gl_steps steps, Take take, EndRun end_run) {
  using Own = Run<real, DIRECTION, TRANSDUCES>;
  Pair<real> pairs[RUN<real>], next[RUN<real>];
  int step = DIRECTION > 0 ? steps.first : steps.end - 1;
  Own ahead(walk, step);
  ahead.load(next, walk.absent);
  for (int left = steps.end - steps.first; left > 0; left -= RUN<real>) {
    Own run = ahead;
    if (!walk.stores) run.blank.bits = run.label.bits = 0;
#pragma unroll
    for (int i = 0; i < RUN<real>; i++) pairs[i] = next[i];
    ahead = Own(walk, step + DIRECTION * RUN<real>);
    ahead.load(next, walk.absent);
#pragma unroll
    for (int i = 0; i < RUN<real>; i++, step += DIRECTION) {
      if (i == left) break;
      run.store(i, take(step, i % 2, pairs[i]));
    }
    end_run();
  }
  __syncthreads(); /* the border is written, and both turns' places are free */
}

template <class real, bool TRANSDUCES>
static __global__ void __launch_bounds__(MOST_THREADS, 1)
    sweep_in(const __grid_constant__ gl_lattice lattice) {
  using Own = Alignments<real>;
  __shared__ Mass<real> handed[2][MOST_THREADS];
  const gl_sweep sweep = gl_sweep_of(&lattice, blockIdx.x / 2, blockIdx.x % 2);
  const int width = blockDim.x - 1, labels = sweep.sequence.labels;
  const bool replays = threadIdx.x == 0;
  const int neighbour = replays ? 0 : threadIdx.x - 1;
  const Mass<real> nothing = Own::no_mass();
  gl_steps written = {0, 0};
  for (int first = 0; first <= labels; first += width) {
    const int column = first + neighbour;
    const bool records = threadIdx.x == width && column < labels;
    const gl_steps steps = gl_live_steps(&lattice, &sweep, first, width);
    const Walk<real> walk =
        replays ? walk_along_border<real>(lattice, written, {nothing.mantissa, nothing.exponent})
                : Walk<real>{(real *)lattice.nodes,
                             gl_track_of(&lattice, &sweep, column),
                             {nothing.exponent, nothing.exponent},
                             true};
    auto state = Own::first_state(TRANSDUCES, column);
    const auto take = [&](int step, int turn, Pair<real> logs) {
      handed[turn][threadIdx.x] = replays ? Mass<real>{logs.blank, logs.label} : state.label;
      __syncthreads();
      if (records) border_of<real>(lattice)[step] = {state.label.mantissa, state.label.exponent};
      return Own::step_in(TRANSDUCES, walk.track.skips, &state, handed[turn][neighbour], logs);
    };
    walk_steps<1, TRANSDUCES>(walk, steps, take, [&] { state = Own::rescaled_state(state); });
    if (!replays && column <= labels) Own::middle_of(&lattice, &sweep)[column] = state;
    written = steps;
  }
}

/* Every thread gets the same bits. */
template <class real>
GL_INLINE Mass<real> sum_over_block(Mass<real> own) {
  using Own = Alignments<real>;
  __shared__ Mass<real> of_warps[MOST_THREADS / WARP];
  for (int distance = 1; distance < WARP; distance *= 2)
    own = Own::plus(own, {__shfl_xor_sync(~0u, own.mantissa, distance),
                          __shfl_xor_sync(~0u, own.exponent, distance)});
  if (threadIdx.x % WARP == 0) of_warps[threadIdx.x / WARP] = own;
  __syncthreads();
  Mass<real> all = of_warps[0];
  for (unsigned warp = 1; warp < blockDim.x / WARP; warp++) all = Own::plus(all, of_warps[warp]);
  return all;
}

template <class real, bool TRANSDUCES>
static __global__ void __launch_bounds__(MOST_THREADS, 1)
    sweep_out(const __grid_constant__ gl_lattice lattice) {
  using Own = Alignments<real>;
  __shared__ real handed[2][MOST_THREADS];
  const gl_sweep sweep = gl_sweep_of(&lattice, blockIdx.x / 2, blockIdx.x % 2);
  const Mass<real> all =
      sum_over_block<real>(Own::sum_of_paths(&lattice, &sweep, threadIdx.x, blockDim.x));
  if (threadIdx.x == 0 && !sweep.reversed)
    lattice.sequences[blockIdx.x / 2].term = Own::term_of_paths(all);
  if (!lattice.finds_posteriors) return;
  const int width = blockDim.x - 1, labels = sweep.sequence.labels;
  const bool replays = threadIdx.x == width;
  const int neighbour = threadIdx.x + !replays;
  gl_steps written = {0, 0};
  for (int first = labels / width * width; first >= 0; first -= width) {
    const int column = first + threadIdx.x;
    const bool records = threadIdx.x == 0 && column > 0;
    const gl_steps steps = gl_live_steps(&lattice, &sweep, first, width);
    const Walk<real> walk = replays ? walk_along_border<real>(lattice, written, {0, 0})
                                    : Walk<real>{(real *)lattice.nodes,
                                                 gl_track_of(&lattice, &sweep, column),
                                                 {Own::all_from_the_left(), 0},
                                                 true};
    Pair<real> posteriors = {0, 0};
    if (column <= labels) posteriors = Own::first_posteriors(&lattice, &sweep, column, all);
    const auto take = [&](int step, int turn, Pair<real> shares) {
      Pair<real> emitted;
      const real to_left =
          Own::step_out(TRANSDUCES, walk.track.skips, &posteriors, shares, &emitted);
      handed[turn][threadIdx.x] = replays ? shares.blank : to_left;
      __syncthreads();
      posteriors.label += handed[turn][neighbour];
      if (records) border_of<real>(lattice)[step] = {to_left, 0};
      return emitted;
    };
    walk_steps<-1, TRANSDUCES>(walk, steps, take, [] {});
    written = steps;
  }
}

/* Of targets that lie end to end, the host knows only the mean. */
static int threads_for(const gl_lattice *lattice) {
  const int64_t likely = lattice->concatenated ? 2 * lattice->most_labels / lattice->sizes.sequences
                                               : lattice->most_labels;
  const int64_t columns = std::min(likely, lattice->most_labels) + 1;
  const int64_t panels = (columns + MOST_THREADS - 2) / (MOST_THREADS - 1);
  return (int)gl_round_up((columns + panels - 1) / panels + 1, WARP);
}

template <class real>
gpuloss_status LatticeSteps<real>::sweep(const gl_lattice *lattice, const gl_plan *,
                                         const gl_context *context) {
  if (lattice->sizes.sequences == 0) return GPULOSS_OK;
  void *arguments[] = {(void *)lattice};
  for (const auto kernel : {lattice->transduces ? sweep_in<real, true> : sweep_in<real, false>,
                            lattice->transduces ? sweep_out<real, true> : sweep_out<real, false>})
    GL_TRY(gl_launch_kernel((const void *)kernel, 2 * lattice->sizes.sequences,
                            threads_for(lattice), arguments, 0, context));
  return GPULOSS_OK;
}
