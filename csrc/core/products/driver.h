/* The strips engine: a loss on the rows of left x right^T, without ever holding that matrix. This
 * is what heads and pairs share: the workspace, matrices, and the loop over strips. */
#ifndef GL_CORE_PRODUCTS_DRIVER_H
#define GL_CORE_PRODUCTS_DRIVER_H

#include "core/plan/planning.h"
#include "core/products/matrix.h"

/* Hands out parts of the workspace. With a NULL base it only measures. */
typedef struct gl_arena {
  char *base;
  size_t used;
} gl_arena;

void *gl_take(gl_arena *arena, int64_t count, size_t element_bytes);

static inline gl_matrix gl_dense(void *data, int dtype, int64_t rows, int64_t columns) {
  return (gl_matrix){data, {rows, columns}, {columns, 1}, dtype};
}

static inline gl_matrix gl_transposed(gl_matrix m) {
  return (gl_matrix){m.data, {m.sizes[1], m.sizes[0]}, {m.strides[1], m.strides[0]}, m.dtype};
}

static inline gpuloss_tensor gl_tensor_of(const gl_matrix *m) {
  return (gpuloss_tensor){m->data, m->sizes, m->strides, 2, m->dtype};
}

gl_matrix gl_rows_of(gl_matrix matrix, gl_rows rows);

/* out = a b, plus `out` if it `accumulates`, or else plus any `bias`. */
gpuloss_status gl_multiply(const gl_job *job, gl_matrix a, gl_matrix b, gl_matrix out,
                           bool accumulates, const gpuloss_tensor *bias);

typedef gpuloss_status (*gl_strip_step)(const void *state, gl_rows rows);

typedef struct gl_strip_steps {
  gl_strip_step score;         /* multiplies the rows by the whole right factor */
  gl_strip_step row_function;  /* turns the scores into terms, and in place into their gradient */
  gl_strip_step multiply_back; /* multiplies that into the gradients of both factors */
} gl_strip_steps;

/* Without rows there is still one strip, so that every gradient is written. */
gpuloss_status gl_run_strips(gl_strip_steps steps, const void *state, int64_t rows, int64_t height);

#endif
