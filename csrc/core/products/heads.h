/* Linear heads, with a rowwise loss as the epilogue of their products. */
#ifndef GL_CORE_PRODUCTS_HEADS_H
#define GL_CORE_PRODUCTS_HEADS_H

#include "core/products/driver.h"

/* The call as the rowwise loss would see it, if the logits existed. They have strides of 0. */
typedef struct gl_logits_call {
  gpuloss_call call;
  gpuloss_tensor inputs[GL_MAX_INPUTS], gradients[GL_MAX_INPUTS];
  int64_t sizes[2];
  bool differentiates;
} gl_logits_call;

/* A gradient that every strip adds to. The sums are the gradient itself, or are copied there. */
typedef struct gl_summed_gradient {
  gl_matrix sums, gradient;
} gl_summed_gradient;

/* One head's matrices. The factors are in the head's dtype, and absent ones are not needed. */
typedef struct gl_head_plan {
  gl_matrix input, input_gradient;
  gl_matrix left; /* a strip's rows of the input, converted and with zeros in the dropped ones */
  gl_matrix right, bias;
  gl_matrix ones; /* the left factor of the bias */
  gl_matrix logits;
  gl_summed_gradient weight_gradient, bias_gradient;
  bool differentiates;
} gl_head_plan;

/* Numbers of the arithmetic's type, on the device. */
enum { GL_ONE, GL_UNIT, GL_GUESS, GL_COUNT, GL_PER_TERM, GL_TOTAL, GL_SCALARS };

typedef struct gl_heads_plan {
  int64_t height, strips;
  gl_head_plan heads[GL_MAX_HEADS];
  void *row_workspace;
  void *scalars[GL_SCALARS];
  void *strip_sums;
  void *saved, *terms, *kept; /* of one strip */
  size_t saved_bytes;
} gl_heads_plan;

/* A vector becomes a column. */
gl_matrix gl_matrix_of(const gpuloss_tensor *tensor);

/* Validates a call with heads, and makes `job` that of `logits`. */
gpuloss_status gl_validate_heads(const gpuloss_call *call, gl_logits_call *logits, gl_job *job);

/* Returns the bytes of workspace that the plan takes. Without a workspace it only measures. */
size_t gl_plan_heads(const gpuloss_call *call, const gl_job *job, bool differentiates,
                     void *workspace, gl_heads_plan *plan);

/* `job` has only what gl_check_options finds, and its backend. */
gpuloss_status gl_run_heads(gl_job *job);

#endif
