/* The operands of the products driver. */
#ifndef GL_CORE_PRODUCTS_MATRIX_H
#define GL_CORE_PRODUCTS_MATRIX_H

#include <stdbool.h>
#include <stdint.h>

/* Unlike a gpuloss_tensor, it holds its sizes. A zeroed one is absent. */
typedef struct gl_matrix {
  void *data;
  int64_t sizes[2], strides[2];
  int32_t dtype;
} gl_matrix;

/* Consecutive rows of the left factor. */
typedef struct gl_rows {
  int64_t first, count;
} gl_rows;

/* The sizes of out = a b, where a is [rows, depth] and b is [depth, columns]. */
typedef enum gl_axis { GL_NO_AXIS, GL_ROW_AXIS, GL_DEPTH_AXIS, GL_COLUMN_AXIS } gl_axis;

/* out = a b, plus `out` if it `accumulates`, or else plus any `bias`, which is one column. */
typedef struct gl_product {
  gl_matrix a, b, out;
  bool accumulates;
  gl_matrix bias;
  gl_axis ragged;  /* its size may be one that tensor cores do not like */
  int32_t deepest; /* if not 0, it is added up from pieces of this depth */
} gl_product;

#endif
