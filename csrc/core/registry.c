#include <string.h>

#include "core/job.h"
#include "core/pairs.h"

#define LOSS(name, formula, engine, inputs, parameters, label, weight, saved, outputs, run) \
  {{name, engine, (inputs) + ((label) != GL_NO_LABEL), parameters, saved,                   \
    (label) != GL_NO_LABEL ? (inputs) : 0, (weight) != GL_NO_WEIGHT, outputs},              \
   formula,                                                                                 \
   label,                                                                                   \
   weight,                                                                                  \
   run},

#define POINTWISE(name, inputs, parameters, switches, weight, fault)                               \
  LOSS(#name, GL_FORMULA_##name, GPULOSS_POINTWISE, inputs, parameters, GL_NO_LABEL, weight, 0, 1, \
       gl_run_pointwise)

#define SUMMED(name, inputs, parameters, label, weight, peaks, sums, saved, cancels)           \
  LOSS(#name, GL_FORMULA_##name, GPULOSS_ROWWISE, inputs, parameters, label, weight, saved, 1, \
       gl_run_rowwise)

#define STATISTICS(name, inputs, parameters, peaks, sums, saved, outputs, locates)         \
  LOSS(#name, GL_FORMULA_##name, GPULOSS_ROWWISE, inputs, parameters, GL_CLASS_OR_IGNORED, \
       GL_NO_WEIGHT, saved, outputs, gl_run_rowwise)

#define DIVERGENCE(name, inputs, parameters, takes_logs) \
  GL_SECOND_PASS(SUMMED, name, inputs, parameters)

#define LIST(name, inputs) SUMMED(name, inputs, 0, GL_CLASS_LIST, GL_NO_WEIGHT, 0, 0, 0, 0)

#define PAIRS(name, loss, parameters) \
  LOSS(name, loss, GPULOSS_STRIPS, 2, parameters, GL_NO_LABEL, GL_NO_WEIGHT, 0, 1, gl_run_pairs)

/* clang-format off */
static const gl_loss losses[] = {
  LOSS("value", GL_FORMULA_mse, GPULOSS_POINTWISE, 2, 0, GL_NO_LABEL, GL_NO_WEIGHT, 0, 1,
       gl_run_pointwise)
  PAIRS("fast_ap", GL_FAST_AP, 3)
  PAIRS("supcon", GL_SUPCON, 2)
  PAIRS("nt_xent", GL_NT_XENT, 2)
  PAIRS("info_nce", GL_INFO_NCE, 2)
  PAIRS("siglip", GL_SIGLIP, 2)
  GL_SUMMED_LOSSES(SUMMED)
  GL_POINTWISE_LOSSES(POINTWISE)
  GL_STATISTICS(STATISTICS)
  GL_DIVERGENCES(DIVERGENCE)
  GL_LIST_LOSSES(LIST)
};
/* clang-format on */

const gl_loss *gl_find_loss(const char *name) {
  for (size_t i = 0; name && i < sizeof losses / sizeof *losses; i++) {
    if (losses[i].info.name[0] == name[0] && strcmp(losses[i].info.name, name) == 0)
      return &losses[i];
  }
  return NULL;
}

const gpuloss_loss_info *gpuloss_find_loss(const char *name) {
  const gl_loss *loss = gl_find_loss(name);
  return loss ? &loss->info : NULL;
}
