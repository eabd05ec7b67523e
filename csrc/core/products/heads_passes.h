/* What a call with heads asks of the other engines: to set, convert, count, sum and scale numbers.
 */
#ifndef GL_CORE_PRODUCTS_HEADS_PASSES_H
#define GL_CORE_PRODUCTS_HEADS_PASSES_H

#include "core/products/heads.h"

typedef struct gl_heads_work {
  const gpuloss_call *call;
  const gl_job *job; /* on the logits */
  gl_heads_plan plan;
  gl_run run; /* the one at hand */
  gl_context context;
  gl_plan whole; /* knows the denominator */
} gl_heads_work;

static inline int gl_work_dtype(const gl_heads_work *work) {
  return gl_real_dtype(work->job->wide);
}

static inline gpuloss_tensor gl_scalar(const gl_heads_work *work, int which) {
  return (gpuloss_tensor){.data = work->plan.scalars[which], .dtype = gl_work_dtype(work)};
}

/* Sets a scalar from `tensor`, or else to `number`. */
gpuloss_status gl_set_scalar(const gl_heads_work *work, int which, const gpuloss_tensor *tensor,
                             double number);
gpuloss_status gl_set_guess(const gl_heads_work *work, const gpuloss_tensor *tensor,
                            const double *number);

/* Copies or sums the numbers into the call's output. */
gpuloss_status gl_pass_forward(const gl_heads_work *work, gpuloss_call call, gl_matrix from);
gpuloss_status gl_convert(const gl_heads_work *work, gl_matrix from, gl_matrix to);

/* What each strip divides its sum by, so that no sum overflows where the mean does not. */
double gl_sum_unit(const gl_heads_work *work);

/* Multiplies a scalar by the unit, and divides it as the reduction divides the sum of the terms. */
gpuloss_status gl_divide_scalar(const gl_heads_work *work, int which, gpuloss_tensor to);

gpuloss_status gl_fill(const gl_heads_work *work, gl_matrix matrix, double number);
/* With that of each term of a reduced loss. */
gpuloss_status gl_fill_with_upstream(const gl_heads_work *work, gl_matrix matrix);

/* The first fills in the plan's listing, and the second GL_COUNT. */
gpuloss_status gl_list_tokens(const gl_heads_work *work);
gpuloss_status gl_count_kept_rows(const gl_heads_work *work);

/* From the expected upstream gradient to the real one. */
gpuloss_status gl_rescale_gradients(const gl_job *job, const gpuloss_call *call);

#endif
