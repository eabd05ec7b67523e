#include "host/lattice/lattice.h"
#include "host/overlaps/overlaps.h"
#include "host/products/head_steps.h"
#include "host/products/pairs.h"

static gpuloss_status save_guess(const gl_plan *plan, const gl_context *context) {
  (void)context;
  gl_save_guess(plan);
  return GPULOSS_OK;
}

static gpuloss_status find_history(int64_t site, const gl_context *context, uint32_t **history) {
  static uint32_t histories[GPULOSS_MAX_SITE];
  (void)context;
  *history = &histories[site - 1];
  return GPULOSS_OK;
}

static const gl_lattice_steps lattice_steps = {&gl_host_narrow_lattice_steps,
                                               &gl_host_wide_lattice_steps};

const gl_backend gl_host_backend = {.pointwise = gl_host_pointwise,
                                    .rowwise = gl_host_rowwise,
                                    .save_guess = save_guess,
                                    .find_history = find_history,
                                    .count_rows = gl_host_count_rows,
                                    .pairs = &gl_host_pair_steps,
                                    .heads = &gl_host_head_steps,
                                    .overlaps = &gl_host_overlap_steps,
                                    .lattice = &lattice_steps};
