/* What a team's threads need to know of a row in shared memory. Its first warp works that out a row
 * ahead, which would cost each of the others as much as twenty of its elements. */
#ifndef GL_CUDA_ROWS_BRIEFS_CUH
#define GL_CUDA_ROWS_BRIEFS_CUH

#include "cuda/device/copies.cuh"
#include "cuda/rows/lines.cuh"

struct alignas(16) Brief {
  uint32_t head, packets, staged_packets; /* the last is 0 if the row is dropped */
  int kept;
  uint32_t label;
  int label_thread; /* that has the class's packet, or -1 */
  float weight, number;
  /* Where the row's body starts. */
  const char *inputs[GL_MOST_STAGED_INPUTS];
  char *gradients[GL_MOST_STAGED_INPUTS];

  template <class Formula>
  __device__ __forceinline__ OpenRow<float> open(const gl_plan &plan) const {
    OpenRow<float> row = {blank_state<float>(plan), HAS_CLASS<Formula> ? (int64_t)label : -1,
                          kept != 0};
    if (HAS_CLASS<Formula>) row.state.weight = weight;
    row.state.label = row.state.picked = number;
    return row;
  }
};
static_assert(sizeof(Brief) == GL_BRIEF_BYTES, "the planner leaves room for these");

/* A team's briefs take turns. One is written while the row before it is summed, and a warp may then
 * still be at the gradient of the row before that. */
struct Briefs {
  uint32_t turn = 0;

  __device__ __forceinline__ Brief &at(const gl_plan &plan, uint32_t index) const {
    const uint32_t team = threadIdx.x >> plan.launch.team_log2;
    return staged_at<Brief>(plan.launch.briefs + (team * GL_BRIEFS + index) * sizeof(Brief));
  }
  __device__ __forceinline__ uint32_t next_turn() const {
    return turn + 1 < GL_BRIEFS ? turn + 1 : 0;
  }
};

GL_INLINE char *body_of(const gl_plan &plan, const gl_operand &operand, const Line<true> &line) {
  return (char *)operand.data +
         (offset_of<true>(plan, operand, line.row) + line.head(plan)) * operand.bytes;
}

GL_INLINE int thread_with(const gl_plan &plan, const Line<true> &line, uint32_t column) {
  const uint32_t within = column - line.head(plan), packet = within >> packet_log2(plan);
  const uint32_t chunk = packet >> plan.launch.team_log2;
  if (within >= line.body(plan) || (gridDim.y > 1 && chunk % gridDim.y != own_part())) return -1;
  return (int)(threadIdx.x - team_lane(plan) + packet - (chunk << plan.launch.team_log2));
}

/* Memory would idle until the last pass refills. */
GL_INLINE void prefetch_body(const gl_plan &plan, const gl_operand &input, const char *body,
                             uint32_t packets) {
#if __CUDA_ARCH__ >= 900
  const uint32_t all = (packets << packet_log2(plan)) * input.bytes;
  const uint32_t share = plan.launch.prefetched * input.bytes;
  uint32_t first = blockIdx.y * share;
  first += -(uintptr_t)(body + first) % GL_PACKET_BYTES;
  const uint32_t bytes = min(share, all - min(all, first)) / GL_PACKET_BYTES * GL_PACKET_BYTES;
  if (input.column_stride == 1 && input.row_strides[0] != 0 && bytes > 0)
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(body + first), "r"(bytes));
#endif
}

/* For the team's first lane. Past the last row, the brief has nothing to do. */
template <class Formula>
GL_INLINE void write_brief(const gl_plan &plan, uint32_t index, Brief &brief) {
  static_assert(Formula::INPUTS <= GL_MOST_STAGED_INPUTS, "a brief is short");
  const Line<true> line(plan, index);
  const bool exists = index < plan.rows;
  const uint32_t packets = exists ? line.body(plan) >> packet_log2(plan) : 0;
  brief.head = line.head(plan), brief.packets = packets;
#pragma unroll
  for (int i = 0; i < Formula::INPUTS; i++) brief.inputs[i] = body_of(plan, plan.inputs[i], line);
#pragma unroll
  for (int i = 0; i < Formula::GRADIENTS; i++)
    brief.gradients[i] = body_of(plan, plan.gradients[i], line);
  auto row = open_row<Formula, float, true>(plan, line.row, exists);
  if (Formula::LABEL == GL_CLASS)
    pick<Formula>(plan, offset_of<true>(plan, plan.inputs[0], line.row), row);
  brief.kept = row.kept, brief.staged_packets = row.kept ? packets : 0;
  brief.number = Formula::LABEL == GL_CLASS ? row.state.picked : row.state.label;
  if constexpr (HAS_CLASS<Formula>) {
    brief.label = (uint32_t)row.label, brief.weight = row.state.weight;
    brief.label_thread = row.kept ? thread_with(plan, line, (uint32_t)row.label) : -1;
  }
#pragma unroll
  for (int i = 0; i < Formula::INPUTS; i++) {
    if (row.kept) prefetch_body(plan, plan.inputs[i], brief.inputs[i], packets);
  }
  if (const uint32_t later = index + (uint32_t)team_count(plan);
      Formula::LABEL != GL_NO_LABEL && later < plan.rows) {
    const int64_t offset = offset_of<true>(plan, plan.label, row_at<true>(plan, later));
    asm volatile("prefetch.global.L1 [%0];" ::"l"((const char *)plan.label.data +
                                                  offset * plan.label.bytes));
  }
}

#endif
