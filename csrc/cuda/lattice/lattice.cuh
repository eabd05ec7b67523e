/* The lattice engine's launchers, and its formulas in each precision. */
#ifndef GL_CUDA_LATTICE_LATTICE_CUH
#define GL_CUDA_LATTICE_LATTICE_CUH

#include <algorithm>

#include "core/lattice/sequences.h"
#include "core/lattice/tracks.h"
#include "cuda/device/sums.cuh"
#include "formulas/prelude.h"

template <class real>
struct Alignments {
#include "formulas/alignments.h"
/* These stand on that. */
#include "core/lattice/joint_nodes.h"
#include "core/lattice/middle.h"
#include "core/lattice/row_nodes.h"
};

template <class real>
struct LatticeSteps {
  static gpuloss_status join(const gl_lattice *, const gl_joint *, gl_rows, const gl_context *);
  static gpuloss_status pick(const gl_lattice *, const gl_window *, const gl_context *);
  static gpuloss_status sweep(const gl_lattice *, const gl_plan *, const gl_context *);
  static gpuloss_status finish(const gl_lattice *, const gl_plan *, const gl_context *);
  static gpuloss_status correct(const gl_lattice *, const gl_window *, const gl_context *);
  static gpuloss_status unjoin(const gl_lattice *, const gl_joint *, gl_rows, const gl_context *);
  static gpuloss_status sum_rows(const gl_row_sums *, const gl_context *);
};

gpuloss_status gl_cuda_list_sequences(const gl_lattice *, const gl_plan *, const gl_context *);

template <class real>
constexpr gl_real_lattice_steps LATTICE_STEPS = {
    gl_cuda_list_sequences,     LatticeSteps<real>::join,    LatticeSteps<real>::pick,
    LatticeSteps<real>::sweep,  LatticeSteps<real>::finish,  LatticeSteps<real>::correct,
    LatticeSteps<real>::unjoin, LatticeSteps<real>::sum_rows};

/* Each team of `lanes` threads takes items in turn. */
#define FOR_EACH_ITEM(item, count, lanes)                                                       \
  for (int64_t item = ((int64_t)blockIdx.x * GL_BLOCK + threadIdx.x) / (lanes); item < (count); \
       item += (int64_t)gridDim.x * (GL_BLOCK / (lanes)))

/* With at least one block. */
template <class... Arguments>
static gpuloss_status launch_over_items(void (*kernel)(Arguments...), int64_t threads,
                                        const gl_context *context, const Arguments &...given) {
  void *arguments[] = {(void *)&given...};
  const int64_t blocks = std::clamp<int64_t>((threads + GL_BLOCK - 1) / GL_BLOCK, 1, 1 << 20);
  return gl_launch_kernel((const void *)kernel, blocks, GL_BLOCK, arguments, 0, context);
}

#endif
