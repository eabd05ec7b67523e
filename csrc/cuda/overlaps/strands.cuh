/* Which elements of a sheet a lane holds, and how it reads and writes them.
 *
 * A team of lanes shares a pixel. Slot k of a lane always holds the class lane + k * team, so the
 * lane can keep its classes' sums or slopes in registers too. With few classes a lane is alone, and
 * holds several pixels at once, among which its branches are shared. */
#ifndef GL_CUDA_OVERLAPS_STRANDS_CUH
#define GL_CUDA_OVERLAPS_STRANDS_CUH

#include "cuda/device/sums.cuh"
#include "cuda/overlaps/map_sheets.cuh"
#include "formulas/prelude.h"

#define EACH(index, count) _Pragma("unroll") for (int index = 0; index < (count); index++)

/* Element e is slot e % SLOTS of pixel e / SLOTS. */
template <class Real, int SLOT_COUNT>
struct Lane {
  using real = Real;
  static constexpr int SLOTS = SLOT_COUNT, PIXELS = REAL_IS_FLOAT ? GL_OVERLAP_PIXELS(SLOTS) : 1,
                       COUNT = SLOTS * PIXELS;
  /* These hold a class in every lane, or else a kernel with fewer slots would serve. */
  static constexpr int FULL_SLOTS = [] {
    int fewer = 1;
#define IF_FEWER(slots) fewer = REAL_IS_FLOAT && slots < SLOTS ? slots : fewer;
    GL_OVERLAP_SLOTS(IF_FEWER)
    return fewer;
  }();
  using Table = real[SLOTS][WARP];

  int team_log2, index;
  int slots;              /* that hold a class */
  int levels = WARP_LOG2; /* a constant that bounds `team_log2` */

  __device__ __forceinline__ explicit Lane(const gl_overlaps &overlaps)
      : team_log2(GL_OVERLAP_PIXELS(SLOTS) > 1 ? 0 : overlaps.launch.team_log2),
        index(within_team(threadIdx.x)),
        slots((overlaps.classes - index + (1 << team_log2) - 1) >> team_log2) {}

  /* For a team of this size, which the compiler then knows. */
  __device__ __forceinline__ Lane of_team(int log2) const {
    Lane same = *this;
    same.team_log2 = same.levels = log2;
    return same;
  }

  __device__ __forceinline__ int within_team(int number) const {
    return number & ((1 << team_log2) - 1);
  }

  __device__ __forceinline__ bool has_class(int e) const {
    return e % SLOTS < FULL_SLOTS || e % SLOTS < slots;
  }

  /* A bit for each element that has. */
  __device__ __forceinline__ unsigned with_classes() const {
    return ((1u << slots) - 1) * (WHOLE<COUNT> / WHOLE<SLOTS>);
  }

  /* The whole warp calls these two. */
  template <Combine HOW>
  __device__ __forceinline__ real combined(real value) const {
    EACH(level, GL_OVERLAP_PIXELS(SLOTS) > 1 ? 0 : WARP_LOG2) {
      if (level == levels) break;
      const real other = __shfl_xor_sync(~0u, value, 1 << level);
      if (level < team_log2) value = HOW == ADD ? value + other : fmax(value, other);
    }
    return value;
  }

  __device__ __forceinline__ bool any(bool is_so) const {
    if (GL_OVERLAP_PIXELS(SLOTS) > 1) return is_so;
    const unsigned lanes = __ballot_sync(~0u, is_so) >> (threadIdx.x % WARP - index);
    return lanes << (WARP - (1 << team_log2)) != 0;
  }

  __device__ __forceinline__ real of_element(const Table &table, int e) const {
    return table[e % SLOTS][index];
  }

  __device__ __forceinline__ real of_class(const Table &table, int column) const {
    return table[column >> team_log2][within_team(column)];
  }

  /* With the whole block, which passes a barrier before it reads the table. */
  template <class Find>
  __device__ __forceinline__ void fill(Table &table, int classes, Find find) const {
#pragma unroll 1
    for (int column = threadIdx.x; column < SLOTS << team_log2; column += GL_BLOCK)
      table[column >> team_log2][within_team(column)] = column < classes ? (real)find(column) : 0;
  }
};

/* A lane's pixels in a sheet. Those past its end read the last one. */
template <int PIXELS>
struct Places {
  uint32_t first, end, stage;

  __device__ __forceinline__ bool is_inside(int j) const { return first + j * GL_BLOCK < end; }
  __device__ __forceinline__ uint32_t pixel(int j) const {
    return min(first + j * GL_BLOCK, end - 1);
  }
};

/* A lane's elements of one map. It keeps their addresses in shared memory, and not offsets, or the
 * compiler would add the two anew under a branch for each. */
template <class Lane>
struct Strand {
  using real = typename Lane::real;
  using At = Places<Lane::PIXELS>;
  static constexpr int COUNT = Lane::COUNT, SLOTS = Lane::SLOTS;
  const gl_map &map;
  uint32_t origin;

  __device__ __forceinline__ Strand(const gl_map &map, uint32_t image, Lane lane)
      : map(map),
        origin(opaque((uint32_t)__cvta_generic_to_shared(staged) + origin_of(map, image) +
                      (map.classes > 1 ? lane.index * map.lines.class_step : 0))) {}

  template <class Element>
  __device__ __forceinline__ Element *find(At at, int j, uint32_t further = 0) const {
    return (Element *)__cvta_shared_to_generic(origin + at.stage +
                                               at.pixel(j) * map.lines.pixel_step + further);
  }

  /* A slot without a class reads the last one with. */
  template <class Element>
  __device__ __forceinline__ void load_as(At at, Lane lane, real (&values)[COUNT]) const {
    const uint32_t step = map.lines.class_step << lane.team_log2, last = (lane.slots - 1) * step;
    EACH(e, COUNT) {
      const uint32_t further = e % SLOTS * step;
      values[e] = (real)*find<Element>(at, e / SLOTS,
                                       e % SLOTS < Lane::FULL_SLOTS ? further : min(further, last));
    }
  }

  template <bool INTEGERS>
  __device__ __forceinline__ void load(At at, Lane lane, real padding,
                                       real (&values)[COUNT]) const {
    if (map.dtype == GPULOSS_BFLOAT16) {
      load_as<__nv_bfloat16>(at, lane, values);
    } else if (map.dtype == GPULOSS_FLOAT16) {
      load_as<__half>(at, lane, values);
    } else if (map.dtype == GPULOSS_FLOAT32 || (REAL_IS_FLOAT && !INTEGERS)) {
      load_as<float>(at, lane, values);
    } else if (!REAL_IS_FLOAT && (map.dtype == GPULOSS_FLOAT64 || !INTEGERS)) {
      load_as<double>(at, lane, values);
    } else if (map.dtype == GPULOSS_UINT8) {
      load_as<uint8_t>(at, lane, values);
    } else if (map.dtype == GPULOSS_INT8) {
      load_as<int8_t>(at, lane, values);
    } else if (map.dtype == GPULOSS_INT16) {
      load_as<int16_t>(at, lane, values);
    } else if (map.dtype == GPULOSS_INT32) {
      load_as<int32_t>(at, lane, values);
    } else {
      load_as<int64_t>(at, lane, values);
    }
    EACH(e, COUNT) values[e] = lane.has_class(e) ? values[e] : padding;
  }

  template <class Convert>
  __device__ __forceinline__ void store_as(At at, Lane lane, Convert element_in) const {
    const uint32_t step = map.lines.class_step << lane.team_log2;
    at.stage = 0;
    EACH(j, Lane::PIXELS) {
      if (!at.is_inside(j)) break;
      EACH(k, SLOTS) {
        auto element = element_in(j * SLOTS + k);
        if (lane.has_class(k)) *find<decltype(element)>(at, j, k * step) = element;
      }
    }
  }

  __device__ __forceinline__ void store(At at, Lane lane, const real (&values)[COUNT]) const {
    if (map.dtype == GPULOSS_FLOAT32) {
      store_as(at, lane, [&](int e) { return (float)values[e]; });
    } else if constexpr (REAL_IS_FLOAT) {
      uint32_t words[COUNT / 2];
      pack_halves<COUNT>(map.dtype, values, words);
      store_as(at, lane, [&](int e) { return (uint16_t)(words[e / 2] >> e % 2 * 16); });
    } else if (map.dtype == GPULOSS_BFLOAT16) {
      store_as(at, lane, [&](int e) { return (__nv_bfloat16)values[e]; });
    } else if (map.dtype == GPULOSS_FLOAT16) {
      store_as(at, lane, [&](int e) { return (__half)values[e]; });
    } else {
      store_as(at, lane, [&](int e) { return values[e]; });
    }
  }
};

#endif
