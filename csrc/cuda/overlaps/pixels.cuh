/* One pixel in the registers of a team of lanes. Slot k of a lane holds the class lane + k * team,
 * for every pixel, so a lane can keep its classes' sums or slopes in registers too. */
#ifndef GL_CUDA_OVERLAPS_PIXELS_CUH
#define GL_CUDA_OVERLAPS_PIXELS_CUH

#include "cuda/device/sums.cuh"
#include "cuda/device/tile.cuh"
#include "cuda/overlaps/map_sheets.cuh"
#include "formulas/prelude.h"

template <class real>
struct OverlapFormulas {
#include "formulas/overlaps.h"
};

#define EACH_SLOT(k) _Pragma("unroll") for (int k = 0; k < SLOTS; k++)

struct Team {
  int log2, lane;
  int slots; /* that hold a class in this lane */

  __device__ __forceinline__ explicit Team(const gl_overlaps &overlaps)
      : log2(overlaps.launch.team_log2),
        lane(threadIdx.x & ((1 << log2) - 1)),
        slots((overlaps.classes - lane + (1 << log2) - 1) >> log2) {}

  __device__ __forceinline__ int class_in(int slot) const { return lane + (slot << log2); }

  template <Combine HOW, class real>
  __device__ __forceinline__ real combined(real value) const {
#pragma unroll 1
    for (int lanes = 1 << log2 >> 1; lanes > 0; lanes >>= 1) {
      const real other = __shfl_xor_sync(~0u, value, lanes);
      value = HOW == ADD ? value + other : fmax(value, other);
    }
    return value;
  }

  __device__ __forceinline__ bool any(bool is_so) const {
    const unsigned lanes = __ballot_sync(~0u, is_so) >> (threadIdx.x % WARP - lane);
    return lanes << (WARP - (1 << log2)) != 0;
  }
};

/* A number for each class, by slot and lane. The block passes a barrier before it reads one. */
template <class real, int SLOTS, class Find>
GL_INLINE void fill_by_class(const gl_overlaps &overlaps, real (&table)[SLOTS][WARP], Find find) {
  const int log2 = overlaps.launch.team_log2;
#pragma unroll 1
  for (int column = threadIdx.x; column < SLOTS << log2; column += GL_BLOCK)
    table[column >> log2][column & ((1 << log2) - 1)] =
        column < overlaps.classes ? (real)find(column) : 0;
}

/* The slots that hold a class in every lane, since otherwise a kernel with fewer would serve. */
template <class real, int SLOTS>
constexpr int FULL_SLOTS = [] {
  int fewer = 1;
#define IF_FEWER(slots) fewer = REAL_IS_FLOAT && slots < SLOTS ? slots : fewer;
  GL_OVERLAP_SLOTS(IF_FEWER)
  return fewer;
}();

/* A lane's elements of one map. It keeps their addresses in shared memory, and not offsets, or the
 * compiler would add the two anew under a branch for each slot. */
struct Strand {
  uint32_t origin, pixel_step, slot_step;
  int dtype;

  __device__ __forceinline__ Strand(const gl_map &map, Sheet sheet, uint32_t stage, Team team)
      : origin(opaque((uint32_t)__cvta_generic_to_shared(staged) + origin_of(map, sheet) + stage +
                      (map.classes > 1 ? team.lane * map.lines.class_step : 0))),
        pixel_step(map.lines.pixel_step),
        slot_step(map.lines.class_step << team.log2),
        dtype(map.dtype) {}

  template <class Element>
  GL_INLINE Element &at(uint32_t address) {
    return *(Element *)__cvta_shared_to_generic(address);
  }

  __device__ __forceinline__ uint32_t address_of(uint32_t pixel, int slot = 0) const {
    return origin + pixel * pixel_step + slot * slot_step;
  }

  /* A slot without a class reads the first one again. */
  template <class Element, class real, int SLOTS>
  __device__ __forceinline__ void load_as(uint32_t pixel, int slots, real (&values)[SLOTS]) const {
    EACH_SLOT(k) {
      const bool is_full = k < FULL_SLOTS<real, SLOTS> || k < slots;
      values[k] = (real)at<Element>(is_full ? address_of(pixel, k) : address_of(pixel));
    }
  }

  template <bool INTEGERS, class real, int SLOTS>
  __device__ __forceinline__ void load(uint32_t pixel, int slots, real padding,
                                       real (&values)[SLOTS]) const {
    if (dtype == GPULOSS_BFLOAT16) {
      load_as<__nv_bfloat16>(pixel, slots, values);
    } else if (dtype == GPULOSS_FLOAT16) {
      load_as<__half>(pixel, slots, values);
    } else if (dtype == GPULOSS_FLOAT32 || (REAL_IS_FLOAT && !INTEGERS)) {
      load_as<float>(pixel, slots, values);
    } else if (!REAL_IS_FLOAT && (dtype == GPULOSS_FLOAT64 || !INTEGERS)) {
      load_as<double>(pixel, slots, values);
    } else if (dtype == GPULOSS_UINT8) {
      load_as<uint8_t>(pixel, slots, values);
    } else if (dtype == GPULOSS_INT8) {
      load_as<int8_t>(pixel, slots, values);
    } else if (dtype == GPULOSS_INT16) {
      load_as<int16_t>(pixel, slots, values);
    } else if (dtype == GPULOSS_INT32) {
      load_as<int32_t>(pixel, slots, values);
    } else {
      load_as<int64_t>(pixel, slots, values);
    }
    EACH_SLOT(k) values[k] = k < FULL_SLOTS<real, SLOTS> || k < slots ? values[k] : padding;
  }

  /* Of a floating map, for the team's first lane. */
  template <class real>
  __device__ __forceinline__ real load_class(uint32_t pixel, int column, Team team) const {
    Strand own = *this;
    own.origin += column * (slot_step >> team.log2);
    real value[1];
    own.load<false>(pixel, 1, (real)0, value);
    return value[0];
  }

  template <class real, int SLOTS, class Convert>
  __device__ __forceinline__ void store_as(uint32_t pixel, int slots, Convert element_in) const {
    EACH_SLOT(k) {
      const auto element = element_in(k);
      if (k < FULL_SLOTS<real, SLOTS> || k < slots)
        at<std::remove_const_t<decltype(element)>>(address_of(pixel, k)) = element;
    }
  }

  /* Halves are converted in pairs. */
  template <class real, int SLOTS>
  __device__ __forceinline__ void store(uint32_t pixel, int slots,
                                        const real (&values)[SLOTS]) const {
    if (dtype == GPULOSS_FLOAT32) {
      store_as<real, SLOTS>(pixel, slots, [&](int k) { return (float)values[k]; });
    } else if constexpr (REAL_IS_FLOAT && SLOTS % 2 == 0) {
      uint32_t words[SLOTS / 2];
      pack_halves<SLOTS>(dtype, values, words);
      store_as<real, SLOTS>(pixel, slots,
                            [&](int k) { return (uint16_t)(words[k / 2] >> k % 2 * 16); });
    } else if (dtype == GPULOSS_BFLOAT16) {
      store_as<real, SLOTS>(pixel, slots, [&](int k) { return (__nv_bfloat16)values[k]; });
    } else if (REAL_IS_FLOAT || dtype == GPULOSS_FLOAT16) {
      store_as<real, SLOTS>(pixel, slots, [&](int k) { return (__half)values[k]; });
    } else {
      store_as<real, SLOTS>(pixel, slots, [&](int k) { return (double)values[k]; });
    }
  }
};

/* A sheet's inputs, as a lane sees them. */
struct Strands {
  Strand input, target, mask;

  __device__ __forceinline__ Strands(const gl_overlaps &overlaps, Sheet sheet, Team team)
      : input(overlaps.maps[GL_INPUT], sheet, sheet.stage, team),
        target(overlaps.maps[GL_TARGET], sheet, sheet.stage, team),
        mask(overlaps.maps[GL_MASK], sheet, sheet.stage, team) {}
};

/* What is dropped has y = 0, and a logit that adds nothing. The whole warp calls each method. */
template <class real, int SLOTS>
struct Pixel {
  real x[SLOTS], y[SLOTS];
  unsigned kept; /* a bit per slot, which for those without a class goes with the pixel's */
  int label;
  real largest, sum; /* of a softmax, whose x is then less the largest */

  /* A team past the sheet's end reads the last pixel, and drops it. */
  __device__ __forceinline__ Pixel(const gl_overlaps &overlaps, gl_overlap_kind kind,
                                   const Strands &strands, Team team, uint32_t pixel,
                                   bool is_inside) {
    strands.input.load<false>(pixel, team.slots, -(real)INFINITY, x);
    bool keeps = is_inside;
    if (strands.mask.dtype != GPULOSS_ABSENT)
      keeps &= mask_keeps(
          gl_load(&Strand::at<char>(strands.mask.address_of(pixel)), strands.mask.dtype, 0),
          strands.mask.dtype);
    if (kind.dense) {
      read_shares(overlaps, kind, strands.target, team, pixel, keeps);
    } else {
      read_class(overlaps, strands.target, team, pixel, keeps);
    }
    fill_except(x, kept, kind.activation == GL_SIGMOID ? -(real)INFINITY : (real)0);
  }

  __device__ __forceinline__ void read_shares(const gl_overlaps &overlaps, gl_overlap_kind kind,
                                              Strand target, Team team, uint32_t pixel,
                                              bool keeps) {
    target.load<true>(pixel, team.slots, (real)0, y);
    unsigned ignored = 0;
    EACH_SLOT(k) ignored |= y[k] == (real)overlaps.ignore_index ? 1u << k : 0;
    ignored &= (1u << team.slots) - 1;
    if (kind.activation == GL_SOFTMAX) keeps &= !team.any(ignored != 0);
    kept = keeps ? WHOLE<SLOTS> & ~ignored : 0;
    label = 0;
    fill_except(y, kept, (real)0);
  }

  __device__ __forceinline__ void read_class(const gl_overlaps &overlaps, Strand target, Team team,
                                             uint32_t pixel, bool keeps) {
    const int64_t given = gl_class_in(&Strand::at<char>(target.address_of(pixel)), target.dtype);
    keeps &= given != overlaps.ignore_index;
    if (keeps && (uint64_t)given >= (uint64_t)overlaps.classes) reject_class();
    kept = keeps ? WHOLE<SLOTS> : 0;
    label = keeps ? (int)given : 0;
    const int from_lane = label - team.lane;
    const bool is_here = keeps && (from_lane & ((1 << team.log2) - 1)) == 0;
    const float slot = is_here ? (float)(from_lane >> team.log2) : -1.0f;
    EACH_SLOT(k) y[k] = slot == (float)k;
  }

  __device__ __forceinline__ real log_sum() const {
    return REAL_IS_FLOAT && sum < 2 ? unit_log1p(sum - 1) : normal_log(sum);
  }

  __device__ __forceinline__ void softmax(Team team, real (&p)[SLOTS]) {
    largest = x[0];
    EACH_SLOT(k) largest = fmax(largest, x[k]);
    largest = team.combined<LARGEST>(largest);
    EACH_SLOT(k) p[k] = softmax_exp(x[k] -= largest, (real)1);
    sum = team.combined<ADD>(sum_of<SLOTS>(p));
    const real share = kept ? reciprocal(sum) : 0;
    EACH_SLOT(k) p[k] *= share;
  }
};

template <class Visit>
GL_INLINE void each_pixel_as(gl_overlap_kind kind, Sheet sheet, Team team, Visit visit) {
  const uint32_t within_warp = threadIdx.x % WARP >> team.log2;
#pragma unroll 1
  for (uint32_t pixel = threadIdx.x >> team.log2; pixel - within_warp < sheet.pixels;
       pixel += GL_BLOCK >> team.log2)
    visit(kind, min(pixel, sheet.pixels - 1), pixel < sheet.pixels);
}

/* Calls `visit` with each of the team's pixels, and whether that is its own. The usual kind gets a
 * copy of the loop without the others' branches. */
template <class real, class Visit>
GL_INLINE void each_pixel(gl_overlap_kind kind, Sheet sheet, Team team, Visit visit) {
  if (REAL_IS_FLOAT && kind.activation == GL_SOFTMAX && !kind.dense && !kind.squared) {
    each_pixel_as({GL_SOFTMAX}, sheet, team, visit);
  } else {
    each_pixel_as(kind, sheet, team, visit);
  }
}

#endif
