/* A row as the kernels cut it up. In a PLAIN kernel it has a body of whole aligned packets, between
 * a head and a tail that are shorter than one. */
#ifndef GL_CUDA_ROWS_LINES_CUH
#define GL_CUDA_ROWS_LINES_CUH

#include "cuda/rows/rows.cuh"

/* A lone input gets a longer tile, to keep as many bytes in flight as two. */
template <class Formula>
constexpr int PLAIN_TILE = Formula::INPUTS == 1 ? GL_ROW_TILE : GL_TILE;

template <class Formula, class real, bool PLAIN>
constexpr int TILE_OF = TILE<real, (PLAIN ? PLAIN_TILE<Formula> : GL_TILE)>;

template <class Formula>
struct WeightOfOne;

/* Only PLAIN kernels gain enough from dropping an absent weight to be worth compiling twice. */
template <class Formula>
struct General {
  using Type = Formula;
};
template <class Formula>
struct General<WeightOfOne<Formula>> : General<Formula> {};

/* Resident on a multiprocessor. More would spill registers, which costs more than they gain. */
template <class Formula, bool PLAIN>
constexpr int ROW_BLOCKS = PLAIN && Formula::INPUTS < 3 ? 3 : 2;

/* Whether PLAIN kernels load inputs that are out of phase. Three tiles leave it no room. */
template <class Formula>
constexpr bool SHIFTS = Formula::INPUTS < 3;

GL_INLINE int packet_log2(const gl_plan &plan) { return plan.launch.eights ? 3 : 2; }

GL_INLINE uint32_t within_packet(const gl_plan &plan) { return plan.launch.eights ? 7 : 3; }

template <bool PLAIN>
struct Line {
  gl_row row;

  __device__ __forceinline__ Line(const gl_plan &plan, int64_t index)
      : row(row_at<PLAIN>(plan, index)) {}

  /* How many elements the row starts past a packet. */
  __device__ __forceinline__ uint32_t lead(const gl_plan &plan) const {
    const gl_launch &launch = plan.launch;
    return (launch.phase + (uint32_t)row.inner * launch.phase_steps[0] +
            (uint32_t)row.outer * launch.phase_steps[1]) &
           within_packet(plan);
  }

  __device__ __forceinline__ uint32_t head(const gl_plan &plan) const {
    return min(-lead(plan) & within_packet(plan), (uint32_t)plan.width);
  }

  __device__ __forceinline__ uint32_t body(const gl_plan &plan) const {
    return ((uint32_t)plan.width - head(plan)) & ~within_packet(plan);
  }

  template <int COUNT>
  __device__ __forceinline__ bool is_whole(const gl_plan &plan, Index<PLAIN> chunk) const {
    return chunk < body(plan) / COUNT >> plan.launch.team_log2;
  }

  /* A chunk of the body. */
  template <int COUNT>
  __device__ __forceinline__ Span<COUNT, PLAIN> span(const gl_plan &plan,
                                                     Index<PLAIN> chunk) const {
    if constexpr (!PLAIN) {
      return span_of<COUNT, PLAIN>(plan, row, chunk);
    } else {
      const int team_log2 = plan.launch.team_log2, team = 1 << team_log2, log2 = packet_log2(plan);
      const uint32_t first = (chunk * COUNT << team_log2) + (team_lane(plan) << log2);
      Span<COUNT, true> span = {row,
                                head(plan) + first,
                                1,
                                team,
                                WHOLE<COUNT>,
                                plan.launch.eights,
                                plan.launch.alike,
                                plan.launch.ragged};
      if (is_whole<COUNT>(plan, chunk)) return span;
      const int packets = ((max(0, (int)(body(plan) - first)) >> log2) + team - 1) >> team_log2;
      span.inside = packets ? ~0u >> (32 - (packets << log2)) : 0;
      return span;
    }
  }

  /* Calls visit(column) for this thread's share of the head and the tail. */
  template <class Visit>
  __device__ __forceinline__ void for_each_edge(const gl_plan &plan, Visit visit) const {
    if constexpr (PLAIN) {
      if (!plan.launch.ragged) return;
#pragma unroll 1
      for (uint32_t i = opaque(team_lane(plan)); i < (uint32_t)plan.width - body(plan);
           i += 1 << plan.launch.team_log2)
        visit(i < head(plan) ? i : body(plan) + i);
    }
  }
};

template <class Formula, class real>
GL_INLINE void load_edge(const gl_plan &plan, gl_row row, uint32_t column, real (*tiles)[1]) {
#pragma unroll
  for (int i = 0; i < Formula::INPUTS; i++) {
    const gl_operand &input = plan.inputs[i];
    tiles[i][0] =
        load_real<real>(input, offset_of<true>(plan, input, row) + column * input.column_stride);
  }
}

/* The bit of this thread's tile that holds the row's class, or 0. */
template <class Formula, int COUNT, bool PLAIN>
GL_INLINE unsigned label_bit(const gl_plan &plan, int64_t label, Span<COUNT, PLAIN> span,
                             Index<PLAIN> chunk) {
  if constexpr (!HAS_CLASS<Formula>) {
    return 0;
  } else if constexpr (PLAIN) {
    const int log2 = packet_log2(plan);
    const uint32_t distance = (uint32_t)label - span.column, packet = distance >> log2;
    if (distance >= COUNT * span.team || (packet & (span.team - 1)) != 0) return 0;
    return 1u << ((packet >> (__ffs(span.team) - 1) << log2) + (distance - (packet << log2)));
  } else {
    const Seat seat = seat_of<COUNT, PLAIN>(plan, label, chunk);
    return seat.lane == team_lane(plan) ? seat.bit : 0;
  }
}

#endif
