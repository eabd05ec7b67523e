/* Sums a pointwise gradient over the elements that an input is broadcast to, in a fixed order.
 *
 * A thread keeps to the same columns of every row that it takes, and adds them up in shared memory.
 * Then the block adds its teams' sums. Where several blocks share columns, each leaves its sums in
 * the workspace, and the last to arrive adds those by index. */
#ifndef GL_CUDA_POINTWISE_GRADIENT_SUMS_CUH
#define GL_CUDA_POINTWISE_GRADIENT_SUMS_CUH

#include "cuda/device/sums.cuh"
#include "cuda/device/tile.cuh"

GL_INLINE unsigned summed_inputs(const gl_plan &plan) { return plan.column_sums | plan.whole_sums; }

GL_INLINE int bits_below(unsigned bits, int index) { return __popc(bits & ((1u << index) - 1)); }

/* The sum for element e of the calling thread's tiles. The next thread's follows it. */
template <int COUNT>
GL_INLINE double *own_sum(const gl_plan &plan, int input, int e) {
  extern __shared__ double gradient_sums[];
  return gradient_sums + (bits_below(summed_inputs(plan), input) * COUNT + e) * GL_BLOCK +
         threadIdx.x;
}

template <int COUNT>
GL_INLINE void clear_gradient_sums(const gl_plan &plan) {
  for (int e = 0; e < __popc(summed_inputs(plan)) * COUNT; e++) *own_sum<COUNT>(plan, 0, e) = 0;
}

/* The teams of a block start on successive rows of one chunk. */
GL_INLINE int64_t first_unit_by_columns(const gl_plan &plan) {
  const unsigned chunks = plan.launch.chunks, teams = GL_BLOCK >> plan.launch.team_log2;
  const int64_t row = blockIdx.x / chunks * teams + (threadIdx.x >> plan.launch.team_log2);
  return row * chunks + blockIdx.x % chunks;
}

template <class real, int COUNT, bool PLAIN>
GL_INLINE void finish_column_sums(const gl_plan &plan, gl_sum_slot *slot, real *partials) {
  const unsigned chunks = plan.launch.chunks, groups = plan.launch.row_groups;
  const unsigned chunk = blockIdx.x % chunks, group = blockIdx.x / chunks;
  /* Thread t takes element t / team of its own lane's span. */
  const int team = 1 << plan.launch.team_log2, e = threadIdx.x >> plan.launch.team_log2;
  const auto span = span_of<COUNT, PLAIN>(plan, {0, 0}, chunk);
  const bool has_column = e < COUNT && has_bit(span.inside, e);
  const int64_t column = has_column ? column_of(span, e) : 0;
  const auto partial = [&](int input, unsigned index) {
    return partials + (bits_below(plan.column_sums, input) * groups + index) * plan.width + column;
  };
  const auto write = [&](int input, double sum) {
    const gl_operand &gradient = plan.gradients[input];
    gl_store(gradient.data, gradient.dtype, column * gradient.column_stride, sum);
  };
  __syncthreads(); /* every team has added its last row */
  for (unsigned left = has_column ? plan.column_sums : 0; left; left &= left - 1) {
    const int input = __ffs(left) - 1;
    const double *first = own_sum<COUNT>(plan, input, e) - e * team;
    double sum = 0;
    for (int thread = 0; thread < GL_BLOCK; thread += team) sum += first[thread];
    if (groups == 1) write(input, sum);
    if (groups > 1) __stcg(partial(input, group), (real)sum);
  }
  if (groups == 1) return;
  __syncthreads(); /* every thread's partial sum is written */
  if (!arrives_last(&slot->chunk_arrivals[chunk], groups)) return;
  for (unsigned left = has_column ? plan.column_sums : 0; left; left &= left - 1) {
    const int input = __ffs(left) - 1;
    double sum = 0;
#pragma unroll 16
    for (unsigned index = 0; index < groups; index++) sum += __ldcg(partial(input, index));
    write(input, sum);
  }
}

/* A launch has one turn at the slot, so a step's loss is summed here too. That comes first among
 * the totals, and the gradients fill them from the end. */
template <int COUNT>
GL_INLINE void finish_whole_sums(const gl_plan &plan, gl_sum_slot *slot, double loss, double kept) {
  double totals[GL_MAX_INPUTS] = {loss, kept};
  unsigned left = plan.whole_sums;
#pragma unroll
  for (int i = GL_MAX_INPUTS - 1; i >= 0; i--, left &= left - 1) {
#pragma unroll 1
    for (int e = 0; e < COUNT && left; e++) totals[i] += *own_sum<COUNT>(plan, __ffs(left) - 1, e);
  }
  if (!sum_over_grid(slot, totals)) return;
  if (plan.launch.pass == GL_STEP && plan.reduction != GPULOSS_NONE)
    gl_write_total(&plan, totals[0], totals[1]);
  left = plan.whole_sums;
#pragma unroll
  for (int i = GL_MAX_INPUTS - 1; i >= 0; i--, left &= left - 1) {
    if (!left) return;
    const gl_operand &gradient = plan.gradients[__ffs(left) - 1];
    gl_store(gradient.data, gradient.dtype, 0, totals[i]);
  }
}

#endif
