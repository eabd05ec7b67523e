/* The products driver: a loss on the rows of left x right^T, without ever holding that matrix.
 *
 * For each strip of rows, the driver multiplies out the scores, has an epilogue turn them into
 * terms and into their own gradient, and multiplies that back into the factors' gradients. Heads
 * and pairs only describe those products and supply the epilogue. Every product is made here. */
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

typedef struct gl_strips {
  const gl_job *job;
  const void *state;
  int64_t rows, height;
  /* Optional: takes the place of the caller's product. */
  gpuloss_status (*multiply)(const gl_product *products, int count, const gl_context *context);

  /* Lists the products that give a strip's scores, and gets their factors ready. */
  gpuloss_status (*list_scores)(const void *state, gl_rows rows, gl_products *products);
  /* Optional: sees every strip but the first beforehand, for a loss that also sums down columns. */
  gl_epilogue preview;
  gl_epilogue epilogue;
  /* Lists the products that take the scores' gradient to the factors'. */
  void (*list_gradients)(const void *state, gl_rows rows, gl_products *products);
} gl_strips;

/* Without rows there is still one strip, so that every gradient is written. */
gpuloss_status gl_run_strips(const gl_strips *strips);

#endif
