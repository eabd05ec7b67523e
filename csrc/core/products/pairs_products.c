/* The products of a loss on pairs. A split one is the sum of high times high and of each low half
 * times the other high one. */
#include "core/products/pair_factors.h"
#include "core/products/pairs_driver.h"

/* Tensor cores truncate as they add, so the high halves' product is taken in pieces this deep. */
enum { DEEPEST_SPLIT_PRODUCT = 8192 };

static gl_matrix rows_of(void *data, int dtype, gl_rows rows, int64_t columns) {
  return gl_rows_of(gl_dense(data, dtype, 0, columns), rows);
}

/* Split, the left factor reads [low, high, high] and the right [high, low, high]. The large product
 * thus comes last, and the small ones lose nothing to its truncation. */
static gl_matrix score_factor(const gl_pairs *pairs, int index, gl_rows rows) {
  const gl_side *side = &pairs->sides[index];
  const int64_t depth = pairs->padded_depth;
  if (side->magnified) return rows_of(side->magnified, GPULOSS_FLOAT16, rows, depth);
  if (!pairs->splits_scores) return rows_of(side->values, pairs->strip_dtype, rows, depth);
  uint16_t *first = side->score_halves + (index == GL_LEFT ? depth : 0);
  gl_matrix halves = rows_of(first, GPULOSS_FLOAT16, rows, 4 * depth);
  halves.sizes[1] = 3 * depth;
  return halves;
}

gl_product gl_pair_scores(const gl_pairs *pairs, gl_rows rows) {
  const gl_rows columns = {0, pairs->sides[GL_RIGHT].padded_rows};
  return (gl_product){.a = score_factor(pairs, GL_LEFT, rows),
                      .b = gl_transposed(score_factor(pairs, GL_RIGHT, columns)),
                      .out = gl_dense(pairs->scores, pairs->strip_dtype, rows.count, columns.count),
                      .role = pairs->tiles.block_pairs > 0 ? GL_SCORES : GL_NO_ROLE,
                      .pairs = pairs->tiles.block_pairs,
                      .tickets = pairs->arrivals};
}

/* The product that goes to one side. If it is split, the last two choose the low halves, and the
 * gradient's comes first. */
static gl_product product_to(const gl_pairs *pairs, int index, gl_rows rows, bool low_gradient,
                             bool low_factor) {
  const gl_side *other = &pairs->sides[!index];
  const gl_rows columns = {0, pairs->sides[GL_RIGHT].padded_rows};
  const gl_side *side = &pairs->sides[index];
  const gl_rows summed = index == GL_LEFT ? columns : rows;
  gl_rows own = index == GL_LEFT ? rows : columns;
  if (side->in_place && own.first + own.count > side->rows) own.count = side->rows - own.first;
  const int dtype = pairs->splits_gradient ? GPULOSS_BFLOAT16 : pairs->strip_dtype;
  gl_matrix gradient = gl_dense(pairs->scores, dtype, rows.count, columns.count);
  if (pairs->splits_gradient) {
    gradient.data = pairs->gradient_halves + (low_gradient ? columns.count : 0);
    gradient.strides[0] *= 2;
  }
  const gl_matrix factor =
      rows_of(pairs->splits_gradient ? (void *)other->gradient_halves : other->values, dtype,
              (gl_rows){summed.first + (low_factor ? other->padded_rows : 0), summed.count},
              pairs->padded_depth);
  const bool first =
      (index == GL_LEFT || rows.first == 0) && low_gradient == pairs->splits_gradient;
  return (gl_product){.a = gl_rows_of(index == GL_LEFT ? gradient : gl_transposed(gradient),
                                      (gl_rows){0, own.count}),
                      .b = factor,
                      .out = rows_of(side->sums, pairs->real_dtype, own, pairs->padded_depth),
                      .accumulates = !(first && gl_overwrites_sums(pairs, side)),
                      .ragged = GL_ROW_AXIS};
}

void gl_list_pair_gradients(const gl_pairs *pairs, gl_rows rows, gl_products *products) {
  for (int side = GL_LEFT; side <= GL_RIGHT; side++) {
    if (!pairs->sides[side].trained) continue;
    gl_product high = product_to(pairs, side, rows, false, false);
    if (pairs->splits_gradient) {
      gl_add_product(products, product_to(pairs, side, rows, true, false));
      gl_add_product(products, product_to(pairs, side, rows, false, true));
      high.deepest = DEEPEST_SPLIT_PRODUCT;
    }
    gl_add_product(products, high);
  }
}
