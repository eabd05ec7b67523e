#include "core/products/driver.h"

#include "core/plan/launch.h"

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

static gl_matrix columns_of(gl_matrix matrix, gl_rows columns) {
  return gl_transposed(gl_rows_of(gl_transposed(matrix), columns));
}

static int64_t size_along(const gl_product *product, gl_axis axis) {
  return axis == GL_ROW_AXIS ? product->a.sizes[0] : product->b.sizes[axis == GL_COLUMN_AXIS];
}

/* Hands a part of the product to the caller. A part of its depth that `follows` another is added.
 */
static gpuloss_status multiply_part(const gl_job *job, gl_product part, gl_axis axis, gl_rows range,
                                    bool follows) {
  if (axis == GL_ROW_AXIS) {
    part.a = gl_rows_of(part.a, range);
    part.out = gl_rows_of(part.out, range);
  } else if (axis == GL_DEPTH_AXIS) {
    part.a = columns_of(part.a, range);
    part.b = gl_rows_of(part.b, range);
    part.accumulates |= follows;
  } else if (axis == GL_COLUMN_AXIS) {
    part.b = columns_of(part.b, range);
    part.out = columns_of(part.out, range);
    part.bias = gl_rows_of(part.bias, range);
  }
  const gpuloss_tensor a = gl_tensor_of(&part.a), b = gl_tensor_of(&part.b),
                       out = gl_tensor_of(&part.out);
  const gpuloss_tensor bias = {part.bias.data, part.bias.sizes, part.bias.strides, 1,
                               part.bias.dtype};
  const gpuloss_tensor *addend = part.accumulates               ? &out
                                 : bias.dtype != GPULOSS_ABSENT ? &bias
                                                                : NULL;
  const int code = job->call->multiply(job->call->callback_context, &a, &b, addend, &out);
  if (code == 0) return GPULOSS_OK;
  return gl_fail(job->report, GPULOSS_CALLBACK_FAILED, "multiply returned %d", code);
}

static gpuloss_status multiply(const gl_job *job, const gl_product *product) {
  if (product->deepest > 0) {
    const int64_t depth = size_along(product, GL_DEPTH_AXIS);
    for (gl_rows piece = {0, 0}; piece.first < depth; piece.first += piece.count) {
      piece.count = smaller(depth - piece.first, product->deepest);
      GL_TRY(multiply_part(job, *product, GL_DEPTH_AXIS, piece, piece.first > 0));
    }
    return GPULOSS_OK;
  }
  /* A product that is not a multiple of 8 wide takes three times as long on tensor cores. So the
   * last few of many get a product of their own. */
  const gl_axis axis = product->ragged;
  const int64_t size = size_along(product, axis),
                odd = axis != GL_NO_AXIS && size > 1024 ? size % 8 : 0;
  if (odd > 0) GL_TRY(multiply_part(job, *product, axis, (gl_rows){size - odd, odd}, false));
  if (axis == GL_COLUMN_AXIS && size == 0) return GPULOSS_OK;
  return multiply_part(job, *product, axis, (gl_rows){0, size - odd}, odd > 0);
}

static gpuloss_status multiply_all(const gl_strips *strips, const gl_products *products) {
  if (strips->multiply && products->count > 0) {
    const gl_context context = gl_context_of(strips->job);
    return strips->multiply(products->at, products->count, &context);
  }
  for (int i = 0; i < products->count; i++) GL_TRY(multiply(strips->job, &products->at[i]));
  return GPULOSS_OK;
}

/* The seam: all that lies between a strip's factors and its scores' gradient. A kernel that runs
 * the epilogue on each tile of its own product takes the place of these two steps. */
static gpuloss_status score(const gl_strips *strips, gl_rows rows, gl_epilogue epilogue) {
  gl_products products;
  products.count = 0;
  GL_TRY(strips->list_scores(strips->state, rows, &products));
  GL_TRY(multiply_all(strips, &products));
  return epilogue(strips->state, rows);
}

static gl_rows strip_from(const gl_strips *strips, int64_t first) {
  return (gl_rows){first, smaller(strips->height, strips->rows - first)};
}

gpuloss_status gl_run_strips(const gl_strips *strips) {
  for (int64_t first = strips->height; strips->preview && first < strips->rows;
       first += strips->height)
    GL_TRY(score(strips, strip_from(strips, first), strips->preview));
  for (int64_t first = 0; first == 0 || first < strips->rows; first += strips->height) {
    GL_TRY(score(strips, strip_from(strips, first), strips->epilogue));
    gl_products products;
    products.count = 0;
    strips->list_gradients(strips->state, strip_from(strips, first), &products);
    GL_TRY(multiply_all(strips, &products));
  }
  return GPULOSS_OK;
}
