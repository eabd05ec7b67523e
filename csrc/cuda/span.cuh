/* Which elements a thread works on. A tile is the part of one row that it holds in registers, and a
 * span says where that is.
 *
 * PLAIN is gl_launch.plain at compile time: those kernels drop all code for other layouts. */
#ifndef GL_CUDA_SPAN_CUH
#define GL_CUDA_SPAN_CUH

#include "core/plan.h"

template <class real, int FLOATS = GL_TILE>
constexpr int TILE = sizeof(real) == sizeof(float) ? FLOATS : GL_PACKET;

template <int COUNT>
constexpr unsigned WHOLE = ~0u >> (32 - COUNT);

/* Element e is at column + e / GL_PACKET * packet_step + e % GL_PACKET * element_step. */
template <int COUNT, bool PLAIN>
struct Span {
  gl_row row;
  int64_t column;
  int element_step, packet_step;
  unsigned inside; /* a bit per element that lies within the row */
};

GL_INLINE bool has_bit(unsigned bits, int index) { return (bits >> index & 1) != 0; }

GL_INLINE int team_lane(const gl_plan &plan) {
  return (int)threadIdx.x & ((1 << plan.launch.team_log2) - 1);
}

/* This thread's team among all in the grid, and how many those are. */
GL_INLINE int64_t team_index(const gl_plan &plan) {
  return ((int64_t)blockIdx.x * blockDim.x + threadIdx.x) >> plan.launch.team_log2;
}
GL_INLINE int64_t team_count(const gl_plan &plan) {
  return ((int64_t)gridDim.x * blockDim.x) >> plan.launch.team_log2;
}

template <bool PLAIN>
GL_INLINE gl_row row_at(const gl_plan &plan, int64_t index) {
  return PLAIN ? gl_row{index, 0} : gl_split_row(&plan, index);
}

template <bool PLAIN>
GL_INLINE int64_t offset_of(const gl_plan &plan, const gl_operand &operand, gl_row row) {
  return PLAIN ? row.inner * operand.row_strides[0] : gl_row_offset(&plan, &operand, row);
}

template <int COUNT, bool PLAIN>
GL_INLINE Span<COUNT, PLAIN> span_of(const gl_plan &plan, gl_row row, int64_t chunk) {
  const int team_log2 = plan.launch.team_log2, team = 1 << team_log2, length = COUNT * team;
  const bool packets = PLAIN || plan.launch.packets;
  const int64_t column = chunk * length + team_lane(plan) * (packets ? GL_PACKET : 1);
  Span<COUNT, PLAIN> span = {row, column, packets ? 1 : team, GL_PACKET * team, WHOLE<COUNT>};
  if (chunk < plan.launch.chunks - 1) return span;
  const int left = max(0, (int)(plan.width - column));
  const int count = packets ? (left >> team_log2 & -GL_PACKET) +
                                  min(left & (span.packet_step - 1), (int)GL_PACKET)
                            : (left + team - 1) >> team_log2;
  span.inside = count ? ~0u >> (32 - count) : 0;
  return span;
}

/* Where rows need not be whole, every chunk of every row is a unit of work. */
struct Unit {
  int64_t row, chunk;
};

GL_INLINE Unit unit_at(const gl_plan &plan, int64_t index) {
  if (plan.rows == 1) return {0, index};
  if (plan.launch.chunks == 1) return {index, 0};
  const int64_t row = (int64_t)((uint64_t)index / (uint64_t)plan.launch.chunks);
  return {row, index - row * plan.launch.chunks};
}

/* The index in `operand` of a span's element e, for code that takes them one at a time. */
template <int COUNT, bool PLAIN>
GL_INLINE int64_t index_of(const gl_plan &plan, const gl_operand &operand, Span<COUNT, PLAIN> span, int e) {
  const int64_t column =
      span.column + (e / GL_PACKET * span.packet_step + e % GL_PACKET * span.element_step);
  return offset_of<PLAIN>(plan, operand, span.row) + column * operand.column_stride;
}

#endif
