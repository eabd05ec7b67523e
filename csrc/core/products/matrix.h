/* The operands of the strips engine's products. */
#ifndef GL_CORE_PRODUCTS_MATRIX_H
#define GL_CORE_PRODUCTS_MATRIX_H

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

#endif
