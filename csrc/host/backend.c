#include "host/products/head_steps.h"
#include "host/products/pairs.h"

static gpuloss_status save_guess(const gl_plan *plan, const gl_context *context) {
  (void)context;
  gl_save_guess(plan);
  return GPULOSS_OK;
}

const gl_backend gl_host_backend = {.pointwise = gl_host_pointwise,
                                    .rowwise = gl_host_rowwise,
                                    .save_guess = save_guess,
                                    .count_rows = gl_host_count_rows,
                                    .pairs = &gl_host_pair_steps,
                                    .heads = &gl_host_head_steps};
