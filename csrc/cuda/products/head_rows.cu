/* Moves a strip's rows from or to the caller's. A thread takes eight adjacent elements where the
 * layout allows, and otherwise one. */
#include <algorithm>

#include "cuda/device/eights.cuh"
#include "cuda/products/head_steps.cuh"

enum { MOST_MOVING_BLOCKS = 1 << 20 };

GL_INLINE void move_eight(const gl_move &move, const gl_moved_row &row, int64_t column) {
  float sums[EIGHT] = {}, values[EIGHT];
  for (int64_t part = 0; row.kept && part < row.parts.count; part++) {
    load_eight(move.from.data, move.from.dtype, row.from + column + part * row.parts.step, values);
#pragma unroll
    for (int i = 0; i < EIGHT; i++) sums[i] += values[i];
  }
  if (move.accumulates) load_eight(move.to.data, move.to.dtype, row.to + column, values);
  const float factor = (float)row.factor;
#pragma unroll
  for (int i = 0; i < EIGHT; i++) sums[i] = sums[i] * factor + (move.accumulates ? values[i] : 0);
  store_eight(move.to.data, move.to.dtype, row.to + column, sums);
}

/* Each row has `eights` such threads, and then one for each other element. */
static __global__ __launch_bounds__(GL_BLOCK) void move_rows(const __grid_constant__ gl_move move,
                                                             int64_t rows, int64_t eights) {
  const uint64_t per_row = move.to.sizes[1] - eights * (EIGHT - 1);
  for (uint64_t index = (uint64_t)blockIdx.x * GL_BLOCK + threadIdx.x; index < rows * per_row;
       index += (uint64_t)gridDim.x * GL_BLOCK) {
    const int64_t own = index % per_row;
    const gl_moved_row row = gl_open_moved_row(&move, index / per_row);
    if (row.kept && row.parts.count == 0) continue;
    if (own < eights) {
      move_eight(move, row, own * EIGHT);
    } else {
      gl_move_element(&move, &row, own + eights * (EIGHT - 1));
    }
  }
}

static bool has_eights(const gl_matrix &matrix) {
  return matrix.dtype != GPULOSS_FLOAT64 && matrix.strides[1] == 1 &&
         matrix.strides[0] % EIGHT == 0 && (uintptr_t)matrix.data % 16 == 0;
}

gpuloss_status gl_cuda_move_rows(const gl_move *move, const gl_context *context) {
  int64_t rows = gl_moved_rows(move);
  const bool in_eights =
      has_eights(move->from) && has_eights(move->to) && move->map.factor_dtype != GPULOSS_FLOAT64;
  int64_t eights = in_eights ? move->to.sizes[1] / EIGHT : 0;
  const int64_t threads = rows * (move->to.sizes[1] - eights * (EIGHT - 1));
  if (threads == 0) return GPULOSS_OK;
  const auto blocks = (unsigned)std::min<int64_t>((threads - 1) / GL_BLOCK + 1, MOST_MOVING_BLOCKS);
  void *arguments[] = {(void *)move, &rows, &eights};
  return gl_launch_kernel((const void *)move_rows, blocks, GL_BLOCK, arguments, 0, context);
}
