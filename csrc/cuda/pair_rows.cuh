/* What the row functions of pairs share. A block sweeps one anchor's scores, in packets of 16
 * bytes. Each sweep after the first finds them in the L2 cache. */
#ifndef GL_CUDA_PAIR_ROWS_CUH
#define GL_CUDA_PAIR_ROWS_CUH

#include <type_traits>

#include "cuda/pairs.cuh"

enum { PACKETS_IN_FLIGHT = 4, MOST_WARPS = GL_MAX_TEAM / WARP };

template <class Element, int COUNT>
struct alignas(COUNT * sizeof(Element) < 16 ? COUNT * sizeof(Element) : 16) Group {
  Element at[COUNT];
};

template <int COUNT, class Element>
GL_INLINE Group<Element, COUNT> load_group(const Element *first) {
  return *(const Group<Element, COUNT> *)first;
}

template <class stored>
struct Scores {
  using real = std::conditional_t<sizeof(stored) == sizeof(double), double, float>;
  static constexpr int WIDTH = sizeof(uint4) / sizeof(stored);
  using Packet = Group<real, WIDTH>;

  /* They bypass the L1 cache, which keeps what all anchors read of the columns. */
  GL_INLINE uint4 load(const stored *first) { return __ldcg((const uint4 *)first); }

  GL_INLINE Packet widen(uint4 bits) {
    Group<stored, WIDTH> narrow;
    memcpy(&narrow, &bits, sizeof bits);
    const unsigned words[] = {bits.x, bits.y, bits.z, bits.w};
    Packet packet;
#pragma unroll
    for (int i = 0; i < WIDTH; i++) {
      if constexpr (std::is_same_v<stored, __nv_bfloat16>) {
        packet.at[i] = __uint_as_float(i % 2 ? words[i / 2] & 0xffff0000 : words[i / 2] << 16);
      } else {
        packet.at[i] = (real)narrow.at[i];
      }
    }
    return packet;
  }

  GL_INLINE void store(stored *first, const Packet &packet) {
    uint4 bits;
    if constexpr (sizeof(stored) == sizeof(real)) {
      memcpy(&bits, &packet, sizeof bits);
    } else {
      unsigned words[WIDTH / 2];
#pragma unroll
      for (int i = 0; i < WIDTH; i += 2) {
        if constexpr (std::is_same_v<stored, __half>) {
          const __half2 two = __floats2half2_rn(packet.at[i] * GL_FLOAT16_GAIN,
                                                packet.at[i + 1] * GL_FLOAT16_GAIN);
          memcpy(&words[i / 2], &two, sizeof two);
        } else {
          const __nv_bfloat162 two = __floats2bfloat162_rn(packet.at[i], packet.at[i + 1]);
          memcpy(&words[i / 2], &two, sizeof two);
        }
      }
      memcpy(&bits, words, sizeof bits);
    }
    __stcg((uint4 *)first, bits);
  }
};

/* Of a packet's columns to the anchor. */
struct Relations {
  unsigned bits;
  __device__ gl_relation operator[](int i) const { return (gl_relation)(bits >> 2 * i & 3); }
};

GL_INLINE int block_log2() { return 31 - __clz(blockDim.x); }

template <class stored>
struct ScoreRow : Scores<stored> {
  using typename Scores<stored>::real;
  using typename Scores<stored>::Packet;
  using Scores<stored>::WIDTH;

  const gl_pairs &pairs;
  const gl_rows &rows;
  const gl_anchor anchor;
  const int columns; /* with the padding */
  const unsigned two_tags;
  stored *const scores;

  __device__ ScoreRow(const gl_pairs &pairs, const gl_rows &rows)
      : pairs(pairs),
        rows(rows),
        anchor(gl_open_anchor(&pairs, rows.first + blockIdx.x)),
        columns((int)pairs.sides[GL_RIGHT].padded_rows),
        two_tags(gl_tag_of(anchor.key, 1) * 0x10001u),
        scores((stored *)pairs.scores + (int64_t)blockIdx.x * columns) {}

  /* True only if the packet's columns are all negatives, and unit rows if they are normalised. */
  __device__ __forceinline__ bool is_plain(int first) const {
    const bool special = (unsigned)(anchor.special - first) < WIDTH;
    if (!pairs.labelled) return !special && first + WIDTH <= (int)pairs.sides[GL_RIGHT].rows;
    constexpr unsigned MARKS = GL_UNUSUAL_TAG * 0x10001u;
    unsigned plain = MARKS;
    const auto tags = load_group<WIDTH / 2>((const unsigned *)(pairs.sides[GL_RIGHT].tags + first));
    /* The sum carries into a tag's mark where its hash differs from the anchor's. */
    for (const unsigned two : tags.at) plain &= (((two ^ two_tags) & ~MARKS) + ~MARKS) & ~two;
    return plain == MARKS && !special;
  }

  /* Unrolled, the keys would take registers from the sweeps. */
  __device__ __forceinline__ Relations relate(int first) const {
    unsigned bits = 0;
#pragma unroll 1
    for (int column = first + WIDTH - 2; column >= first; column -= 2) {
      Group<int64_t, 2> keys = {};
      if (pairs.labelled) keys = load_group<2>(pairs.sides[GL_RIGHT].keys + column);
      bits = bits << 4 | gl_relate(&pairs, &anchor, column + 1, keys.at[1]) << 2 |
             gl_relate(&pairs, &anchor, column, keys.at[0]);
    }
    return {bits};
  }

  /* Calls visit(first column, packet, is_plain) for each of this thread's packets. BACKWARDS starts
   * with what the last sweep left in the cache. */
  template <bool BACKWARDS, class Visit>
  __device__ __forceinline__ void sweep(Visit visit) const {
    const int step = (int)blockDim.x * WIDTH, leap = PACKETS_IN_FLIGHT * step;
    const int own = (int)threadIdx.x * WIDTH;
    for (int start = BACKWARDS ? (columns - 1) & -leap : 0; BACKWARDS ? start >= 0 : start < columns;
         start += BACKWARDS ? -leap : leap) {
      uint4 bits[PACKETS_IN_FLIGHT];
      bool plain[PACKETS_IN_FLIGHT];
#pragma unroll
      for (int i = 0; i < PACKETS_IN_FLIGHT; i++) {
        const int first = start + i * step + own;
        if (first < columns) bits[i] = this->load(scores + first);
      }
#pragma unroll
      for (int i = 0; i < PACKETS_IN_FLIGHT; i++)
        plain[i] = is_plain(min(start + i * step + own, columns - WIDTH));
#pragma unroll
      for (int i = 0; i < PACKETS_IN_FLIGHT; i++) {
        const int first = start + i * step + own;
        if (first < columns) visit(first, this->widen(bits[i]), plain[i]);
      }
    }
  }

  __device__ __forceinline__ void write_gradient(int first, const Packet &gradient) const {
    if constexpr (std::is_same_v<stored, float>) {
      if (pairs.split) {
        Group<__nv_bfloat162, 2> high, low;
#pragma unroll
        for (int i = 0; i < 2; i++) {
          const float x = gradient.at[2 * i], y = gradient.at[2 * i + 1];
          high.at[i] = __floats2bfloat162_rn(x, y);
          low.at[i] =
              __floats2bfloat162_rn(x - __low2float(high.at[i]), y - __high2float(high.at[i]));
        }
        uint16_t *halves = pairs.gradient_halves + (int64_t)blockIdx.x * columns + first;
        *(decltype(high) *)halves = high;
        *(decltype(low) *)(halves + rows.count * columns) = low;
        return;
      }
    }
    this->store(scores + first, gradient);
  }

  __device__ __forceinline__ void write_zeros() const {
    for (int first = threadIdx.x * WIDTH; first < columns; first += blockDim.x * WIDTH)
      write_gradient(first, {});
  }
};

/* What follows the row function. All threads of `blocks` blocks call it. */
static __device__ __noinline__ void close_strip(const gl_pairs &pairs, gl_rows rows, unsigned block,
                                                unsigned blocks) {
  for (int64_t row = (int64_t)block * blockDim.x + threadIdx.x; row < gl_rows_to_follow(&pairs);
       row += blocks * blockDim.x)
    gl_follow_short_rows(&pairs, rows, row);
  if (block != 0 || !gl_is_last_strip(&pairs, rows)) return;
  double sums[5] = {};
#pragma unroll 4
  for (int64_t row = threadIdx.x; row < pairs.sides[GL_LEFT].rows; row += blockDim.x) {
    const gl_anchor_totals one = gl_totals_of_anchor(&pairs, row);
    const double numbers[] = {one.term, one.count, one.kept, one.by_scale, one.by_bias};
    for (int i = 0; i < 5; i++) sums[i] += numbers[i];
  }
  __shared__ double exchange[5][MOST_WARPS];
  combine_team<ADD, 5>(sums, block_log2(), exchange);
  if (threadIdx.x == 0) gl_write_totals(&pairs, {sums[0], sums[1], sums[2], sums[3], sums[4]});
}

/* Ends a row function. A small strip's last block closes it, which saves a launch. */
GL_INLINE void leave_strip(const gl_pairs &pairs, gl_rows rows) {
  if (!pairs.small) return;
  __syncthreads(); /* the whole block's writes come before its arrival */
  bool last = false;
  if (threadIdx.x == 0) {
    __threadfence();
    last = atomicInc(pairs.arrivals, gridDim.x - 1) == gridDim.x - 1;
    if (last) __threadfence();
  }
  if (__syncthreads_or(last)) close_strip(pairs, rows, 0, 1);
}

static inline int64_t packets_in(const gl_pairs *pairs, int64_t columns) {
  const int dtype = pairs->strip_dtype;
  return columns / (dtype == GPULOSS_FLOAT64 ? 2 : dtype == GPULOSS_FLOAT32 ? 4 : 8);
}

#define TUNE(name, value) (getenv(name) ? atoi(getenv(name)) : (value))

/* A power of two. Long rows take large blocks, so that few of them share the L2 cache. */
static inline int threads_per_anchor(const gl_pairs *pairs) {
  const int64_t packets = packets_in(pairs, pairs->sides[GL_RIGHT].padded_rows);
  int threads = pairs->small ? 2 * WARP : WARP;
  while (threads < TUNE("THREADS", GL_MAX_TEAM) && threads * TUNE("PACKETS", 2 * PACKETS_IN_FLIGHT) < packets) threads *= 2;
  return threads;
}

#endif
