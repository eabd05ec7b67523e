#include <string.h>

#include "core/job.h"
#include "losses/table.h"

#define POINTWISE(name, inputs, parameters, switches) \
  {{#name, GPULOSS_POINTWISE, inputs, parameters, 0}, GL_FORMULA_##name, gl_run_pointwise},

#define ROWWISE(name, inputs, parameters, softmaxes, sums, ...)            \
  {{#name, GPULOSS_ROWWISE, inputs, parameters, 2 * (softmaxes) + (sums)}, \
   GL_FORMULA_##name,                                                      \
   gl_run_rowwise},

static const gl_loss losses[] = {{{"fast_ap", GPULOSS_STRIPS, 2, 2, 0}, 0, gl_run_fast_ap},
                                 GL_POINTWISE_LOSSES(POINTWISE) GL_ROWWISE_LOSSES(ROWWISE)};

const gl_loss *gl_find_loss(const char *name) {
  for (size_t i = 0; name && i < sizeof losses / sizeof *losses; i++) {
    if (strcmp(losses[i].info.name, name) == 0) return &losses[i];
  }
  return NULL;
}

const gpuloss_loss_info *gpuloss_find_loss(const char *name) {
  const gl_loss *loss = gl_find_loss(name);
  return loss ? &loss->info : NULL;
}
