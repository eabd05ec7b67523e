#include "core/products/driver.h"

#include "core/plan/launch.h"

enum { ARENA_ALIGNMENT = 256 };

void *gl_take(gl_arena *arena, int64_t count, size_t element_bytes) {
  char *part = arena->base ? arena->base + arena->used : NULL;
  arena->used += (size_t)gl_round_up(count * (int64_t)element_bytes, ARENA_ALIGNMENT);
  return part;
}

gl_matrix gl_matrix_of(const gpuloss_tensor *tensor) {
  if (tensor->dtype == GPULOSS_ABSENT) return (gl_matrix){0};
  const bool vector = tensor->ndim == 1;
  return (gl_matrix){tensor->data,
                     {tensor->sizes[0], vector ? 1 : tensor->sizes[1]},
                     {tensor->strides[0], vector ? 1 : tensor->strides[1]},
                     tensor->dtype};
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

/* A part of the depth that `follows` another is added to it. */
static gl_product part_of(gl_product part, gl_axis axis, gl_rows range, bool follows) {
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
  return part;
}

static gpuloss_status call_back(const gl_job *job, gl_product product) {
  const gpuloss_tensor a = gl_tensor_of(&product.a), b = gl_tensor_of(&product.b),
                       out = gl_tensor_of(&product.out);
  const gpuloss_tensor bias = {product.bias.data, product.bias.sizes, product.bias.strides, 1,
                               product.bias.dtype};
  const gpuloss_tensor *addend = product.accumulates            ? &out
                                 : bias.dtype != GPULOSS_ABSENT ? &bias
                                                                : NULL;
  const int code = job->call->multiply(job->call->callback_context, &a, &b, addend, &out);
  if (code == 0) return GPULOSS_OK;
  return gl_fail(job->report, GPULOSS_CALLBACK_FAILED, "multiply returned %d", code);
}

static gpuloss_status multiply_by_caller(const gl_job *job, gl_product product) {
  if (product.kept.count && job->call->device == GPULOSS_HOST) {
    const gl_axis tokens = product.role == GL_WEIGHT_GRADIENT ? GL_DEPTH_AXIS : GL_ROW_AXIS;
    const int64_t covered = gl_rows_to_cover(product.kept, size_along(&product, tokens));
    if (covered == 0 && product.kept.first > 0) return GPULOSS_OK;
    product = part_of(product, tokens, (gl_rows){0, covered}, false);
  }
  /* A product that is not a multiple of 8 wide takes three times as long on tensor cores. So the
   * last few of many get a product of their own. */
  const gl_axis axis = product.ragged;
  const int64_t size = size_along(&product, axis),
                odd = axis != GL_NO_AXIS && size > 1024 ? size % 8 : 0;
  if (odd > 0) GL_TRY(call_back(job, part_of(product, axis, (gl_rows){size - odd, odd}, false)));
  if (axis == GL_COLUMN_AXIS && size == 0) return GPULOSS_OK;
  return call_back(job, part_of(product, axis, (gl_rows){0, size - odd}, odd > 0));
}

static gpuloss_status multiply_whole(const gl_job *job, gl_product product) {
  const gl_context context = gl_context_of(job);
  if (product.pairs > 0) return job->backend->heads->multiply(&product, &context);
  if (!product.placed.order) return multiply_by_caller(job, product);
  const gl_move placing = {.from = gl_dense(product.scratch, gl_at_least_float32(product.a.dtype),
                                            product.a.sizes[0], product.b.sizes[1]),
                           .to = product.out,
                           .direction = GL_SCATTER,
                           .map = product.placed};
  product.out = placing.from;
  GL_TRY(multiply_by_caller(job, product));
  return job->backend->heads->move_rows(&placing, &context);
}

static gpuloss_status multiply(const gl_job *job, const gl_product *product) {
  const int64_t depth = size_along(product, GL_DEPTH_AXIS);
  if (product->deepest == 0 || depth <= product->deepest) return multiply_whole(job, *product);
  for (gl_rows piece = {0, 0}; piece.first < depth; piece.first += piece.count) {
    piece.count = smaller(depth - piece.first, product->deepest);
    GL_TRY(multiply_whole(job, part_of(*product, GL_DEPTH_AXIS, piece, piece.first > 0)));
  }
  return GPULOSS_OK;
}

static gpuloss_status multiply_listed(const gl_strips *strips, gl_lister list, gl_rows rows) {
  gl_products products;
  products.count = 0;
  if (list) GL_TRY(list(strips->state, rows, &products));
  if (strips->multiply && products.count > 0) {
    const gl_context context = gl_context_of(strips->job);
    return strips->multiply(products.at, products.count, &context);
  }
  for (int i = 0; i < products.count; i++) GL_TRY(multiply(strips->job, &products.at[i]));
  return GPULOSS_OK;
}

/* The rows from `done` on, but at most `most`. */
static gl_rows next_of(gl_rows rows, int64_t done, int64_t most) {
  return (gl_rows){rows.first + done, smaller(most, rows.count - done)};
}

static gpuloss_status score(const gl_strips *strips, gl_rows strip, gl_epilogue epilogue) {
  const int64_t piece = strips->piece > 0 ? strips->piece : strips->height;
  for (int64_t done = 0; done == 0 || done < strip.count; done += piece) {
    GL_TRY(multiply_listed(strips, strips->list_scores, next_of(strip, done, piece)));
    GL_TRY(epilogue(strips->state, next_of(strip, done, piece)));
  }
  return GPULOSS_OK;
}

gpuloss_status gl_run_strips(const gl_strips *strips) {
  const int64_t height = strips->height;
  for (int64_t done = height; strips->preview && done < strips->rows.count; done += height)
    GL_TRY(score(strips, next_of(strips->rows, done, height), strips->preview));
  for (int64_t done = 0; done == 0 || done < strips->rows.count; done += height) {
    const gl_rows strip = next_of(strips->rows, done, height);
    GL_TRY(score(strips, strip, strips->epilogue));
    GL_TRY(multiply_listed(strips, strips->list_gradients, strip));
    if (strips->conclusion) GL_TRY(strips->conclusion(strips->state, strip));
  }
  return GPULOSS_OK;
}
