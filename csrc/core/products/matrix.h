/* The operands of the products driver. */
#ifndef GL_CORE_PRODUCTS_MATRIX_H
#define GL_CORE_PRODUCTS_MATRIX_H

#include <stdbool.h>
#include <stddef.h>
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

/* Which of a head's products it is. That fixes the layouts, and which axis has the tokens. */
typedef enum gl_role { GL_NO_ROLE, GL_SCORES, GL_INPUT_GRADIENT, GL_WEIGHT_GRADIENT } gl_role;

/* A head takes its tokens in an order with the kept ones first, and only the device knows how many
 * those are. Such a count is of all strips, of which this one starts at `first`. */
typedef struct gl_kept_tokens {
  const int64_t *count;
  int64_t first;
} gl_kept_tokens;

/* Where a strip's rows are among the caller's, and what they are multiplied by on the way. */
typedef struct gl_row_map {
  const int64_t *order; /* each one's index, or the complement of that if it is dropped */
  const void *factors;  /* or NULL */
  int32_t factor_dtype;
} gl_row_map;

/* out = a b, plus `out` if it `accumulates`, or else plus any `bias`, which is one column. */
typedef struct gl_product {
  gl_matrix a, b, out;
  bool accumulates;
  gl_matrix bias;
  gl_axis ragged;  /* its size may be one that tensor cores do not like */
  int32_t deepest; /* if not 0, it is added up from pieces of this depth */

  /* The rest is for heads, and for the library's own product. */
  gl_role role;
  gl_kept_tokens
      kept;          /* if there is a count, the others' rows of the scores may stay as they are */
  gl_row_map placed; /* of an input's gradient: `out` is all the caller's rows */
  int32_t pairs;     /* of blocks, if the library's own kernel multiplies */
  uint32_t *tickets; /* by which those take their tiles. It is 0 between products */
  void *scratch;
  size_t scratch_bytes;
} gl_product;

#endif
