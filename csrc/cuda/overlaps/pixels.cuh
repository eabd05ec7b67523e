/* A lane's pixels in registers: their logits and targets, and which of those are kept. */
#ifndef GL_CUDA_OVERLAPS_PIXELS_CUH
#define GL_CUDA_OVERLAPS_PIXELS_CUH

#include "cuda/overlaps/strands.cuh"

template <class real>
struct OverlapFormulas {
#include "formulas/overlaps.h"
};

template <class Lane>
struct Inputs {
  Strand<Lane> input, target, mask;

  __device__ __forceinline__ Inputs(const gl_overlaps &overlaps, uint32_t image, Lane lane)
      : input(overlaps.maps[GL_INPUT], image, lane),
        target(overlaps.maps[GL_TARGET], image, lane),
        mask(overlaps.maps[GL_MASK], image, lane) {}
};

/* What is dropped has y = 0, and a logit that adds nothing. The whole warp calls each method. */
template <class Lane>
struct Pixels {
  using real = typename Lane::real;
  using At = Places<Lane::PIXELS>;
  static constexpr int COUNT = Lane::COUNT, SLOTS = Lane::SLOTS, PIXELS = Lane::PIXELS;
  real x[COUNT], y[COUNT];
  bool keeps[PIXELS];
  unsigned kept; /* a bit per element, which for those without a class goes with the pixel's */
  int labels[PIXELS] = {};
  real sums[PIXELS]; /* of a softmax, whose x is then less the largest */

  __device__ __forceinline__ Pixels(const gl_overlaps &overlaps, gl_overlap_kind kind,
                                    const Inputs<Lane> &inputs, Lane lane, At at) {
    inputs.input.template load<false>(at, lane, -(real)INFINITY, x);
    EACH(j, PIXELS) keeps[j] = at.is_inside(j);
    read_mask(inputs.mask, at);
    if (kind.dense) {
      read_shares(overlaps, kind, inputs.target, lane, at);
    } else {
      read_classes(overlaps, inputs.target, lane, at);
    }
    fill_except(x, kept, kind.activation == GL_SIGMOID ? -(real)INFINITY : (real)0);
  }

  __device__ __forceinline__ void read_mask(const Strand<Lane> &mask, At at) {
    const int dtype = mask.map.dtype;
    if (dtype == GPULOSS_ABSENT) return;
    if (dtype == GPULOSS_UINT8) {
      EACH(j, PIXELS) keeps[j] &= *mask.template find<uint8_t>(at, j) != 0;
      return;
    }
    unsigned bits = 0;
#pragma unroll 1
    for (int j = 0; j < PIXELS; j++)
      bits |= mask_keeps(gl_load(mask.template find<char>(at, j), dtype, 0), dtype) << j;
    EACH(j, PIXELS) keeps[j] &= has_bit(bits, j);
  }

  __device__ __forceinline__ unsigned of_kept_pixels() const {
    unsigned bits = 0;
    EACH(j, PIXELS) bits |= keeps[j] ? WHOLE<SLOTS> << j * SLOTS : 0;
    return bits;
  }

  __device__ __forceinline__ void read_shares(const gl_overlaps &overlaps, gl_overlap_kind kind,
                                              const Strand<Lane> &target, Lane lane, At at) {
    target.template load<true>(at, lane, 0, y);
    unsigned ignored = 0;
    EACH(e, COUNT) ignored |= y[e] == (real)overlaps.ignore_index ? 1u << e : 0;
    ignored &= lane.with_classes();
    if (kind.activation == GL_SOFTMAX) {
      EACH(j, PIXELS) keeps[j] &= !lane.any((ignored >> j * SLOTS & WHOLE<SLOTS>) != 0);
    }
    kept = of_kept_pixels() & ~ignored;
    fill_except(y, kept, (real)0);
  }

  __device__ __forceinline__ void read_classes(const gl_overlaps &overlaps,
                                               const Strand<Lane> &target, Lane lane, At at) {
    const int dtype = target.map.dtype;
    int64_t given[PIXELS];
    if (dtype == GPULOSS_INT64) {
      EACH(j, PIXELS) given[j] = *target.template find<int64_t>(at, j);
    } else if (dtype == GPULOSS_UINT8) {
      EACH(j, PIXELS) given[j] = *target.template find<uint8_t>(at, j);
    } else if (dtype == GPULOSS_INT32) {
      EACH(j, PIXELS) given[j] = *target.template find<int32_t>(at, j);
    } else {
      EACH(j, PIXELS) given[j] = gl_class_in(target.template find<char>(at, j), dtype);
    }
    bool is_bad = false;
    EACH(j, PIXELS) {
      keeps[j] &= given[j] != overlaps.ignore_index;
      is_bad |= keeps[j] & ((uint64_t)given[j] >= (uint64_t)overlaps.classes);
      labels[j] = keeps[j] ? (int)given[j] : 0;
      const bool is_here = keeps[j] & (lane.within_team(labels[j]) == lane.index);
      const float slot = is_here ? (float)(labels[j] >> lane.team_log2) : -1.0f;
      EACH(k, SLOTS) y[j * SLOTS + k] = slot == (float)k;
    }
    if (is_bad) reject_class();
    kept = of_kept_pixels();
  }

  /* A softmax is these, times their pixel's share. */
  __device__ __forceinline__ void exponentiate(Lane lane, real (&powers)[COUNT],
                                               real (&shares)[PIXELS]) {
    EACH(j, PIXELS) {
      real *logits = x + j * SLOTS, *own = powers + j * SLOTS, largest = logits[0];
      EACH(k, SLOTS) largest = fmax(largest, logits[k]);
      largest = lane.template combined<LARGEST>(largest);
      EACH(k, SLOTS) own[k] = softmax_exp(logits[k] -= largest, (real)1);
      sums[j] = lane.template combined<ADD>(sum_of<SLOTS>(own));
      const real share = reciprocal(sums[j]);
      shares[j] = keeps[j] ? share : 0;
    }
  }

  __device__ __forceinline__ real log_sum(int j) const {
    const real near = unit_log1p(sums[j] - 1), far = normal_log(sums[j]);
    return REAL_IS_FLOAT && sums[j] < 2 ? near : far;
  }
};

template <class Lane, class Visit>
GL_INLINE void each_pixel_as(gl_overlap_kind kind, Sheet sheet, Lane lane, Visit visit) {
  const uint32_t own = threadIdx.x >> lane.team_log2,
                 at_once = Lane::PIXELS * GL_BLOCK >> lane.team_log2;
#pragma unroll 1
  for (uint32_t first = 0; first < sheet.pixels; first += at_once)
    visit(kind, lane, Places<Lane::PIXELS>{first + own, sheet.pixels, sheet.stage});
}

/* Calls `visit` with the lane's places in turn. Copies of the loop know the usual kind, and the
 * size of a small team. */
template <class Lane, class Visit>
GL_INLINE void each_pixel(gl_overlap_kind kind, Sheet sheet, Lane lane, Visit visit) {
  using real = typename Lane::real;
  if constexpr (REAL_IS_FLOAT && Lane::SLOTS > 1) {
    if (kind.activation == GL_SOFTMAX && !kind.dense && !kind.squared) {
      constexpr gl_overlap_kind USUAL = {GL_SOFTMAX};
      if (lane.team_log2 == 0) return each_pixel_as(USUAL, sheet, lane.of_team(0), visit);
      if (lane.team_log2 == 1) return each_pixel_as(USUAL, sheet, lane.of_team(1), visit);
      if (lane.team_log2 == 2) return each_pixel_as(USUAL, sheet, lane.of_team(2), visit);
      if (lane.team_log2 == 3) return each_pixel_as(USUAL, sheet, lane.of_team(3), visit);
      return each_pixel_as(USUAL, sheet, lane, visit);
    }
  }
  each_pixel_as(kind, sheet, lane, visit);
}

#endif
