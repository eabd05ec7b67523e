/* The core's steps for a loss on pairs: describe, lay out, multiply. */
#ifndef GL_CORE_PRODUCTS_PAIRS_DRIVER_H
#define GL_CORE_PRODUCTS_PAIRS_DRIVER_H

#include "core/products/driver.h"
#include "core/products/pairs.h"

/* Fills in all but how products are taken, and the buffers. */
gl_pairs gl_describe_pairs(const gl_job *job);

gpuloss_status gl_choose_pair_products(const gl_job *job, gl_pairs *pairs);

void gl_plan_pair_strips(const gl_job *job, gl_pairs *pairs);

/* Points the totals and the sums into `saved`. */
void gl_lay_out_saved(const gl_job *job, gl_pairs *pairs);

/* Places the other buffers, or `with_sums` all, and returns the bytes that they take. */
size_t gl_lay_out_workspace(gl_pairs *pairs, bool with_sums, void *workspace);

gl_product gl_pair_scores(const gl_pairs *pairs, gl_rows rows);

/* The strip's gradient, times the other factor, goes to the sums of each trained side. */
void gl_list_pair_gradients(const gl_pairs *pairs, gl_rows rows, gl_products *products);

gpuloss_status gl_run_pairs(const gl_job *job);

#endif
