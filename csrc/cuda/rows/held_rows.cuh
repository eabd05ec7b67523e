/* A short row in its team's registers, which it reaches from a sheet and leaves for one.
 *
 * A lane holds every team-th element, in groups of four. Only its last group can pass the row's
 * end. That one comes first in the tile, so the code for the others needs no tests. */
#ifndef GL_CUDA_ROWS_HELD_ROWS_CUH
#define GL_CUDA_ROWS_HELD_ROWS_CUH

#include "cuda/device/copies.cuh"
#include "cuda/rows/lines.cuh"

/* Where a row of one operand is in shared memory. */
struct StagedRow {
  uint32_t offset, column_step;
  int dtype;

  /* Calls use(read), where read(offset) gives an element. So there is one test for many. */
  template <class Use>
  __device__ __forceinline__ void reading(Use use) const {
    if (dtype == GPULOSS_FLOAT32) {
      use([](uint32_t at) { return staged_at<float>(at); });
    } else if (dtype == GPULOSS_BFLOAT16) {
      use([](uint32_t at) { return gl_bfloat16_in(staged_at<uint16_t>(at), 0); });
    } else {
      use([](uint32_t at) { return float16_in(staged_at<uint16_t>(at)); });
    }
  }

  /* Likewise with write(offset, element). */
  template <class Use>
  __device__ __forceinline__ void writing(Use use) const {
    if (dtype == GPULOSS_FLOAT32) {
      use([](uint32_t at, float x) { staged_at<float>(at) = x; });
    } else if (dtype == GPULOSS_BFLOAT16) {
      use([](uint32_t at, float x) { staged_at<__nv_bfloat16>(at) = __float2bfloat16(x); });
    } else {
      use([](uint32_t at, float x) { staged_at<__half>(at) = __float2half(x); });
    }
  }

  __device__ __forceinline__ uint32_t at(int column) const { return offset + column * column_step; }
};

template <int INPUTS, int COUNT>
struct HeldRow {
  float tiles[INPUTS][COUNT];
  int lane, team_log2, groups, width, label;

  /* The `label` is negative if there is none. */
  __device__ __forceinline__ HeldRow(const gl_plan &plan, int label)
      : lane(team_lane(plan)),
        team_log2(plan.launch.team_log2),
        groups(plan.launch.sheets.groups),
        width((int)plan.width),
        label(label) {}

  __device__ __forceinline__ int column(int e) const {
    return lane + ((e < GL_PACKET ? e + (groups - 1) * GL_PACKET : e - GL_PACKET) << team_log2);
  }

  __device__ __forceinline__ bool is_inside(int e) const {
    return e >= GL_PACKET || column(e) < width;
  }

  /* The element that is in the class's column, or -1. */
  __device__ __forceinline__ int labelled() const {
    if (label < 0 || (label & (1 << team_log2) - 1) != lane) return -1;
    const int index = label >> team_log2, last_group = (groups - 1) * GL_PACKET;
    return index >= last_group ? index - last_group : index + GL_PACKET;
  }

  __device__ __forceinline__ Place place(int e) const { return {column(e), e == labelled()}; }

  /* Of some elements, given a bit for each. */
  __device__ __forceinline__ int first_column(unsigned elements) const {
    const unsigned earlier = elements >> GL_PACKET << GL_PACKET;
    return column(__ffs(earlier ? earlier : elements) - 1);
  }

  /* Calls visit(first element). */
  template <class Visit>
  __device__ __forceinline__ void for_each_group(Visit visit) const {
#pragma unroll
    for (int group = 0; group < COUNT / GL_PACKET; group++) {
      if (group > 0 && group >= groups) break;
      visit(group * GL_PACKET);
    }
  }

  /* Calls visit(e, x) for a group. Rows of two are too common to pay for four. */
  template <class Visit>
  __device__ __forceinline__ void in_group(int first, Visit visit) const {
#pragma unroll
    for (int e = first; e < first + GL_PACKET; e++) {
      if (e == 2 && width <= 2) break;
      float x[INPUTS];
      element_of<INPUTS>(tiles, e, x);
      visit(e, x);
    }
  }

  template <class Visit>
  __device__ __forceinline__ void for_each(Visit visit) const {
    for_each_group([&](int first) { in_group(first, visit); });
  }

  /* Of element e, from that of its group's first. */
  __device__ __forceinline__ uint32_t distance(const StagedRow &row, int e) const {
    return e % GL_PACKET * (row.column_step << team_log2);
  }

  /* Past the row's end, it repeats the last element. */
  template <class Read>
  __device__ __forceinline__ void fill(int input, const StagedRow &row, Read read) {
    for_each_group([&](int first) {
      const uint32_t start = row.at(column(first));
#pragma unroll
      for (int e = first; e < first + GL_PACKET; e++) {
        const uint32_t at = start + distance(row, e);
        tiles[input][e] = read(first == 0 ? min(at, row.at(width - 1)) : at);
      }
    });
  }

  /* For a row whose elements do not matter. Zeros would cost every other row as well. */
  __device__ __forceinline__ void fill_with_anything() {
#pragma unroll
    for (int i = 0; i < INPUTS * COUNT; i++) asm("" : "=f"(tiles[i / COUNT][i % COUNT]));
  }

  /* Writes find(e, x) for each element. */
  template <class Find>
  __device__ __forceinline__ void write(const StagedRow &row, Find find) const {
    for_each_group([&](int first) {
      float found[GL_PACKET] = {};
      in_group(first, [&](int e, const float *x) { found[e - first] = find(e, x); });
      const uint32_t start = row.at(column(first));
      row.writing([&](auto write) {
#pragma unroll
        for (int e = first; e < first + GL_PACKET; e++) {
          if (is_inside(e)) write(start + distance(row, e), found[e - first]);
        }
      });
    });
  }
};

#endif
