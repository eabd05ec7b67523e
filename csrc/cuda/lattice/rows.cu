/* The kernels between a lattice's nodes and its rows of logits. A thread takes a transducer's row,
 * and a warp takes a frame's. */
#include "cuda/lattice/lattice.cuh"

template <class real, int LANES>
static __global__ void __launch_bounds__(GL_BLOCK)
    pick_nodes(const __grid_constant__ gl_lattice lattice,
               const __grid_constant__ gl_window window) {
  FOR_EACH_ITEM(row, window.rows.count, LANES)
    Alignments<real>::pick_row(&lattice, &window, window.rows.first + row, threadIdx.x % LANES,
                               LANES);
}

template <class real>
static __global__ void __launch_bounds__(GL_BLOCK)
    finish_lattice(const __grid_constant__ gl_lattice lattice,
                   const __grid_constant__ gl_plan totals) {
  __shared__ double exchange[1][GL_BLOCK / WARP];
  FOR_EACH_ITEM(row, lattice.finds_posteriors ? lattice.sizes.rows : 0, 1)
    Alignments<real>::weigh_row(&lattice, row);
  if (blockIdx.x > 0) return;
  double sum = 0;
  for (int64_t index = threadIdx.x; index < lattice.sizes.sequences; index += GL_BLOCK)
    sum += gl_finish_sequence(&lattice, &totals, index);
  combine_team<ADD, 1>(&sum, GL_BLOCK_LOG2, exchange);
  if (threadIdx.x == 0) gl_finish_sequences(&totals, sum);
}

template <class real>
static __global__ void __launch_bounds__(GL_BLOCK)
    correct_nodes(const __grid_constant__ gl_lattice lattice,
                  const __grid_constant__ gl_window window) {
  FOR_EACH_ITEM(row, window.rows.count, 1)
    Alignments<real>::correct_node(&lattice, &window, window.rows.first + row);
}

/* Adds the numbers of the lanes `before` this one, some of which may have had the turn before. */
template <class real>
GL_INLINE real sum_of_class(real own, int before, real &carried) {
  const int lane = threadIdx.x % WARP;
#pragma unroll
  for (int distance = 1; distance < WARP; distance *= 2) {
    const real other = __shfl_up_sync(~0u, own, distance);
    if (distance <= min(before, lane)) own += other;
  }
  if (before > lane) own += carried;
  carried = __shfl_sync(~0u, own, WARP - 1);
  return own;
}

template <class real>
static __global__ void __launch_bounds__(GL_BLOCK)
    correct_frames(const __grid_constant__ gl_lattice lattice,
                   const __grid_constant__ gl_window window) {
  using Own = Alignments<real>;
  const int lane = threadIdx.x % WARP;
  FOR_EACH_ITEM(index, window.rows.count, WARP) {
    if (!Own::needs_correcting(&lattice, index)) continue;
    const auto row = Own::open_lattice_row(&lattice, index);
    const auto own = Own::sum_of_posteriors(&row, lane, WARP);
    real sums[] = {own.blank, own.label};
    combine_lanes<ADD, 2>(sums, WARP_LOG2);
    const real inverse = Own::inverse_of_sum({sums[0], sums[1]});
    real carried = 0;
    /* The blank takes the lane after the last label. */
    for (int first = 0; first <= row.labels; first += WARP) {
      const int rank = first + lane;
      const bool is_label = rank < row.labels;
      const gl_sorted_label label = is_label
                                        ? Own::sorted_labels(&lattice, &row)[rank]
                                        : gl_sorted_label{lattice.blank, 0, 0, rank - row.labels};
      const real posterior =
          sum_of_class(is_label ? row.nodes[label.column].label : sums[0], label.before, carried);
      if (label.after == 0)
        Own::correct_class(&lattice, &window, index, &row, label.class_index, posterior * inverse);
    }
  }
}

static int64_t threads_for(const gl_lattice *lattice, const gl_window *window) {
  return window->rows.count * (lattice->transduces ? 1 : WARP);
}

template <class real>
gpuloss_status LatticeSteps<real>::pick(const gl_lattice *lattice, const gl_window *window,
                                        const gl_context *context) {
  return launch_over_items(lattice->transduces ? pick_nodes<real, 1> : pick_nodes<real, WARP>,
                           threads_for(lattice, window), context, *lattice, *window);
}

template <class real>
gpuloss_status LatticeSteps<real>::finish(const gl_lattice *lattice, const gl_plan *totals,
                                          const gl_context *context) {
  return launch_over_items(finish_lattice<real>,
                           lattice->finds_posteriors ? lattice->sizes.rows : 1, context, *lattice,
                           *totals);
}

template <class real>
gpuloss_status LatticeSteps<real>::correct(const gl_lattice *lattice, const gl_window *window,
                                           const gl_context *context) {
  return launch_over_items(lattice->transduces ? correct_nodes<real> : correct_frames<real>,
                           threads_for(lattice, window), context, *lattice, *window);
}
