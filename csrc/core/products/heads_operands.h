/* A strip's operands: where they are, and how they get there from the caller's rows. */
#ifndef GL_CORE_PRODUCTS_HEADS_OPERANDS_H
#define GL_CORE_PRODUCTS_HEADS_OPERANDS_H

#include "core/products/heads_passes.h"

static inline gl_matrix gl_top(gl_matrix matrix, gl_rows rows) {
  return gl_rows_of(matrix, (gl_rows){0, rows.count});
}

/* `factors` may be absent. */
gl_row_map gl_map_of(const gl_heads_work *work, gl_rows rows, gl_matrix factors);

/* Between all the caller's rows and the top of a strip's matrix. */
gpuloss_status gl_gather(const gl_heads_work *work, gl_rows rows, gl_matrix from, gl_matrix factors,
                         gl_matrix to);
gpuloss_status gl_scatter(const gl_heads_work *work, gl_rows rows, gl_matrix from, gl_matrix to);

/* A row for each token, and a column for each output. */
gl_matrix gl_by_token(const gpuloss_tensor *outputs);
/* Fills the plan's `upstream`, unless the slopes are deferred. */
gpuloss_status gl_gather_upstream(const gl_heads_work *work, gl_rows rows);

/* Where these rows' slopes go. Absent if they are not needed. */
gl_matrix gl_slopes_of(const gl_heads_work *work, int head, gl_rows rows);

/* Gathers the left factor, and describes its product with the weight, but for the result. */
gpuloss_status gl_prepare_scores(const gl_heads_work *work, int head, gl_rows rows,
                                 gl_product *scores);

/* The epilogues, by gl_way. The rowwise one runs on the logits that `gl_list_logits` gives. */
gpuloss_status gl_list_logits(const void *work, gl_rows rows, gl_products *products);
gpuloss_status gl_rowwise_epilogue(const void *work, gl_rows rows);
gpuloss_status gl_softmax_epilogue(const void *work, gl_rows rows);
gpuloss_status gl_divergence_epilogue(const void *work, gl_rows rows);
/* How many of the plan's `sums` the rowwise one has written before these rows. */
int64_t gl_pieces_before(const gl_heads_work *work, int64_t row);

#endif
