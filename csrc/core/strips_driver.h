/* Sizing and running the strips engine; strips.h has the data that kernels see. */
#ifndef GL_CORE_STRIPS_DRIVER_H
#define GL_CORE_STRIPS_DRIVER_H

#include "core/job.h"

/* Hands out parts of the workspace. With a NULL base it only measures. */
typedef struct gl_arena {
  char *base;
  size_t used;
} gl_arena;

void *gl_take(gl_arena *arena, int64_t count, size_t element_bytes);

/* Lays out the product of a [rows, depth] matrix with its own transpose. */
gl_strips gl_plan_self_product(const gl_job *job, int64_t rows, int64_t depth, bool wants_gradient,
                               gl_arena *arena);

typedef gpuloss_status (*gl_row_function)(const void *state, const gl_strip *strip);

gpuloss_status gl_run_strips(const gl_job *job, const gl_strips *strips, gl_row_function function,
                             const void *state);

/* Reduces the job's terms into its output. `counted`, if given, is the mask of those in a mean. */
gpuloss_status gl_reduce_terms(const gl_job *job, void *terms, uint8_t *counted,
                               const gl_context *context);

/* Backward of a reduced loss: scales the gradient of the sum, which forward saved. */
gpuloss_status gl_scale_saved_gradient(const gl_job *job, bool counts_terms);

#endif
