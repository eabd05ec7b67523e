/* The strips engine on a matrix times its own transpose; strips.h has the data that kernels see. */
#ifndef GL_CORE_SELF_PRODUCT_H
#define GL_CORE_SELF_PRODUCT_H

#include "core/strips_driver.h"

/* Lays out the product of a [rows, depth] matrix. */
gl_strips gl_plan_self_product(const gl_job *job, int64_t rows, int64_t depth, bool wants_gradient,
                               gl_arena *arena);

typedef gpuloss_status (*gl_strip_function)(const void *state, const gl_strip *strip);

gpuloss_status gl_run_self_product(const gl_job *job, const gl_strips *strips,
                                   gl_strip_function function, const void *state);

/* Reduces the job's terms into its output. `counted`, if given, is the mask of those in a mean. */
gpuloss_status gl_reduce_terms(const gl_job *job, void *terms, uint8_t *counted,
                               const gl_context *context);

/* Backward of a reduced loss: scales the gradient of the sum, which forward saved. */
gpuloss_status gl_scale_saved_gradient(const gl_job *job, bool counts_terms);

#endif
