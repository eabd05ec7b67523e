/* Which elements a thread works on. A tile is the part of one row that it holds in registers, and a
 * span says where that is.
 *
 * PLAIN is gl_launch.plain at compile time: those kernels drop all code for other layouts. */
#ifndef GL_CUDA_DEVICE_SPAN_CUH
#define GL_CUDA_DEVICE_SPAN_CUH

#include <type_traits>

#include "core/plan/plan.h"

/* Counts rows, columns or chunks. Offsets in memory always have 64 bits. */
template <bool PLAIN>
using Index = std::conditional_t<PLAIN, uint32_t, int64_t>;

template <class real, int FLOATS = GL_TILE>
constexpr int TILE = sizeof(real) == sizeof(float) ? FLOATS : GL_PACKET;

template <int COUNT>
constexpr unsigned WHOLE = ~0u >> (32 - COUNT);

/* Element e is at column + e / GL_PACKET * GL_PACKET * team + e % GL_PACKET * element_step,
 * or with packets of `eights`, at column + e / 8 * 8 * team + e % 8. */
template <int COUNT, bool PLAIN>
struct Span {
  gl_row row;
  Index<PLAIN> column;
  int element_step, team;
  unsigned inside; /* a bit per element that lies within the row */
  bool eights = false;
  int alike = GPULOSS_ABSENT; /* see gl_launch */
  bool any_phase = false;     /* an input's packets may be unaligned */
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

/* By what the planner gave to prepare_division. */
GL_INLINE uint32_t divided(const gl_plan &plan, uint32_t number) {
  return __umulhi(2 * number, plan.launch.row_inverse) >> plan.launch.row_log2;
}

template <bool PLAIN>
GL_INLINE gl_row row_at(const gl_plan &plan, int64_t index) {
  if (!PLAIN) return gl_split_row(&plan, index);
  const uint32_t outer = divided(plan, (uint32_t)index);
  return {(uint32_t)index - outer * (uint32_t)plan.row_sizes[0], outer};
}

template <bool PLAIN>
GL_INLINE int64_t offset_of(const gl_plan &plan, const gl_operand &operand, gl_row row) {
  if (!PLAIN) return gl_row_offset(&plan, &operand, row);
  return row.inner * operand.row_strides[0] + row.outer * operand.row_strides[1];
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
GL_INLINE Unit<PLAIN> unit_at(const gl_plan &plan, Index<PLAIN> index, Index<PLAIN> chunks) {
  if (plan.rows == 1) return {0, index};
  using Unsigned = std::make_unsigned_t<Index<PLAIN>>;
  const Index<PLAIN> row = (Unsigned)index / (Unsigned)chunks;
  return {row, index - row * chunks};
}

/* Of a pointwise plan, which is PLAIN only with one row axis. */
template <int COUNT, bool PLAIN>
GL_INLINE Span<COUNT, PLAIN> span_of_unit(const gl_plan &plan, Index<PLAIN> index) {
  const auto unit = unit_at<PLAIN>(plan, index, plan.launch.chunks);
  const gl_row row = PLAIN ? gl_row{(int64_t)unit.row, 0} : gl_split_row(&plan, unit.row);
  return span_of<COUNT, PLAIN>(plan, row, unit.chunk);
}

#define FOR_EACH_UNIT(PLAIN, plan, unit) FOR_EACH_UNIT_FROM(team_index(plan), PLAIN, plan, unit)
#define FOR_EACH_UNIT_FROM(first, PLAIN, plan, unit)                                         \
  for (Index<PLAIN> unit = first; unit < (Index<PLAIN>)((plan).rows * (plan).launch.chunks); \
       unit += team_count(plan))

template <int COUNT, bool PLAIN>
GL_INLINE Index<PLAIN> column_of(Span<COUNT, PLAIN> span, int e) {
  const int within = span.eights ? e % 8 : e % GL_PACKET;
  return span.column + ((e - within) * span.team + within * span.element_step);
}

/* The index in `operand` of a span's element e, for code that takes them one at a time. */
template <int COUNT, bool PLAIN>
GL_INLINE int64_t index_of(const gl_plan &plan, const gl_operand &operand, Span<COUNT, PLAIN> span,
                           int e) {
  return offset_of<PLAIN>(plan, operand, span.row) +
         column_of(span, e) * (Index<PLAIN>)operand.column_stride;
}

#endif
