/* The host's steps for losses on pairs. They compute in float64 on scores of either precision. */
#ifndef GL_HOST_PRODUCTS_PAIRS_H
#define GL_HOST_PRODUCTS_PAIRS_H

#include "core/products/pair_partners.h"
#include "host/base/engines.h"

extern const gl_pair_steps gl_host_pair_steps;

gpuloss_status gl_host_prepare(const gl_pairs *pairs, const gl_context *context);
gpuloss_status gl_host_write_gradients(const gl_pairs *pairs, const gl_context *context);
gpuloss_status gl_host_sum_columns(const gl_pairs *pairs, gl_rows rows, bool fresh,
                                   const gl_context *context);
gpuloss_status gl_host_merge_columns(const gl_pairs *pairs, const gl_context *context);
gpuloss_status gl_host_rank(const gl_pairs *pairs, gl_rows rows, const gl_context *context);

#endif
