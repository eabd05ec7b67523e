/* The first pass of an overlap loss, and what follows from its sums.
 *
 * A block takes sheets of one image, and the next arrives while it works on one. A team activates a
 * pixel, and each lane adds to the sums of its own classes. At its end the block merges its teams'
 * sums. In a second kernel a warp adds the blocks' sums of one class in order, and finds its term.
 */
#include <algorithm>

#include "core/overlaps/ratios.h"
#include "cuda/overlaps/pixels.cuh"

enum { WARPS = GL_BLOCK / WARP, MOST_MERGING_BLOCKS = 512 };
static_assert(MOST_MERGING_BLOCKS * GL_OVERLAP_TOTALS / 2 <= GL_MAX_PARTIAL_SUMS, "a slot's room");

/* In this unit, a block's sum of surprises is as finite as each. The table of weights is in it. */
static constexpr float SURPRISE_UNIT = 0x1p20f;

template <class Lane>
struct LaneSums {
  using real = typename Lane::real;
  using Formulas = OverlapFormulas<real>;
  using Table = typename Lane::Table;
  static constexpr int COUNT = Lane::COUNT, SLOTS = Lane::SLOTS, PIXELS = Lane::PIXELS;
  real by_class[SLOTS][GL_CLASS_SUMS] = {}, further[GL_CLASS_SUMS] = {};

  /* The pixels meet first, so that the long sums have fewer addends. */
  template <class Addend>
  __device__ __forceinline__ void add(int sum, Addend addend_of) {
    EACH(k, SLOTS) {
      real own = addend_of(k);
      EACH(j, PIXELS - 1) own += addend_of((j + 1) * SLOTS + k);
      by_class[k][sum] += own;
    }
  }

  __device__ __forceinline__ void add_overlap(gl_overlap_kind kind, const real (&p)[COUNT],
                                              const real (&y)[COUNT]) {
    if (kind.takes_lesser) {
      add(GL_INTERSECTION, [&](int e) { return fmin(p[e], y[e]); });
    } else {
      add(GL_INTERSECTION, [&](int e) { return p[e] * y[e]; });
    }
    if (kind.squared) {
      add(GL_PREDICTED, [&](int e) { return p[e] * p[e]; });
      add(GL_ACTUAL, [&](int e) { return y[e] * y[e]; });
    } else {
      add(GL_PREDICTED, [&](int e) { return p[e]; });
      add(GL_ACTUAL, [&](int e) { return y[e]; });
    }
    if (!kind.dense) return;
    real largest = 0;
    EACH(e, COUNT) largest = fmax(largest, fabs(y[e]));
    further[GL_EXCESS] += Formulas::excess_of(largest);
  }

  __device__ __forceinline__ void add_surprises(gl_overlap_kind kind, Lane lane,
                                                const Pixels<Lane> &pixels, const Table &weights) {
    real surprise = 0, count = 0;
    if (kind.dense) {
      EACH(j, PIXELS) {
        real mass = 0;
        EACH(k, SLOTS) {
          const real share = lane.of_element(weights, k) * pixels.y[j * SLOTS + k];
          surprise -= Formulas::unless_zero(share, pixels.x[j * SLOTS + k]), mass += share;
        }
        surprise += mass * pixels.log_sum(j);
        count += pixels.keeps[j] && lane.index == 0 ? 1 / SURPRISE_UNIT : 0;
      }
    } else {
      EACH(j, PIXELS) {
        real logit = 0;
        EACH(k, SLOTS) logit = pixels.y[j * SLOTS + k] != 0 ? pixels.x[j * SLOTS + k] : logit;
        const bool is_here = pixels.keeps[j] & (lane.within_team(pixels.labels[j]) == lane.index);
        const real weight = lane.of_class(weights, pixels.labels[j]), own = is_here ? weight : 0;
        surprise += own * pixels.log_sum(j) - Formulas::unless_zero(own, logit), count += own;
      }
    }
    further[GL_SURPRISE] += surprise, further[GL_SURPRISE_COUNT] += count;
  }

  __device__ __forceinline__ void add_binary_surprises(Lane lane, const Pixels<Lane> &pixels,
                                                       const real (&odds)[COUNT],
                                                       const Table &weights) {
    real surprise = 0;
    EACH(e, COUNT)
      surprise += lane.of_element(weights, e) *
                  Formulas::binary_surprise(pixels.x[e], odds[e], pixels.y[e]);
    further[GL_SURPRISE] += surprise;
    further[GL_SURPRISE_COUNT] += __popc(pixels.kept & lane.with_classes()) / SURPRISE_UNIT;
  }

  __device__ __forceinline__ void add_pixels(gl_overlap_kind kind, bool adds_surprise, Lane lane,
                                             Pixels<Lane> pixels, const Table &weights) {
    real p[COUNT];
    if (kind.activation == GL_SOFTMAX) {
      real shares[PIXELS];
      pixels.exponentiate(lane, p, shares);
      EACH(e, COUNT) p[e] *= shares[e / SLOTS];
      if (adds_surprise) add_surprises(kind, lane, pixels, weights);
    } else if (kind.activation == GL_SIGMOID) {
      EACH(e, COUNT) p[e] = Formulas::odds_of(pixels.x[e]);
      if (adds_surprise) add_binary_surprises(lane, pixels, p, weights);
      EACH(e, COUNT) p[e] = Formulas::sigmoid_of(pixels.x[e], p[e]);
    } else {
      EACH(e, COUNT) p[e] = pixels.x[e];
    }
    add_overlap(kind, p, pixels.y);
  }
};

/* Adds one slot's sums over the block's teams. Each of the first 3 * team threads returns one. */
template <class real>
GL_INLINE double merged(const real (&own)[GL_CLASS_SUMS], int team_log2, int turn) {
  using Exchange = real[2][GL_CLASS_SUMS][WARPS][WARP];
  static_assert(sizeof(Exchange) <= GL_OVERLAP_EXCHANGE_BYTES, "the launch has room for it");
  auto &exchange = staged_at<Exchange>(0)[turn % 2];
  real sums[] = {own[0], own[1], own[2]};
#pragma unroll 1
  for (int lanes = 1 << team_log2; lanes < WARP; lanes *= 2) {
    for (real &sum : sums) sum += __shfl_xor_sync(~0u, sum, lanes);
  }
  for (int i = 0; i < GL_CLASS_SUMS; i++)
    exchange[i][threadIdx.x / WARP][threadIdx.x % WARP] = sums[i];
  __syncthreads();
  const unsigned sum = threadIdx.x >> team_log2, lane = threadIdx.x & ((1 << team_log2) - 1);
  double total = 0;
  if (sum >= GL_CLASS_SUMS) return total;
  for (int warp = 0; warp < WARPS; warp++) total += exchange[sum][warp][lane];
  return total;
}

/* The blocks' sums lie by group, class and block. */
GL_INLINE int64_t blocks_of_group(const gl_overlaps &overlaps) {
  return overlaps.groups == 1 ? overlaps.images * overlaps.launch.parts : overlaps.launch.parts;
}

template <class Lane>
GL_INLINE void leave_sums(const gl_overlaps &overlaps, Lane lane, const LaneSums<Lane> &sums,
                          double *partials) {
  const uint32_t blocks = blocks_of_group(overlaps), sum = threadIdx.x >> lane.team_log2;
  const int64_t step = (int64_t)blocks * GL_CLASS_SUMS;
  partials += blockIdx.x / blocks * (overlaps.classes + 1L) * step +
              (int64_t)(blockIdx.x % blocks) * GL_CLASS_SUMS;
  EACH(k, Lane::SLOTS) {
    const double total = merged(sums.by_class[k], lane.team_log2, k);
    if (sum < GL_CLASS_SUMS && lane.has_class(k))
      partials[(lane.index + (k << lane.team_log2)) * step + sum] = total;
  }
  const double total = merged(sums.further, 0, Lane::SLOTS);
  if (threadIdx.x < GL_CLASS_SUMS)
    partials[overlaps.classes * step + threadIdx.x] =
        total * (threadIdx.x == GL_EXCESS ? 1 : SURPRISE_UNIT);
}

template <class real, int SLOTS>
__global__ void __launch_bounds__(GL_BLOCK, REAL_IS_FLOAT ? GL_OVERLAP_BLOCKS(SLOTS) : 1)
    add_up_overlaps(const __grid_constant__ gl_overlaps overlaps, double *partials) {
  using Own = Lane<real, SLOTS>;
  __shared__ typename Own::Table weights;
  const BlockSheets sheets(overlaps.launch, false);
  const Own lane(overlaps);
  const Inputs<Own> inputs(overlaps, sheets.image, lane);
  LaneSums<Own> sums;
  lane.fill(weights, overlaps.classes,
            [&](int column) { return gl_class_weight(&overlaps, column) / SURPRISE_UNIT; });
  for (int turn = -1; turn < sheets.count; turn++) {
    await_copies<0>();
    __syncthreads(); /* this sheet is there, and no one still reads the other stage */
    if (turn + 1 < sheets.count) ask_for_sheet(overlaps, sheets.at(overlaps, turn + 1));
    if (turn < 0) continue;
    each_pixel(overlaps.kind, sheets.at(overlaps, turn), lane,
               [&](gl_overlap_kind kind, Own lane, auto at) {
                 sums.add_pixels(kind, overlaps.adds_surprise, lane,
                                 {overlaps, kind, inputs, lane, at}, weights);
               });
  }
  __syncthreads(); /* the sums take the sheets' place */
  leave_sums(overlaps, lane, sums, partials);
}

static __global__ void __launch_bounds__(GL_BLOCK)
    finish_overlaps(const __grid_constant__ gl_overlaps overlaps,
                    const __grid_constant__ gl_plan totals, const double *partials,
                    gl_sum_slot *slot) {
  const int64_t blocks = blocks_of_group(overlaps), columns = overlaps.classes + 1;
  double total[GL_OVERLAP_TOTALS] = {};
  for (int64_t term = blockIdx.x * WARPS + threadIdx.x / WARP; term < overlaps.groups * columns;
       term += gridDim.x * WARPS) {
    double sums[GL_CLASS_SUMS] = {};
#pragma unroll 8
    for (int64_t block = threadIdx.x % WARP; block < blocks; block += WARP) {
      for (int i = 0; i < GL_CLASS_SUMS; i++)
        sums[i] += partials[(term * blocks + block) * GL_CLASS_SUMS + i];
    }
    combine_lanes<ADD, GL_CLASS_SUMS>(sums, WARP_LOG2);
    if (threadIdx.x % WARP == 0)
      gl_finish_class(&overlaps, &totals, term / columns, (int)(term % columns), sums, total);
  }
  if (totals.reduction != GPULOSS_NONE && sum_over_grid(slot, total))
    gl_finish_overlaps(&overlaps, &totals, total);
}

template <class real, int SLOTS>
struct AddsUp {
  static const void *get() { return (const void *)add_up_overlaps<real, SLOTS>; }
};

gpuloss_status gl_cuda_add_up_overlaps(gl_overlaps *overlaps, gl_plan *totals,
                                       const gl_context *context) {
  gl_gpu gpu;
  GL_TRY(gl_current_gpu(context, &gpu));
  gl_launch_overlaps(overlaps, totals->wide, false, gpu.multiprocessors, gpu.shared_bytes);
  const size_t blocks = overlaps->images * overlaps->launch.parts, columns = overlaps->classes + 1;
  GL_TRY(gl_require_workspace(
      context, sizeof(gl_sum_slot) + blocks * columns * GL_CLASS_SUMS * sizeof(double)));
  totals->launch.blocks =
      std::clamp<size_t>((overlaps->groups * columns + WARPS - 1) / WARPS, 1, MOST_MERGING_BLOCKS);
  gl_sum_slot *slot;
  GL_TRY(gl_find_sum_slot(totals, gpu, context, &slot));
  void *partials = (gl_sum_slot *)context->workspace + 1;
  void *first[] = {overlaps, &partials}, *second[] = {overlaps, totals, &partials, &slot};
  if (blocks > 0)
    GL_TRY(launch_over_sheets(overlap_kernel<AddsUp>(overlaps->launch, totals->wide), *overlaps,
                              first, context));
  return gl_launch_kernel((const void *)finish_overlaps, totals->launch.blocks, GL_BLOCK, second, 0,
                          context);
}
