/* Which elements a thread works on. A tile is the part of one row that it holds in registers, and a
 * span says where that is.
 *
 * PLAIN is gl_launch.plain at compile time: those kernels drop all code for other layouts. */
#ifndef GL_CUDA_SPAN_CUH
#define GL_CUDA_SPAN_CUH

#include <type_traits>

#include "core/plan.h"

/* Counts rows, columns or chunks. Offsets in memory always have 64 bits. */
template <bool PLAIN>
using Index = std::conditional_t<PLAIN, uint32_t, int64_t>;

template <class real, int FLOATS = GL_TILE>
constexpr int TILE = sizeof(real) == sizeof(float) ? FLOATS : GL_PACKET;

template <int COUNT>
constexpr unsigned WHOLE = ~0u >> (32 - COUNT);

/* Element e is at column + e / GL_PACKET * GL_PACKET * team + e % GL_PACKET * element_step. */
template <int COUNT, bool PLAIN>
struct Span {
  gl_row row;
  Index<PLAIN> column;
  int element_step, team;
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
  return PLAIN ? gl_row{(uint32_t)index, 0} : gl_split_row(&plan, index);
}

template <bool PLAIN>
GL_INLINE int64_t offset_of(const gl_plan &plan, const gl_operand &operand, gl_row row) {
  return PLAIN ? row.inner * operand.row_strides[0] : gl_row_offset(&plan, &operand, row);
}

template <int COUNT, bool PLAIN>
GL_INLINE Span<COUNT, PLAIN> span_of(const gl_plan &plan, gl_row row, Index<PLAIN> chunk) {
  const int team_log2 = plan.launch.team_log2, team = 1 << team_log2, length = COUNT * team;
  const bool packets = PLAIN || plan.launch.packets;
  const Index<PLAIN> column = chunk * length + team_lane(plan) * (packets ? GL_PACKET : 1);
  Span<COUNT, PLAIN> span = {row, column, packets ? 1 : team, team, WHOLE<COUNT>};
  if (chunk + 1 < (Index<PLAIN>)plan.launch.chunks) return span;
  const int left = max(0, (int)(plan.width - column));
  const int count = packets ? (left >> team_log2 & -GL_PACKET) +
                                  min(left & (GL_PACKET * team - 1), (int)GL_PACKET)
                            : (left + team - 1) >> team_log2;
  span.inside = count ? ~0u >> (32 - count) : 0;
  return span;
}

/* Who holds a column: a lane of the team, and a bit of its tile, or 0 outside this chunk. */
struct Seat {
  int lane;
  unsigned bit;
};

template <int COUNT, bool PLAIN>
GL_INLINE Seat seat_of(const gl_plan &plan, Index<PLAIN> column, Index<PLAIN> chunk) {
  const int team_log2 = plan.launch.team_log2, lanes = (1 << team_log2) - 1;
  const std::make_unsigned_t<Index<PLAIN>> distance = column - chunk * (COUNT << team_log2);
  if (distance >= (unsigned)(COUNT << team_log2)) return {0, 0};
  const unsigned offset = (unsigned)distance, packet = offset / GL_PACKET;
  if (!PLAIN && !plan.launch.packets) return {(int)offset & lanes, 1u << (offset >> team_log2)};
  return {(int)packet & lanes, 1u << ((packet >> team_log2) * GL_PACKET + offset % GL_PACKET)};
}

/* Where rows need not be whole, every chunk of every row is a unit of work. */
template <bool PLAIN>
struct Unit {
  Index<PLAIN> row, chunk;
};

template <bool PLAIN>
GL_INLINE Unit<PLAIN> unit_at(const gl_plan &plan, Index<PLAIN> index) {
  if (plan.rows == 1) return {0, index};
  using Unsigned = std::make_unsigned_t<Index<PLAIN>>;
  const Index<PLAIN> chunks = plan.launch.chunks, row = (Unsigned)index / (Unsigned)chunks;
  return {row, index - row * chunks};
}

#define FOR_EACH_UNIT(PLAIN, plan, unit)     \
  for (Index<PLAIN> unit = team_index(plan); \
       unit < (Index<PLAIN>)((plan).rows * (plan).launch.chunks); unit += team_count(plan))

/* The index in `operand` of a span's element e, for code that takes them one at a time. */
template <int COUNT, bool PLAIN>
GL_INLINE int64_t index_of(const gl_plan &plan, const gl_operand &operand, Span<COUNT, PLAIN> span,
                           int e) {
  const Index<PLAIN> column =
      span.column + (e / GL_PACKET * GL_PACKET * span.team + e % GL_PACKET * span.element_step);
  return offset_of<PLAIN>(plan, operand, span.row) + column * (Index<PLAIN>)operand.column_stride;
}

#endif
