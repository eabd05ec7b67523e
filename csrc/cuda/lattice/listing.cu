/* Checks and lists a lattice's sequences, so that the host never waits for their lengths. One block
 * counts them all, and then each has a few blocks, which mark its rows. The first also reads its
 * labels. */
#include "cuda/lattice/lattice.cuh"

GL_INLINE void require(gl_fault fault) {
  if (fault.cause) reject(fault.cause);
}

/* A thread lists its adjacent sequences twice: to count them, and once it knows what comes before.
 */
static __global__ void __launch_bounds__(GL_BLOCK)
    count_sequences(const __grid_constant__ gl_lattice lattice,
                    const __grid_constant__ gl_plan totals) {
  __shared__ gl_census counted[GL_BLOCK];
  const int count = (int)lattice.sizes.sequences, each = max(1, (count + GL_BLOCK - 1) / GL_BLOCK);
  const int first = min((int)threadIdx.x * each, count), end = min(first + each, count);
  gl_census own = {};
  for (int index = first; index < end; index++) require(gl_list_sequence(&lattice, index, &own));
  counted[threadIdx.x] = own;
  __syncthreads();
  gl_census before = {};
#pragma unroll 8
  for (int other = min((int)threadIdx.x, (count + each - 1) / each) - 1; other >= 0; other--)
    before.labels += counted[other].labels, before.kept += counted[other].kept;
  if (threadIdx.x == GL_BLOCK - 1)
    require(gl_end_census(&lattice, &totals, {before.labels + own.labels, before.kept + own.kept}));
  for (int index = first; lattice.concatenated && index < end; index++)
    gl_list_sequence(&lattice, index, &before);
}

GL_INLINE void mark_rows(const gl_lattice &lattice, const gl_plan &totals, int64_t index,
                         int first_frame, int end_frame) {
  const int columns = (int)lattice.sizes.rows_per_frame;
  const double upstream = gl_sequence_upstream(&lattice, &totals, index);
  gl_node node = {index, first_frame + (int)threadIdx.x / columns, (int)threadIdx.x % columns};
  const int frame_step = GL_BLOCK / columns, column_step = GL_BLOCK % columns;
  while (node.frame < end_frame) {
    gl_mark_row(&lattice, &totals, node, upstream);
    node.frame += frame_step, node.column += column_step;
    if (node.column >= columns) node.frame++, node.column -= columns;
  }
}

static __global__ void __launch_bounds__(GL_BLOCK)
    mark_sequences(const __grid_constant__ gl_lattice lattice,
                   const __grid_constant__ gl_plan totals, int64_t parts) {
  FOR_EACH_ITEM(item, lattice.sizes.sequences * parts, GL_BLOCK) {
    const int64_t index = item / parts, part = item - index * parts, frames = lattice.sizes.frames;
    mark_rows(lattice, totals, index, frames * part / parts, frames * (part + 1) / parts);
    if (part > 0) continue;
    const gl_sequence sequence = lattice.sequences[index];
    for (int column = threadIdx.x; column < sequence.labels; column += GL_BLOCK)
      require(gl_read_label(&lattice, index, column));
    if (!gl_needs_sorting(&lattice, &sequence)) continue;
    __syncthreads(); /* all the labels are read */
    for (int column = threadIdx.x; column < sequence.labels; column += GL_BLOCK)
      gl_sort_label(&lattice, &sequence, column);
  }
}

gpuloss_status gl_cuda_list_sequences(const gl_lattice *lattice, const gl_plan *totals,
                                      const gl_context *context) {
  constexpr int64_t ROWS_PER_BLOCK = 16 * GL_BLOCK;
  const gl_lattice_sizes &sizes = lattice->sizes;
  const int64_t parts =
      1 + std::min(sizes.frames, sizes.frames * sizes.rows_per_frame / ROWS_PER_BLOCK);
  GL_TRY(launch_over_items(count_sequences, 1, context, *lattice, *totals));
  return launch_over_items(mark_sequences, sizes.sequences * parts * GL_BLOCK, context, *lattice,
                           *totals, parts);
}
