/* A short row in its team's registers, which it reaches from a sheet and leaves for one.
 *
 * A lane holds its elements in groups of four: a packet where the rows have whole ones, and
 * otherwise every team-th element. Only its last group can pass the row's end. That one comes first
 * in the tile, so the code for the others needs no tests. */
#ifndef GL_CUDA_ROWS_HELD_ROWS_CUH
#define GL_CUDA_ROWS_HELD_ROWS_CUH

#include "cuda/device/copies.cuh"
#include "cuda/rows/lines.cuh"

/* Moves elements of one dtype between shared memory and floats. */
template <int DTYPE>
struct StagedElements {
  static constexpr bool ARE_FLOATS = DTYPE == GPULOSS_FLOAT32;

  GL_INLINE float read(uint32_t at) {
    if constexpr (ARE_FLOATS) return staged_at<float>(at);
    const uint32_t bits = staged_at<uint16_t>(at);
    return DTYPE == GPULOSS_BFLOAT16 ? gl_bfloat16_in(bits, 0) : float16_in(bits);
  }

  GL_INLINE void write(uint32_t at, float x) {
    if constexpr (ARE_FLOATS) {
      staged_at<float>(at) = x;
    } else if constexpr (DTYPE == GPULOSS_BFLOAT16) {
      staged_at<__nv_bfloat16>(at) = __float2bfloat16(x);
    } else {
      staged_at<__half>(at) = __float2half(x);
    }
  }

  GL_INLINE void read_packet(uint32_t at, float *x) {
    if constexpr (ARE_FLOATS) {
      const float4 packet = staged_at<float4>(at);
      x[0] = packet.x, x[1] = packet.y, x[2] = packet.z, x[3] = packet.w;
    } else {
      const uint2 packet = staged_at<uint2>(at);
      const uint32_t words[] = {packet.x, packet.y};
      widen<GL_PACKET>(DTYPE, words, x);
    }
  }

  GL_INLINE void write_packet(uint32_t at, const float *x) {
    if constexpr (ARE_FLOATS) {
      staged_at<float4>(at) = {x[0], x[1], x[2], x[3]};
    } else {
      uint32_t words[2];
      pack_halves<GL_PACKET>(DTYPE, x, words);
      staged_at<uint2>(at) = {words[0], words[1]};
    }
  }
};

/* Where a row of one operand is in shared memory. */
struct StagedRow {
  const gl_sheet_part &part;
  uint32_t offset;
  int dtype;

  /* Calls use(elements) with the StagedElements of its dtype. So there is one test for many. */
  template <class Use>
  __device__ __forceinline__ void with_elements(Use use) const {
    if (dtype == GPULOSS_FLOAT32) {
      use(StagedElements<GPULOSS_FLOAT32>());
    } else if (dtype == GPULOSS_BFLOAT16) {
      use(StagedElements<GPULOSS_BFLOAT16>());
    } else {
      use(StagedElements<GPULOSS_FLOAT16>());
    }
  }

  __device__ __forceinline__ uint32_t at(int column) const {
    return offset + column * part.column_step;
  }
};

/* For elements that do not matter. Zeros would cost the rows in which they do as well. */
template <int COUNT>
GL_INLINE void fill_with_anything(float *elements) {
#pragma unroll
  for (int e = 0; e < COUNT; e++) asm("" : "=f"(elements[e]));
}

/* A lane's columns, which are the same in every row. */
struct HeldColumns {
  const gl_sheets &sheets;
  int first, last_inside; /* the second counts elements of the last group */

  __device__ __forceinline__ explicit HeldColumns(const gl_plan &plan)
      : sheets(plan.launch.sheets), first(opaque(team_lane(plan) << sheets.lane_log2)) {
    const int left = (int)plan.width - first - sheets.last_column;
    last_inside = opaque((left + (1 << sheets.step_log2) - 1) >> sheets.step_log2);
  }

  __device__ __forceinline__ int column(int e) const {
    const int group = e < GL_PACKET ? sheets.last_column : (e / GL_PACKET - 1) << sheets.group_log2;
    return first + group + (e % GL_PACKET << sheets.step_log2);
  }

  __device__ __forceinline__ bool is_inside(int e) const {
    return e >= GL_PACKET || e < last_inside;
  }

  /* The element that is in this column, or a negative number. */
  __device__ __forceinline__ int element_in(int column) const {
    const int group = column >> sheets.group_log2, within = column >> sheets.step_log2 & 3;
    if (column < 0 || column != first + (group << sheets.group_log2) + (within << sheets.step_log2))
      return -1;
    return column >= sheets.last_column ? within : (group + 1) * GL_PACKET + within;
  }

  /* Of some elements, given a bit for each. */
  __device__ __forceinline__ int first_column(unsigned elements) const {
    const unsigned earlier = elements >> GL_PACKET << GL_PACKET;
    return column(__ffs(earlier ? earlier : elements) - 1);
  }
};

template <int INPUTS, int COUNT>
struct HeldRow : HeldColumns {
  float tiles[INPUTS][COUNT];
  int width, label, labelled; /* the class, and its element in this lane; negative if none */

  __device__ __forceinline__ HeldRow(const gl_plan &plan, const HeldColumns &columns, int label)
      : HeldColumns(columns), width((int)plan.width), label(label), labelled(element_in(label)) {}

  __device__ __forceinline__ Place place(int e) const { return {column(e), e == labelled}; }

  /* Calls visit(first element). */
  template <class Visit>
  __device__ __forceinline__ void for_each_group(Visit visit) const {
#pragma unroll
    for (int group = 0; group < COUNT / GL_PACKET; group++) {
      if (group > 0 && group >= sheets.groups) break;
      visit(group * GL_PACKET);
    }
  }

  /* Calls visit(e) for a group. Rows of two are too common to pay for four. */
  template <class Visit>
  __device__ __forceinline__ void in_group(int start, Visit visit) const {
#pragma unroll
    for (int e = start; e < start + GL_PACKET; e++) {
      if (e == 2 && width <= 2) break;
      visit(e);
    }
  }

  /* Calls visit(e, x). */
  template <class Visit>
  __device__ __forceinline__ void for_each(Visit visit) const {
    for_each_group([&](int start) {
      in_group(start, [&](int e) {
        float x[INPUTS];
        element_of<INPUTS>(tiles, e, x);
        visit(e, x);
      });
    });
  }

  __device__ __forceinline__ void clear(float *tile) const {
    for_each_group([&](int start) { in_group(start, [&](int e) { tile[e] = 0; }); });
  }

  /* Calls move_packet(e, offset) or move(e, offset) for all that is inside the row. */
  template <class MovePacket, class Move>
  __device__ __forceinline__ void for_each_place(const StagedRow &row, MovePacket move_packet,
                                                 Move move) const {
    const uint32_t own = row.at(first);
    const auto group_at = [&](int e) {
      return own + (e == 0 ? row.part.last_group : (e / GL_PACKET - 1) * row.part.group_step);
    };
    if (sheets.lane_log2 > 0) {
      for_each_group([&](int e) {
        if (is_inside(e)) move_packet(e, group_at(e));
      });
    } else {
      for_each_group([&](int start) {
        uint32_t at = group_at(start);
#pragma unroll
        for (int e = start; e < start + GL_PACKET; e++, at += row.part.element_step) {
          if (is_inside(e)) move(e, at);
        }
      });
    }
  }

  template <class Elements>
  __device__ __forceinline__ void read(const StagedRow &row, Elements, float *tile) const {
    for_each_place(
        row, [&](int e, uint32_t at) { Elements::read_packet(at, tile + e); },
        [&](int e, uint32_t at) { tile[e] = Elements::read(at); });
  }

  template <class Elements>
  __device__ __forceinline__ void write(const StagedRow &row, Elements, const float *tile) const {
    for_each_place(
        row, [&](int e, uint32_t at) { Elements::write_packet(at, tile + e); },
        [&](int e, uint32_t at) { Elements::write(at, tile[e]); });
  }
};

#endif
