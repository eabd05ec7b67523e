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

/* In this unit, a block's sum of surprises is as finite as each. */
static constexpr float SURPRISE_UNIT = 0x1p20f;

template <class real, int SLOTS>
struct LaneSums {
  using Formulas = OverlapFormulas<real>;
  real by_class[SLOTS][GL_OVERLAP_SUMS] = {}, further[GL_OVERLAP_SUMS] = {};

  __device__ __forceinline__ void add_surprise(real surprise, real count) {
    further[GL_SURPRISE] = fma(surprise, (real)(1 / SURPRISE_UNIT), further[GL_SURPRISE]);
    further[GL_SURPRISE_COUNT] = fma(count, (real)(1 / SURPRISE_UNIT), further[GL_SURPRISE_COUNT]);
  }

  __device__ __forceinline__ void add_overlap(gl_overlap_kind kind, const real (&p)[SLOTS],
                                              const real (&y)[SLOTS]) {
    if (kind.takes_lesser) {
      EACH_SLOT(k) by_class[k][GL_INTERSECTION] += Formulas::lesser(p[k], y[k]);
    } else {
      EACH_SLOT(k) by_class[k][GL_INTERSECTION] = fma(p[k], y[k], by_class[k][GL_INTERSECTION]);
    }
    if (kind.squared) {
      EACH_SLOT(k) by_class[k][GL_PREDICTED] += p[k] * p[k], by_class[k][GL_ACTUAL] += y[k] * y[k];
    } else {
      EACH_SLOT(k) by_class[k][GL_PREDICTED] += p[k], by_class[k][GL_ACTUAL] += y[k];
    }
    if (!kind.dense) return;
    real largest = 0;
    EACH_SLOT(k) largest = fmax(largest, fabs(y[k]));
    further[GL_EXCESS] += Formulas::excess_of(largest);
  }

  __device__ __forceinline__ void add_softmax(const gl_overlaps &overlaps, gl_overlap_kind kind,
                                              Strand input, Team team, uint32_t index,
                                              Pixel<real, SLOTS> &pixel,
                                              const real (*weights)[WARP], real (&p)[SLOTS]) {
    pixel.softmax(team, p);
    if (!overlaps.adds_surprise) return;
    const bool counts = pixel.kept && team.lane == 0;
    const real log_sum = pixel.log_sum();
    if (kind.dense) {
      real gaps = 0, mass = 0;
      EACH_SLOT(k) {
        const real share = weights[k][team.lane] * pixel.y[k];
        gaps -= Formulas::unless_zero(share, pixel.x[k]), mass += share;
      }
      add_surprise(gaps + mass * log_sum, counts);
    } else if (counts) {
      const real weight = weights[pixel.label >> team.log2][pixel.label & ((1 << team.log2) - 1)];
      const real logit = input.load_class<real>(index, pixel.label, team);
      add_surprise(Formulas::unless_zero(weight, pixel.largest - logit) + weight * log_sum, weight);
    }
  }

  __device__ __forceinline__ void add_sigmoids(const gl_overlaps &overlaps, Team team,
                                               const Pixel<real, SLOTS> &pixel,
                                               const real (*weights)[WARP], real (&p)[SLOTS]) {
    EACH_SLOT(k) p[k] = Formulas::odds_of(pixel.x[k]);
    if (overlaps.adds_surprise) {
      EACH_SLOT(k) {
        const real surprise = Formulas::binary_surprise(pixel.x[k], p[k], pixel.y[k]);
        further[GL_SURPRISE] += weights[k][team.lane] * (surprise * (real)(1 / SURPRISE_UNIT));
      }
      add_surprise(0, __popc(pixel.kept & ((1u << team.slots) - 1)));
    }
    EACH_SLOT(k) p[k] = Formulas::sigmoid_of(pixel.x[k], p[k]);
  }
};

/* Adds one slot's sums over the block's teams. Each of the first 3 * team threads returns one. */
template <class real>
GL_INLINE double merged(const real (&own)[GL_OVERLAP_SUMS], int team_log2, int turn) {
  using Exchange = real[2][GL_OVERLAP_SUMS][WARPS][WARP];
  static_assert(sizeof(Exchange) <= GL_OVERLAP_EXCHANGE_BYTES, "the launch has room for it");
  auto &exchange = staged_at<Exchange>(0)[turn % 2];
  real sums[] = {own[0], own[1], own[2]};
#pragma unroll 1
  for (int lanes = 1 << team_log2; lanes < WARP; lanes *= 2) {
    for (real &sum : sums) sum += __shfl_xor_sync(~0u, sum, lanes);
  }
  for (int i = 0; i < GL_OVERLAP_SUMS; i++)
    exchange[i][threadIdx.x / WARP][threadIdx.x % WARP] = sums[i];
  __syncthreads();
  const unsigned sum = threadIdx.x >> team_log2, lane = threadIdx.x & ((1 << team_log2) - 1);
  double total = 0;
  if (sum >= GL_OVERLAP_SUMS) return total;
  for (int warp = 0; warp < WARPS; warp++) total += exchange[sum][warp][lane];
  return total;
}

/* The blocks' sums lie by group, class and block. */
GL_INLINE int64_t blocks_of_group(const gl_overlaps &overlaps) {
  return overlaps.groups == 1 ? overlaps.images * overlaps.launch.parts : overlaps.launch.parts;
}

template <class real, int SLOTS>
GL_INLINE void leave_sums(const gl_overlaps &overlaps, Team team, const LaneSums<real, SLOTS> &sums,
                          double *partials) {
  const uint32_t blocks = blocks_of_group(overlaps), sum = threadIdx.x >> team.log2;
  const int64_t step = (int64_t)blocks * GL_OVERLAP_SUMS;
  partials += blockIdx.x / blocks * (overlaps.classes + 1L) * step +
              (int64_t)(blockIdx.x % blocks) * GL_OVERLAP_SUMS;
  EACH_SLOT(k) {
    const double total = merged(sums.by_class[k], team.log2, k);
    if (sum < GL_OVERLAP_SUMS && k < team.slots) partials[team.class_in(k) * step + sum] = total;
  }
  const double total = merged(sums.further, 0, SLOTS);
  if (threadIdx.x < GL_OVERLAP_SUMS)
    partials[overlaps.classes * step + threadIdx.x] =
        total * (threadIdx.x == GL_EXCESS ? 1 : SURPRISE_UNIT);
}

template <class real, int SLOTS>
__global__ void __launch_bounds__(GL_BLOCK, REAL_IS_FLOAT ? GL_OVERLAP_BLOCKS(SLOTS) : 1)
    add_up_overlaps(const __grid_constant__ gl_overlaps overlaps, double *partials) {
  __shared__ real weights[SLOTS][WARP];
  const BlockSheets sheets(overlaps.launch, false);
  const Team team(overlaps);
  LaneSums<real, SLOTS> sums;
  fill_by_class(overlaps, weights, [&](int column) { return gl_class_weight(&overlaps, column); });
  for (int turn = -1; turn < sheets.count; turn++) {
    await_copies<0>();
    __syncthreads(); /* this sheet is there, and no one still reads the other stage */
    if (turn + 1 < sheets.count) ask_for_sheet(overlaps, sheets.at(overlaps, turn + 1));
    if (turn < 0) continue;
    const Sheet sheet = sheets.at(overlaps, turn);
    const Strands strands(overlaps, sheet, team);
    each_pixel<real>(
        overlaps.kind, sheet, team, [&](gl_overlap_kind kind, uint32_t index, bool is_own) {
          Pixel<real, SLOTS> pixel(overlaps, kind, strands, team, index, is_own);
          real p[SLOTS];
          if (kind.activation == GL_SOFTMAX) {
            sums.add_softmax(overlaps, kind, strands.input, team, index, pixel, weights, p);
          } else if (kind.activation == GL_SIGMOID) {
            sums.add_sigmoids(overlaps, team, pixel, weights, p);
          } else {
            EACH_SLOT(k) p[k] = pixel.x[k];
          }
          sums.add_overlap(kind, p, pixel.y);
        });
  }
  __syncthreads(); /* the sums take the sheets' place */
  leave_sums(overlaps, team, sums, partials);
}

static __global__ void __launch_bounds__(GL_BLOCK)
    finish_overlaps(const __grid_constant__ gl_overlaps overlaps,
                    const __grid_constant__ gl_plan totals, const double *partials,
                    gl_sum_slot *slot) {
  const int64_t blocks = blocks_of_group(overlaps), columns = overlaps.classes + 1;
  double total[GL_OVERLAP_TOTALS] = {};
  for (int64_t term = blockIdx.x * WARPS + threadIdx.x / WARP; term < overlaps.groups * columns;
       term += gridDim.x * WARPS) {
    double sums[GL_OVERLAP_SUMS] = {};
#pragma unroll 8
    for (int64_t block = threadIdx.x % WARP; block < blocks; block += WARP) {
      for (int i = 0; i < GL_OVERLAP_SUMS; i++)
        sums[i] += partials[(term * blocks + block) * GL_OVERLAP_SUMS + i];
    }
    combine_lanes<ADD, GL_OVERLAP_SUMS>(sums, WARP_LOG2);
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
      context, sizeof(gl_sum_slot) + blocks * columns * GL_OVERLAP_SUMS * sizeof(double)));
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
