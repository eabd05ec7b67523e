/* The products driver: a loss on the rows of left x right^T, without ever holding that matrix.
 *
 * For each strip of rows, the driver multiplies out the scores, has an epilogue turn them into
 * terms and into their own gradient, and multiplies that back into the factors' gradients. Heads
 * and pairs only describe those products and supply the epilogue. A product is the caller's, or on
 * Hopper a head's may be the library's own, which can run the epilogue on each of its tiles. */
#ifndef GL_CORE_PRODUCTS_DRIVER_H
#define GL_CORE_PRODUCTS_DRIVER_H

#include "core/plan/planning.h"
#include "core/products/head_steps.h"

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

/* A vector becomes a column. */
gl_matrix gl_matrix_of(const gpuloss_tensor *tensor);
gl_matrix gl_rows_of(gl_matrix matrix, gl_rows rows);

/* Of an input's gradient that the caller multiplies, and of logits. */
static inline int gl_at_least_float32(int dtype) {
  return dtype == GPULOSS_FLOAT64 ? dtype : GPULOSS_FLOAT32;
}

enum { GL_MOST_PRODUCTS = 6 };

typedef struct gl_products {
  gl_product at[GL_MOST_PRODUCTS];
  int count;
} gl_products;

static inline void gl_add_product(gl_products *products, gl_product product) {
  products->at[products->count++] = product;
}

/* It finds the scores of `rows` where their products put them. */
typedef gpuloss_status (*gl_epilogue)(const void *state, gl_rows rows);

/* Lists products, and gets their factors ready. */
typedef gpuloss_status (*gl_lister)(const void *state, gl_rows rows, gl_products *products);

typedef struct gl_strips {
  const gl_job *job;
  const void *state;
  gl_rows rows;
  int64_t height;
  int64_t piece; /* if not 0, a strip is scored this many rows at a time */
  /* Optional: takes the place of the caller's product. */
  gpuloss_status (*multiply)(const gl_product *products, int count, const gl_context *context);

  /* Those that give the scores. Without it the epilogue needs none, or has a product of its own. */
  gl_lister list_scores;
  /* Optional: sees every strip but the first beforehand, for a loss that also sums down columns. */
  gl_epilogue preview;
  gl_epilogue epilogue;
  /* Those that take the scores' gradient to the factors'. */
  gl_lister list_gradients;
  /* Optional: takes those further. */
  gl_epilogue conclusion;
} gl_strips;

/* Without rows there is still one strip, so that every gradient is written. */
gpuloss_status gl_run_strips(const gl_strips *strips);

#endif
