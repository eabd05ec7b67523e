/* The epilogue of a softmax against a class. From a tile's float32 scores it stores
 * exp(score - base) as halves, and leaves each row's largest score and sum. The class's own score
 * is set aside, and is in neither.
 *
 * A row's base is an estimate of its class's score, so all its tiles share one, and what they store
 * is already the gradient up to a factor. Only a tile that rises too far above that takes a base of
 * its own, as every tile does in float16. softmax.cu mends those rows. */
#ifndef GL_CUDA_HOPPER_EXPONENTIALS_CUH
#define GL_CUDA_HOPPER_EXPONENTIALS_CUH

#include <float.h>

#include "cuda/hopper/scores.cuh"

struct alignas(8) RowStart {
  float base;
  int label; /* or -1, for a dropped token */
};

struct alignas(8) TileSum {
  float peak, sum;
};

struct alignas(8) TileDetail {
  float moment; /* the sum of each exponential times its exponent, to base 2 */
  int column;   /* the first that holds the peak */
};

/* Under a softcap, a score stands for its tanh. */
struct Exponentials {
  void *slopes; /* or NULL */
  int64_t stride;
  int rows, tiles;
  const float *bias;
  float rate;     /* of the tanh, or 0 */
  float unit;     /* what makes a score an exponent to base 2 */
  float headroom; /* how far a score may lie above its base */
  RowStart *starts;
  float *picked;
  /* By row, then tile. The last two are optional. */
  TileSum *sums;
  TileDetail *details;
  float *means; /* of all scores, the class's too */
  float inverse_width;

  __device__ __forceinline__ float base_of(float row_base, float peak) const {
    return fmaxf(row_base, __fsub_ru(peak, headroom));
  }

  /* An exponent whose power is 0, and cancels it. */
  static constexpr float LOWEST = -256;

  GL_INLINE float power_of_two(float exponent) {
    float result;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(exponent));
    return result;
  }

#ifdef GL_HAS_WGMMA
  __device__ __forceinline__ void announce(int, int64_t) const {}

  template <class Value>
  __device__ __forceinline__ void record(const Slab &slab, Value *table, int h, Value value) const {
    if (threadIdx.x % QUAD == 0 && own_row(slab, h) < rows)
      table[(int64_t)own_row(slab, h) * tiles + slab.column / GL_TURNS_WIDTH] = value;
  }

  template <int COUNT>
  __device__ __forceinline__ void record_means(const Slab &slab, float (&scores)[COUNT]) const {
    float mean[2] = {};
#pragma unroll
    for (int i = 0; i < COUNT; i++) mean[row_of_sum(i)] += scores[i] * inverse_width;
    combine_lanes<ADD, 2, 2>(mean, 2);
    for (int h = 0; h < 2; h++) record(slab, means, h, mean[h]);
  }

  template <int COUNT>
  GL_INLINE void drop_past(const Slab &slab, int columns, float (&scores)[COUNT]) {
    if (slab.column + 2 * COUNT <= columns) return;
    const int left = columns - own_column(slab);
#pragma unroll
    for (int i = 0; i < COUNT; i++) scores[i] = offset_of_sum(i) < left ? scores[i] : -INFINITY;
  }

  /* Takes out the rows' classes. */
  template <int COUNT>
  __device__ __forceinline__ void set_aside(const Slab &slab, const RowStart *start,
                                            float (&scores)[COUNT]) const {
    const int label[] = {start[0].label - own_column(slab), start[1].label - own_column(slab)};
    const auto is_near = [](int offset) { return (unsigned)offset < 2 * COUNT; };
    if (!__any_sync(~0u, is_near(label[0]) | is_near(label[1]))) return;
    float own[2] = {};
#pragma unroll
    for (int i = 0; i < COUNT; i++) {
      /* As assembly, since the compiler would make a branch of each. */
      asm("{ .reg .pred hit; setp.eq.s32 hit, %2, %3;\n"
          "selp.f32 %0, %1, %0, hit; selp.f32 %1, 0fff800000, %1, hit; }"
          : "+f"(own[row_of_sum(i)]), "+f"(scores[i])
          : "r"(label[row_of_sum(i)]), "r"(offset_of_sum(i)));
    }
    for (int h = 0; h < 2; h++) {
      if (is_near(label[h]) && label[h] % 8 < 2) picked[own_row(slab, h)] = own[h];
    }
  }

  /* A NaN counts as the largest, as in torch's argmax. */
  template <int COUNT>
  GL_INLINE void find_peaks(const float (&scores)[COUNT], float *peak) {
    float chains[4] = {-INFINITY, -INFINITY, -INFINITY, -INFINITY}; /* two a row, to overlap */
#pragma unroll
    for (int i = 0; i < COUNT; i++)
      asm("max.NaN.f32 %0, %0, %1;" : "+f"(chains[i % 4]) : "f"(scores[i]));
    for (int h = 0; h < 2; h++)
      peak[h] = fmaxf(fminf(chains[2 * h], INFINITY), fminf(chains[2 * h + 1], INFINITY));
    combine_lanes<LARGEST, 2, 2>(peak, 2);
  }

  template <int COUNT>
  GL_INLINE void locate(const Slab &slab, const float (&scores)[COUNT], const float *peak,
                        int *column) {
    column[0] = column[1] = 2 * COUNT;
#pragma unroll
    for (int i = COUNT - 1; i >= 0; i--) {
      int &own = column[row_of_sum(i)];
      own = scores[i] < peak[row_of_sum(i)] ? own : offset_of_sum(i);
    }
    for (int h = 0; h < 2; h++) {
      column[h] += own_column(slab);
      for (int other = 1; other < QUAD; other *= 2)
        column[h] = min(column[h], __shfl_xor_sync(~0u, column[h], other));
    }
  }

  /* Replaces the scores. `totals` are the two rows' sums, then their moments. */
  template <bool MOMENTS, bool BENDS, int COUNT>
  __device__ __forceinline__ void exponentiate(const float *base, float (&scores)[COUNT],
                                               float *totals) const {
#pragma unroll
    for (int i = 0; i < COUNT; i++) {
      const int h = row_of_sum(i);
      const float exponent = (scores[i] - base[h]) * unit, power = power_of_two(exponent);
      totals[h] += power;
      if (MOMENTS) totals[2 + h] += power * fmaxf(exponent, LOWEST);
      scores[i] = BENDS ? power * __saturatef(1 - scores[i] * scores[i]) : power;
    }
  }

  /* Each lane takes one row of the warp's two slabs. */
  __device__ __forceinline__ RowStart fetch(int first_row, int) const {
    const int lane = threadIdx.x % WARP,
              row = first_row + lane / WARP_ROWS * CREW_ROWS + lane % WARP_ROWS;
    return row < rows ? starts[row] : RowStart{INFINITY, -1};
  }

  template <class T>
  __device__ __forceinline__ void finish(const typename T::Order &order, const Slab &slab,
                                         RowStart fetched, float (&scores)[T::WIDTH / 2]) const {
    RowStart start[2];
    for (int h = 0; h < 2; h++) {
      const int lane = slab.index * WARP_ROWS + own_row(slab, h) - slab.row;
      start[h] = {__shfl_sync(~0u, fetched.base, lane), __shfl_sync(~0u, fetched.label, lane)};
    }
    if (bias) add_bias(slab, bias, order.columns, scores);
    if (rate != 0) {
#pragma unroll
      for (float &score : scores) score = tanhf(score * rate);
    }
    if (means) record_means(slab, scores);
    drop_past(slab, order.columns, scores);
    set_aside(slab, start, scores);
    float peak[2], totals[4] = {};
    find_peaks(scores, peak);
    int column[2] = {};
    if (details) locate(slab, scores, peak, column);
    const float base[] = {base_of(start[0].base, peak[0]), base_of(start[1].base, peak[1])};
    if (rate != 0) {
      exponentiate<true, true>(base, scores, totals);
    } else if (details) {
      exponentiate<true, false>(base, scores, totals);
    } else {
      exponentiate<false, false>(base, scores, totals);
    }
    combine_lanes<ADD, 4, 2>(totals, 2);
    for (int h = 0; h < 2; h++) {
      record(slab, sums, h, TileSum{peak[h], totals[h]});
      if (details) record(slab, details, h, TileDetail{totals[2 + h], column[h]});
    }
    if (!slopes) return;
    using Half = typename T::Half;
    const Lines<Half, T::WIDTH> lines(slab, slopes, stride, rows, order.columns);
    store_halves<Half>(slab, lines, scores);
  }
#endif
};

#endif
