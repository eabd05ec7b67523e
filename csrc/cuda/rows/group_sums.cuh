/* Sums a row formula's derivatives over groups of rows, column by column. That is the gradient by
 * an input which the rows of a group share, such as a weight per class, or per image and class.
 *
 * A block takes a chunk of the columns in one group. Its teams take the group's rows in turn, and
 * each thread adds up four columns. The block then adds its teams' sums in order. Where groups are
 * too few to fill the GPU, several blocks share one, and a second launch adds theirs in order. */
#ifndef GL_CUDA_ROWS_GROUP_SUMS_CUH
#define GL_CUDA_ROWS_GROUP_SUMS_CUH

#include "cuda/rows/row_gradients.cuh"

/* The workspace is [summed input][share][group][column]. */
GL_INLINE double *share_of_sum(const gl_plan &plan, double *shares, int input, int64_t share,
                               int64_t group, int64_t column) {
  const int64_t before = __popc(plan.group_sums & ((1u << input) - 1));
  return shares + ((before * plan.launch.row_groups + share) * plan.groups + group) * plan.width +
         column;
}

GL_INLINE void write_group_sum(const gl_plan &plan, int input, int64_t group, int64_t column,
                               double sum) {
  const gl_operand &gradient = plan.gradients[input];
  const gl_row lead = gl_split_row(&plan, gl_row_of_group(&plan, group, 0));
  gl_store(gradient.data, gradient.dtype,
           gl_row_offset(&plan, &gradient, lead) + column * gradient.column_stride, sum);
}

/* Adds one row's derivatives in this thread's columns, which are a team apart from `first` on. */
template <class Formula, class real>
GL_INLINE void add_row_to_group(const gl_plan &plan,
                                const Upstream<Formula, real> &reduced_upstream, int64_t index,
                                int64_t first, double (*sums)[GL_PACKET]) {
  const gl_row place = gl_split_row(&plan, index);
  real upstream;
  const OpenRow<real> row =
      open_saved_row<Formula, false>(plan, index, place, reduced_upstream, upstream);
  if (!row.kept) return;
  real tiles[Formula::INPUTS][GL_PACKET];
#pragma unroll
  for (int i = 0; i < Formula::INPUTS; i++) {
    const gl_operand &input = plan.inputs[i];
    const int64_t offset = gl_row_offset(&plan, &input, place);
#pragma unroll
    for (int e = 0; e < GL_PACKET; e++) {
      const int64_t column = min(first + (e << plan.launch.team_log2), plan.width - 1);
      tiles[i][e] = load_real<real>(input, offset + column * input.column_stride);
    }
  }
#pragma unroll
  for (int input = 0; input < Formula::GRADIENTS; input++) {
    if (!has_bit(plan.group_sums, input)) continue;
#pragma unroll
    for (int e = 0; e < GL_PACKET; e++) {
      real x[Formula::INPUTS];
      element_of<Formula::INPUTS>(tiles, e, x);
      const Place at = place_in_row(first + (e << plan.launch.team_log2), row.label);
      if (reached_bits<Formula, 1>(true, at.is_label))
        sums[input][e] += upstream * Formula::template derivative<real>(input, x, at, &row.state);
    }
  }
}

template <class Formula, class real>
static __global__ __launch_bounds__(GL_BLOCK,
                                    2) void rowwise_group_sums(const __grid_constant__ gl_plan plan,
                                                               double *shares) {
  __shared__ double exchange[GL_PACKET][GL_BLOCK];
  if (has_nothing_to_do(plan)) return;
  const Upstream<Formula, real> upstream(plan, plan.reduction != GPULOSS_NONE);
  const int team_log2 = plan.launch.team_log2, team = 1 << team_log2, teams = GL_BLOCK >> team_log2;
  const int64_t chunks = plan.launch.chunks, share_count = plan.launch.row_groups;
  for (int64_t unit = blockIdx.x; unit < plan.groups * share_count * chunks; unit += gridDim.x) {
    const int64_t share = unit / chunks % share_count, group = unit / chunks / share_count;
    const int64_t first = unit % chunks * GL_PACKET * team + team_lane(plan);
    double sums[Formula::GRADIENTS][GL_PACKET] = {};
    for (int64_t member = share * teams + (threadIdx.x >> team_log2); member < plan.group_size;
         member += share_count * teams)
      add_row_to_group(plan, upstream, gl_row_of_group(&plan, group, member), first, sums);
#pragma unroll
    for (int input = 0; input < Formula::GRADIENTS; input++) {
      if (!has_bit(plan.group_sums, input)) continue;
      __syncthreads(); /* the last sums are read before they are replaced */
#pragma unroll
      for (int e = 0; e < GL_PACKET; e++) exchange[e][threadIdx.x] = sums[input][e];
      __syncthreads(); /* and the new ones are complete */
      const int e = threadIdx.x >> team_log2;
      const int64_t column = first + e * team;
      if (e >= GL_PACKET || column >= plan.width) continue;
      double sum = 0;
      for (int thread = team_lane(plan); thread < GL_BLOCK; thread += team)
        sum += exchange[e][thread];
      if (share_count == 1) write_group_sum(plan, input, group, column, sum);
      if (share_count > 1) *share_of_sum(plan, shares, input, share, group, column) = sum;
    }
  }
}

/* A template, so that only a loss with such sums compiles it. */
template <class Formula>
static __global__ void add_shares_of_groups(const __grid_constant__ gl_plan plan, double *shares) {
  const int64_t index = (int64_t)blockIdx.x * GL_BLOCK + threadIdx.x;
  const int64_t group = index / plan.width, column = index % plan.width;
  if (group >= plan.groups || gl_guess_was_right(&plan, false)) return;
  for (int input = 0; input < Formula::GRADIENTS; input++) {
    if (!has_bit(plan.group_sums, input)) continue;
    double sum = 0;
    for (int64_t share = 0; share < plan.launch.row_groups; share++)
      sum += *share_of_sum(plan, shares, input, share, group, column);
    write_group_sum(plan, input, group, column, sum);
  }
}

template <class Formula>
static gpuloss_status launch_group_sums(gl_plan plan, const gl_context *context) {
  GL_TRY(gl_require_workspace(context, gl_group_workspace_bytes(&plan)));
  gl_launch_by_groups(&plan);
  void *arguments[] = {&plan, (void *)&context->workspace};
  const void *kernel = plan.wide ? (const void *)rowwise_group_sums<Formula, double>
                                 : (const void *)rowwise_group_sums<Formula, float>;
  GL_TRY(gl_launch_kernel(kernel, plan.launch.blocks, GL_BLOCK, arguments, 0, context));
  if (plan.launch.row_groups == 1) return GPULOSS_OK;
  const auto blocks = (unsigned)((plan.groups * plan.width + GL_BLOCK - 1) / GL_BLOCK);
  return gl_launch_kernel((const void *)add_shares_of_groups<Formula>, blocks, GL_BLOCK, arguments,
                          0, context);
}

#endif
