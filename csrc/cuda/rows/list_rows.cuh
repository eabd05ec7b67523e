/* Rowwise losses of each listed class against each unlisted one. A warp takes a row. Its lanes hold
 * a tile of the scores each, and pass round 32 of the listed scores at a time. */
#ifndef GL_CUDA_ROWS_LIST_ROWS_CUH
#define GL_CUDA_ROWS_LIST_ROWS_CUH

#include "cuda/rows/rows.cuh"

enum { LIST_BLOCKS = 3 };

template <bool PLAIN>
struct ClassList {
  const gl_plan &plan;
  gl_row row;
  int64_t offset, length = 0;

  /* A dropped row has an empty list. */
  __device__ __forceinline__ ClassList(const gl_plan &plan, gl_row row, bool kept)
      : plan(plan), row(row), offset(offset_of<PLAIN>(plan, plan.label, row)) {
    for (int count = WARP; kept && count == WARP; length += count) {
      const int64_t own = length + team_lane(plan), label = own < plan.width ? at(own) : -1;
      const unsigned ends = __ballot_sync(~0u, (uint64_t)label >= (uint64_t)plan.width);
      count = ends ? __ffs(ends) - 1 : WARP;
      if (team_lane(plan) == count && label >= 0) reject_class();
    }
  }

  __device__ __forceinline__ int64_t at(int64_t position) const {
    return gl_load_class(plan.label.data, plan.label.dtype,
                         offset + position * plan.label.column_stride);
  }

  /* The bits of this lane's tile that are listed. */
  template <int COUNT>
  __device__ __forceinline__ unsigned listed_bits(Index<PLAIN> chunk) const {
    __shared__ unsigned words[GL_BLOCK];
    unsigned *own_warp = words + threadIdx.x / WARP * WARP;
    words[threadIdx.x] = 0;
    __syncwarp(); /* every word is cleared before any is marked */
    for (int64_t position = team_lane(plan); position < length; position += WARP) {
      const Seat seat = seat_of<COUNT, PLAIN>(plan, (Index<PLAIN>)at(position), chunk);
      if (seat.bit) atomicOr(own_warp + seat.lane, seat.bit);
    }
    __syncwarp(); /* every mark is made before any word is read */
    return words[threadIdx.x];
  }

  /* Calls visit(position, score) in all lanes, for the list's entries from `first` to `end`. */
  template <class real, class Visit>
  __device__ __forceinline__ void for_each(int64_t first, int64_t end, Visit visit) const {
    const gl_operand &scores = plan.inputs[0];
    for (; first < end; first += WARP) {
      const int count = (int)min(end - first, (int64_t)WARP), lane = team_lane(plan);
      const real own = lane < count
                           ? load_real<real>(scores, offset_of<PLAIN>(plan, scores, row) +
                                                         at(first + lane) * scores.column_stride)
                           : 0;
#pragma unroll 1
      for (int i = 0; i < count; i++) visit(first + i, __shfl_sync(~0u, own, i));
    }
  }
};

template <class Formula, class real, bool PLAIN>
static __global__ __launch_bounds__(GL_BLOCK,
                                    LIST_BLOCKS) void rowwise_list(const
                                                                   __grid_constant__ gl_plan plan,
                                                                   gl_sum_slot *slot) {
  constexpr int COUNT = TILE < real, PLAIN ? GL_ROW_TILE : GL_TILE > ;
  const real inverse_width = blank_state<real>(plan).inverse_width;
  Total total = {0, 0};
  for (int64_t index = team_index(plan); index < plan.rows; index += team_count(plan)) {
    const gl_row row = row_at<PLAIN>(plan, index);
    const bool kept = is_kept<PLAIN>(plan, row);
    const ClassList<PLAIN> list(plan, row, kept);
    double sum = 0;
    for (Index<PLAIN> chunk = 0; list.length > 0 && chunk < (Index<PLAIN>)plan.launch.chunks;
         chunk++) {
      const auto span = span_of<COUNT, PLAIN>(plan, row, chunk);
      real tile[1][COUNT];
      load_tiles<1>(plan, plan.inputs, span, tile);
      const unsigned unlisted = span.inside & ~list.template listed_bits<COUNT>(chunk);
      list.template for_each<real>(0, list.length, [&](int64_t, real listed) {
        real part = 0;
#pragma unroll
        for (int e = 0; e < COUNT; e++) {
          const real x[2] = {tile[0][e], listed};
          if (has_bit(unlisted, e)) part += Formula::template term<real>(x, &inverse_width);
        }
        sum += part;
      });
    }
    combine_lanes<ADD, 1>(&sum, WARP_LOG2);
    if (team_lane(plan) == 0) record_term<PLAIN>(plan, row, sum, kept, total);
  }
  finish_rows(plan, slot, total);
}

/* The first round over the row writes the unlisted classes' gradients. Each round finds those of 32
 * listed classes, one per lane. Slopes are summed without the parameter, so counts stay exact. */
template <class Formula, class real, bool PLAIN>
static __global__ __launch_bounds__(GL_BLOCK, LIST_BLOCKS) void rowwise_list_backward(
    const __grid_constant__ gl_plan plan) {
  constexpr int COUNT = TILE<real>;
  const gl_operand &target = plan.gradients[0];
  if (target.dtype == GPULOSS_ABSENT || has_nothing_to_do(plan)) return;
  const real one = 1;
  for (int64_t index = team_index(plan); index < plan.rows; index += team_count(plan)) {
    const gl_row row = row_at<PLAIN>(plan, index);
    const ClassList<PLAIN> list(plan, row, is_kept<PLAIN>(plan, row));
    const double upstream = list.length == 0 ? 0
                            : plan.reduction == GPULOSS_NONE
                                ? load_per_row<PLAIN>(plan, plan.output, row)
                                : gl_reduced_upstream(&plan);
    const real factor = (real)(upstream * plan.inverse_width);
    for (int64_t first = 0; first == 0 || first < list.length; first += WARP) {
      const int64_t own = first + team_lane(plan);
      const int64_t end = first == 0 ? list.length : min(first + WARP, list.length);
      double own_sum = 0;
      for (Index<PLAIN> chunk = 0; chunk < (Index<PLAIN>)plan.launch.chunks; chunk++) {
        auto span = span_of<COUNT, PLAIN>(plan, row, chunk);
        if (list.length == 0) span.inside = 0; /* a dropped row is not read */
        real tile[1][COUNT], slopes[COUNT] = {};
        load_tiles<1>(plan, plan.inputs, span, tile);
        fill_except(tile[0], span.inside & ~list.template listed_bits<COUNT>(chunk),
                    (real)-INFINITY);
        list.template for_each<real>(first, end, [&](int64_t position, real listed) {
          real part = 0;
#pragma unroll
          for (int e = 0; e < COUNT; e++) {
            const real x[2] = {tile[0][e], listed},
                       slope = Formula::template derivative<real>(0, x, &one);
            slopes[e] += slope;
            part += slope;
          }
          combine_lanes<ADD, 1>(&part, WARP_LOG2);
          if (position == own) own_sum += part;
        });
        if (first > 0) continue;
#pragma unroll
        for (int e = 0; e < COUNT; e++) slopes[e] *= factor;
        store_tile(plan, target, span_of<COUNT, PLAIN>(plan, row, chunk), slopes);
      }
      __syncwarp(); /* the tiles' zeros at the listed classes are written before what replaces them
                     */
      if (own >= list.length) continue;
      const int64_t label = list.at(own);
      int64_t times = 0;
      for (int64_t position = 0; position < list.length; position++)
        times += list.at(position) == label;
      gl_store(target.data, target.dtype,
               offset_of<PLAIN>(plan, target, row) + label * target.column_stride,
               -(double)factor * own_sum * (double)times);
    }
  }
}

template <class Formula>
static gpuloss_status launch_lists(gl_plan *plan, gl_pass pass, gl_gpu gpu,
                                   const gl_context *context) {
  if (pass == GL_STEP) return GPULOSS_UNSUPPORTED;
  const bool backward = pass == GL_BACKWARD;
  static const gl_variants forward = GL_VARIANTS(rowwise_list, Formula, Formula),
                           gradients = GL_VARIANTS(rowwise_list_backward, Formula, Formula);
  gl_launch_by_warp(
      plan, backward,
      {gpu.multiprocessors, LIST_BLOCKS, LIST_BLOCKS, backward ? GL_TILE : GL_ROW_TILE});
  return backward ? gl_launch_plan(&gradients, plan, nullptr, context)
                  : gl_launch_summing(&forward, plan, gpu, context);
}

#endif
