/* Rowwise kernels for short rows that follow each other without a gap, as in channels-last images.
 * A warp moves many rows at once between memory and its part of shared memory, where each lane then
 * walks whole rows. */
#ifndef GL_CUDA_ROWS_NARROW_ROWS_CUH
#define GL_CUDA_ROWS_NARROW_ROWS_CUH

#include "cuda/rows/row_gradients.cuh"
#include "cuda/rows/running_sums.cuh"

enum { NARROW_BLOCKS = 3 };

/* launch.chunks rows for each lane of a warp, as one run of the first input's elements. */
struct Run {
  int64_t first_row, end_row;
  Span<GL_ROW_TILE, true> span;
  float *shared;

  __device__ __forceinline__ Run(const gl_plan &plan, int64_t first)
      : first_row(first), end_row(min(first + plan.launch.chunks * WARP, plan.rows)) {
    __shared__ float4 runs[GL_BLOCK / WARP][WARP * GL_ROW_TILE / GL_PACKET];
    shared = (float *)runs[threadIdx.x / WARP];
    const int packets = (int)(end_row - first) * (int)plan.width / GL_PACKET;
    const int own = (packets + WARP - 1 - team_lane(plan)) / WARP;
    span = {{}, 0, 1, WARP, own ? ~0u >> (32 - GL_PACKET * own) : 0};
  }

  __device__ __forceinline__ char *start(const gl_plan &plan, const gl_operand &operand) const {
    return (char *)operand.data +
           (first_row * plan.width + team_lane(plan) * GL_PACKET) * operand.bytes;
  }

  /* This lane's element past the run's last whole packet, or -1. */
  __device__ __forceinline__ int leftover(const gl_plan &plan) const {
    const int count = (int)(end_row - first_row) * (int)plan.width;
    return team_lane(plan) < count % GL_PACKET ? count - 1 - team_lane(plan) : -1;
  }

  __device__ __forceinline__ float4 &packet(const gl_plan &plan, int e) const {
    return ((float4 *)shared)[e / GL_PACKET * WARP + team_lane(plan)];
  }

  __device__ __forceinline__ float *row(const gl_plan &plan, int64_t index) const {
    return shared + (int)(index - first_row) * (int)plan.width;
  }
};

/* Calls visit(index, row, elements) for each of this lane's rows in the run. */
template <class Formula, class Visit>
GL_INLINE void visit_run(const gl_plan &plan, const Run &run, Visit visit) {
  const gl_operand &input = plan.inputs[0];
  float tile[GL_ROW_TILE];
  int encoding = GPULOSS_FLOAT32;
  if (Formula::SUMS > 0 && run.span.inside)
    encoding = fetch_packets(run.start(plan, input), input, run.span, tile);
  int64_t index = run.first_row + team_lane(plan);
  auto row = open_row<Formula, float, true>(plan, {index, 0}, index < run.end_row);
  __syncwarp(); /* the previous run is read before it is overwritten */
  if (Formula::SUMS > 0 && run.span.inside) {
    decode<GL_ROW_TILE, true>(encoding, tile);
#pragma unroll
    for (int e = 0; e < GL_ROW_TILE; e += GL_PACKET) {
      if (has_bit(run.span.inside, e))
        run.packet(plan, e) = {tile[e], tile[e + 1], tile[e + 2], tile[e + 3]};
    }
  }
  if (const int e = run.leftover(plan); Formula::SUMS > 0 && e >= 0)
    run.shared[e] = load_real<float>(input, run.first_row * plan.width + e);
  __syncwarp(); /* every packet is written before any row is read */
  while (index < run.end_row) {
    visit(index, row, run.row(plan, index));
    if ((index += WARP) < run.end_row) row = open_row<Formula, float, true>(plan, {index, 0}, true);
  }
}

/* Any further input is a class weight. */
template <class Formula>
GL_INLINE void narrow_element(const gl_plan &plan, const float *elements, int column, float *x) {
  x[0] = Formula::SUMS > 0 ? elements[column] : 0;
  if constexpr (Formula::INPUTS > 1)
    x[1] = load_real<float>(plan.inputs[1], column * plan.inputs[1].column_stride);
}

#define FOR_EACH_RUN(plan, first)                                                           \
  for (int64_t first = team_index(plan) * (plan).launch.chunks * WARP; first < (plan).rows; \
       first += team_count(plan) * (plan).launch.chunks * WARP)

/* Returns the term, and fills in the row's saved numbers. */
template <class Formula>
GL_INLINE double sum_narrow_row(const gl_plan &plan, OpenRow<float> &row, const float *elements) {
  const int width = (int)plan.width;
  RunningSums<Formula, float> sums;
  sums.start(row);
  float x[Formula::INPUTS];
#pragma unroll 4
  for (int column = 0; column < width; column++) {
    narrow_element<Formula>(plan, elements, column, x);
    sums.find_peaks(x, place_in_row(column, row.label));
  }
#pragma unroll 4
  for (int column = 0; column < width; column++) {
    narrow_element<Formula>(plan, elements, column, x);
    sums.add_below_peaks(x, place_in_row(column, row.label));
  }
  if (row.kept) sums.row.state.picked = elements[(int)row.label];
  return sums.finish(row.state.saved);
}

/* Replaces the elements by their gradients. */
template <class Formula>
GL_INLINE void differentiate_narrow_row(const gl_plan &plan, const OpenRow<float> &row,
                                        float upstream, float *elements) {
  float x[Formula::INPUTS];
#pragma unroll 4
  for (int column = 0; column < (int)plan.width; column++) {
    const bool at_label = column == (int)row.label;
    narrow_element<Formula>(plan, elements, column, x);
    const float slope = Formula::template derivative<float>(0, x, {column, at_label}, &row.state);
    elements[column] = reached_bits<Formula, 1>(row.kept, at_label) ? upstream * slope : 0;
  }
}

GL_INLINE void store_run(const gl_plan &plan, const Run &run) {
  const gl_operand &target = plan.gradients[0];
  __syncwarp(); /* every row is written before any packet is read */
  float tile[GL_ROW_TILE] = {};
#pragma unroll
  for (int e = 0; e < GL_ROW_TILE; e += GL_PACKET) {
    if (!has_bit(run.span.inside, e)) continue;
    const float4 packet = run.packet(plan, e);
    tile[e] = packet.x, tile[e + 1] = packet.y, tile[e + 2] = packet.z, tile[e + 3] = packet.w;
  }
  store_tile_at(run.start(plan, target), target, run.span, tile);
  if (const int e = run.leftover(plan); e >= 0)
    store_real(target, run.first_row * plan.width + e, run.shared[e]);
}

template <class Formula, bool STEP>
static __global__ __launch_bounds__(GL_BLOCK, NARROW_BLOCKS) void rowwise_narrow(
    const __grid_constant__ gl_plan plan, gl_sum_slot *slot) {
  const Upstream<Formula, float> upstream(plan, STEP);
  Total total = {0, 0};
  FOR_EACH_RUN(plan, first) {
    const Run run(plan, first);
    visit_run<Formula>(plan, run, [&](int64_t index, OpenRow<float> row, float *elements) {
      const double term = sum_narrow_row<Formula>(plan, row, elements);
      record_term<true>(plan, {index, 0}, term, count_of(plan, row), total);
      write_saved<Formula::SAVED>(plan, index, row.state.saved);
      if (!STEP) return;
      upstream.balance(row.state);
      differentiate_narrow_row<Formula>(plan, row, upstream.factor, elements);
    });
    if (STEP) store_run(plan, run);
  }
  finish_rows(plan, slot, total);
}

template <class Formula>
static __global__ __launch_bounds__(GL_BLOCK, NARROW_BLOCKS) void rowwise_narrow_backward(
    const __grid_constant__ gl_plan plan) {
  if (has_nothing_to_do(plan)) return;
  const bool reduced = plan.reduction != GPULOSS_NONE;
  const Upstream<Formula, float> reduced_upstream(plan, reduced);
  FOR_EACH_RUN(plan, first) {
    const Run run(plan, first);
    visit_run<Formula>(plan, run, [&](int64_t index, OpenRow<float> row, float *elements) {
      const float upstream =
          reduced ? reduced_upstream.factor
                  : load_real<float>(plan.output, index * plan.output.row_strides[0]);
      read_saved<Formula::SAVED>(plan, index, row.state.saved);
      reduced_upstream.balance(row.state);
      differentiate_narrow_row<Formula>(plan, row, upstream, elements);
    });
    store_run(plan, run);
  }
}

template <class Formula>
static const void *narrow_kernel(gl_pass pass) {
  if constexpr (Formula::SUMS > 0) {
    if (pass == GL_FORWARD) return (const void *)rowwise_narrow<Formula, false>;
    if (pass == GL_STEP) return (const void *)rowwise_narrow<Formula, true>;
  }
  return (const void *)rowwise_narrow_backward<Formula>;
}

#endif
