/* What the row functions of pairs share. A block sweeps one anchor's scores, in packets of 16
 * bytes. Each sweep after the first finds them in the L2 cache. */
#ifndef GL_CUDA_PRODUCTS_PAIR_ROWS_CUH
#define GL_CUDA_PRODUCTS_PAIR_ROWS_CUH

#include <type_traits>

#include "cuda/products/pairs.cuh"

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
        packet.at[i] = gl_bfloat16_in(words[i / 2], i);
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
          const __half2 two =
              __floats2half2_rn(packet.at[i] * GL_FLOAT16_GAIN, packet.at[i + 1] * GL_FLOAT16_GAIN);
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
  static constexpr bool MIXED = true;
  unsigned bits;
  __device__ gl_relation operator[](int i) const { return (gl_relation)(bits >> 2 * i & 3); }
};

struct Negatives {
  static constexpr bool MIXED = false;
  __device__ gl_relation operator[](int) const { return GL_NEGATIVE; }
};

/* Going backwards starts with what the last sweep left in the cache. */
enum class Sweep { FORWARDS, BACKWARDS, MIXED_ONLY };

GL_INLINE int block_log2() { return 31 - __clz(blockDim.x); }

template <class stored>
struct ScoreRow : Scores<stored> {
  using typename Scores<stored>::real;
  using typename Scores<stored>::Packet;
  using Scores<stored>::WIDTH;
  /* In columns: between a thread's packets of one batch, and of a warp's whole batch. */
  static constexpr int PACKET_STEP = WARP * WIDTH, WARP_BATCH = PACKETS_IN_FLIGHT * PACKET_STEP;

  const gl_pairs &pairs;
  const gl_anchor anchor;
  const int place_in_strip;
  const int columns; /* with the padding */
  const unsigned two_tags;
  stored *const scores;

  __device__ ScoreRow(const gl_pairs &pairs, const gl_rows &rows)
      : pairs(pairs),
        anchor(gl_open_anchor(&pairs, rows.first + blockIdx.x)),
        place_in_strip(anchor.index % (int)pairs.height),
        columns((int)pairs.sides[GL_RIGHT].padded_rows),
        two_tags(gl_tag_of(anchor.key, 1) * 0x10001u),
        scores((stored *)pairs.scores + (int64_t)blockIdx.x * columns) {}

  /* Returns a bit for each of a batch's packets that may hold more than negatives, or if rows are
   * normalised, more than unit rows. */
  __device__ __forceinline__ unsigned mixed_packets(int first) const {
    const int end = (int)pairs.sides[GL_RIGHT].rows;
    const unsigned to_special = anchor.special - first;
    unsigned mixed = to_special < WARP_BATCH && to_special % PACKET_STEP < WIDTH
                         ? 1u << to_special / PACKET_STEP
                         : 0;
    if (first + WARP_BATCH > end) {
      for (int i = 0; i < PACKETS_IN_FLIGHT; i++) {
        const int column = first + i * PACKET_STEP;
        mixed |= (column < columns && column + WIDTH > end) << i;
      }
    }
    if (!pairs.labelled) return mixed;
    const unsigned *tags = (const unsigned *)(pairs.sides[GL_RIGHT].tags + first);
    constexpr unsigned MARKS = GL_UNUSUAL_TAG * 0x10001u;
#pragma unroll
    for (int i = 0; i < PACKETS_IN_FLIGHT; i++) {
      const bool inside = first + i * PACKET_STEP < columns;
      Group<unsigned, WIDTH / 2> own = {};
      if (inside) own = load_group<WIDTH / 2>(tags + i * PACKET_STEP / 2);
      unsigned plain = MARKS;
      /* The sum carries into a tag's mark where its hash differs from the anchor's. */
      for (const unsigned two : own.at) plain &= (((two ^ two_tags) & ~MARKS) + ~MARKS) & ~two;
      mixed |= (inside && plain != MARKS) << i;
    }
    return mixed;
  }

  __device__ __forceinline__ Relations relate(int first) const {
    constexpr int AT_ONCE = WIDTH < 4 ? WIDTH : 4; /* more keys would spill registers */
    Relations relations = {0};
#pragma unroll 1
    for (int column = first + WIDTH - AT_ONCE; column >= first; column -= AT_ONCE) {
      Group<int64_t, AT_ONCE> keys = {};
      if (pairs.labelled) keys = load_group<AT_ONCE>(pairs.sides[GL_RIGHT].keys + column);
#pragma unroll
      for (int i = AT_ONCE - 1; i >= 0; i--)
        relations.bits = relations.bits << 2 | gl_relate(&pairs, &anchor, column + i, keys.at[i]);
    }
    return relations;
  }

  /* Calls visit(first column, scores, relations) for this thread's packets. Most have `Negatives`,
   * and so get a copy of `visit` without tests. The others share one copy. */
  template <Sweep KIND, class Visit>
  __device__ __forceinline__ void sweep(Visit visit) const {
    constexpr bool BACKWARDS = KIND == Sweep::BACKWARDS;
    const int leap = (int)blockDim.x * PACKETS_IN_FLIGHT * WIDTH;
    const int own = (int)(threadIdx.x / WARP * WARP_BATCH + threadIdx.x % WARP * WIDTH);
    for (int first = own + (BACKWARDS ? (columns - 1) & -leap : 0);
         BACKWARDS ? first >= 0 : first < columns; first += BACKWARDS ? -leap : leap) {
      unsigned mixed = KIND == Sweep::MIXED_ONLY ? mixed_packets(first) : 0;
      const stored *batch = scores + first;
      uint4 bits[PACKETS_IN_FLIGHT] = {};
#pragma unroll
      for (int i = 0; i < PACKETS_IN_FLIGHT; i++) {
        if (KIND == Sweep::MIXED_ONLY ? mixed >> i & 1 : first + i * PACKET_STEP < columns)
          bits[i] = this->load(batch + i * PACKET_STEP);
      }
      if constexpr (KIND != Sweep::MIXED_ONLY) {
        mixed = mixed_packets(first);
#pragma unroll
        for (int i = 0; i < PACKETS_IN_FLIGHT; i++) {
          const int column = first + i * PACKET_STEP;
          if (column < columns && !(mixed >> i & 1))
            visit(column, this->widen(bits[i]), Negatives{});
        }
      }
      for (; mixed != 0; mixed &= mixed - 1) {
        const int index = __ffs(mixed) - 1, column = first + index * PACKET_STEP;
        uint4 chosen = bits[0];
#pragma unroll
        for (int i = 1; i < PACKETS_IN_FLIGHT; i++) chosen = index == i ? bits[i] : chosen;
        visit(column, this->widen(chosen), relate(column));
      }
    }
  }

  __device__ __forceinline__ void write_gradient(int first, const Packet &gradient) const {
    if constexpr (std::is_same_v<stored, float>) {
      if (pairs.splits_gradient) {
        Group<__nv_bfloat162, 2> high, low;
#pragma unroll
        for (int i = 0; i < 2; i++) {
          const float x = gradient.at[2 * i], y = gradient.at[2 * i + 1];
          high.at[i] = __floats2bfloat162_rn(x, y);
          low.at[i] =
              __floats2bfloat162_rn(x - __low2float(high.at[i]), y - __high2float(high.at[i]));
        }
        uint16_t *halves = pairs.gradient_halves + 2 * (int64_t)place_in_strip * columns + first;
        *(decltype(high) *)halves = high;
        *(decltype(low) *)(halves + columns) = low;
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

/* A power of two. Long rows take large blocks, so that few of them share the L2 cache. A small
 * strip's blocks have threads to spare, for the one that closes it. */
static inline int threads_per_anchor(const gl_pairs *pairs) {
  const int64_t packets = packets_in(pairs, pairs->sides[GL_RIGHT].padded_rows);
  int threads = pairs->small ? 4 * WARP : WARP;
  while (threads < GL_MAX_TEAM && threads * 2 * PACKETS_IN_FLIGHT < packets) threads *= 2;
  return threads;
}

#endif
