#include "core/products/driver.h"

enum { ARENA_ALIGNMENT = 256 };

void *gl_take(gl_arena *arena, int64_t count, size_t element_bytes) {
  char *part = arena->base ? arena->base + arena->used : NULL;
  arena->used += (size_t)gl_round_up(count * (int64_t)element_bytes, ARENA_ALIGNMENT);
  return part;
}

gl_matrix gl_rows_of(gl_matrix matrix, gl_rows rows) {
  if (matrix.data)
    matrix.data =
        (char *)matrix.data + rows.first * matrix.strides[0] * gl_dtype_bytes(matrix.dtype);
  matrix.sizes[0] = rows.count;
  return matrix;
}

gpuloss_status gl_multiply(const gl_job *job, gl_matrix a, gl_matrix b, gl_matrix out,
                           bool accumulates, const gpuloss_tensor *bias) {
  const gpuloss_tensor left = gl_tensor_of(&a), right = gl_tensor_of(&b),
                       result = gl_tensor_of(&out);
  const int code = job->call->multiply(job->call->callback_context, &left, &right,
                                       accumulates ? &result : bias, &result);
  if (code == 0) return GPULOSS_OK;
  return gl_fail(job->report, GPULOSS_CALLBACK_FAILED, "multiply returned %d", code);
}

gpuloss_status gl_run_strips(gl_strip_steps steps, const void *state, int64_t rows,
                             int64_t height) {
  gl_rows strip = {0, 0};
  do {
    strip.count = height < rows - strip.first ? height : rows - strip.first;
    GL_TRY(steps.score(state, strip));
    GL_TRY(steps.row_function(state, strip));
    GL_TRY(steps.multiply_back(state, strip));
    strip.first += strip.count;
  } while (strip.first < rows);
  return GPULOSS_OK;
}
