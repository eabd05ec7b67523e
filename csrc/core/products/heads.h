/* Linear heads, with a rowwise loss as the epilogue of their products.
 *
 * The tokens are listed with the kept ones first, and strips gather them in that order. An epilogue
 * leaves a strip's slopes, which are its logits' gradient up to a factor for each row. That factor
 * goes on the input's rows before the weight's product, and on the result of the input's. So slopes
 * can wait for an upstream gradient that comes only in backward. */
#ifndef GL_CORE_PRODUCTS_HEADS_H
#define GL_CORE_PRODUCTS_HEADS_H

#include "core/products/driver.h"

/* The call as the rowwise loss would see it, if the logits existed. They have strides of 0. */
typedef struct gl_logits_call {
  gpuloss_call call;
  gpuloss_tensor inputs[GL_MAX_INPUTS], gradients[GL_MAX_INPUTS];
  int64_t sizes[2];
  bool differentiates; /* this pass writes gradients */
} gl_logits_call;

/* A gradient that every strip adds to. The sums are the gradient itself, or are copied there. */
typedef struct gl_summed_gradient {
  gl_matrix sums, gradient;
} gl_summed_gradient;

/* One head's matrices. Absent ones are not needed. */
typedef struct gl_head_plan {
  gl_matrix input, input_gradient;
  /* The factors, in the head's dtype. */
  gl_matrix left, right;
  gl_matrix ones; /* the left factor of the bias */
  gl_matrix rounded_bias, bias;
  /* A piece of the logits, and of what the loss sees, which differs under the head's transform. */
  gl_matrix logits, seen;
  gl_matrix slopes;
  gl_summed_gradient weight_gradient, bias_gradient;
  bool has_slopes;
  bool adjusts_slopes; /* the loss leaves its gradient in `seen`, for more to be done to it */
} gl_head_plan;

/* Numbers of the arithmetic's type, on the device. */
enum { GL_ONE, GL_UNIT, GL_GUESS, GL_COUNT, GL_PER_TERM, GL_TOTAL, GL_FILLER, GL_SCALARS };

/* Tokens that are taken alike. */
typedef struct gl_run {
  gl_rows rows;
  int64_t height, piece;
  bool is_saved; /* its slopes are in `saved` */
} gl_run;

typedef struct gl_scratch {
  void *data;
  size_t bytes;
} gl_scratch;

/* From the factors to the slopes. */
typedef enum gl_way {
  GL_BY_ROWS,    /* float32 logits, then the rowwise engine */
  GL_BY_SOFTMAX, /* no logits, and slopes with factors: see gl_softmax */
  GL_BY_DIVERGENCE
} gl_way;

typedef struct gl_heads_plan {
  int32_t pairs; /* of blocks of the library's own products, or 0 for the caller's */
  gl_way way;
  bool differentiates;
  bool defers;      /* the slopes are for an upstream gradient of `magnifier` on the first output */
  double magnifier; /* 1, but in float16 as much as fits */
  bool has_factors; /* the epilogue's slopes need them */
  gl_run saved_run, other_run;
  gl_head_plan heads[GL_MAX_HEADS];
  gl_matrix saved_slopes, saved_factors;

  gl_listing listing;
  void *scalars[GL_SCALARS];
  void *sums; /* of each piece by rows, and otherwise of each token */
  /* These have a row for each token of a strip, and a column for each output. */
  gl_matrix terms, statistics, upstream, factors;
  gl_scratch row_saved, row_workspace;
  gl_scratch scratch, all_scratch; /* the second starts earlier, with the left factors */
} gl_heads_plan;

static inline bool gl_exists(gl_matrix matrix) { return matrix.dtype != GPULOSS_ABSENT; }

static inline bool gl_starts_on_16_bytes(const gpuloss_tensor *tensor) {
  return tensor->dtype == GPULOSS_ABSENT || (uintptr_t)tensor->data % 16 == 0;
}

static inline bool gl_head_transforms(const gpuloss_head *head) {
  return head->softcap != 0 || (head->logit_scale != 0 && head->logit_scale != 1);
}

/* The upstream gradient for which deferred slopes are found, or 0 if nothing bounds them. */
double gl_deferred_magnifier(const gpuloss_call *call, const gl_job *job);

/* Validates a call with heads, and makes `job` that of `logits`. */
gpuloss_status gl_validate_heads(const gpuloss_call *call, gl_logits_call *logits, gl_job *job);

/* Returns the bytes of workspace that the plan takes. Without a workspace it only measures. `pairs`
 * is what the backend counts. */
size_t gl_plan_heads(const gpuloss_call *call, const gl_job *job, bool differentiates, int pairs,
                     void *workspace, gl_heads_plan *plan);

/* Fills in the plan's runs, given all that comes before them. */
void gl_plan_runs(const gpuloss_call *call, const gl_job *job, gl_heads_plan *plan);

int64_t gl_logits_stride(const gl_job *job);
/* How many strips may each round a half weight's gradient, before it is summed in float32. */
int64_t gl_most_roundings(const gpuloss_head *head);

/* `job` has only what gl_check_options finds, and its backend. */
gpuloss_status gl_run_heads(gl_job *job);

#endif
