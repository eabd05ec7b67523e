#include <string.h>

#include "core/job.h"
#include "core/pairs.h"
#include "core/parameters.h"

/* These take a table line's parameters. The first element is there because C has no empty array. */
#define PADDED(...) ((const gl_parameter[]){ANY(padding), __VA_ARGS__})
#define LISTED(...) (PADDED(__VA_ARGS__) + 1)
#define COUNTED(...) (sizeof PADDED(__VA_ARGS__) / sizeof(gl_parameter) - 1)

/* The last arguments are the fields of gpuloss_loss_info from `outputs` on. */
#define LOSS(name, formula, engine, inputs, parameters, label, weight, saved, run, ...) \
  {{name, engine, (inputs) + ((label) != GL_NO_LABEL), COUNTED parameters, saved,       \
    (label) != GL_NO_LABEL ? (inputs) : 0, (weight) != GL_NO_WEIGHT, __VA_ARGS__},      \
   LISTED parameters,                                                                   \
   formula,                                                                             \
   label,                                                                               \
   weight,                                                                              \
   run},

#define POINTWISE(name, inputs, parameters, switches, weight, fault)                            \
  LOSS(#name, GL_FORMULA_##name, GPULOSS_POINTWISE, inputs, parameters, GL_NO_LABEL, weight, 0, \
       gl_run_pointwise, .outputs = 1)

#define MONITORED(name, inputs, parameters, count)                                                 \
  LOSS(#name, GL_FORMULA_##name, GPULOSS_POINTWISE, inputs, parameters, GL_NO_LABEL, GL_NO_WEIGHT, \
       0, gl_run_pointwise, .outputs = 1, .statistics = (count))

#define LIKELIHOOD(name, inputs, fault)                                                       \
  LOSS(#name, GL_FORMULA_##name, GPULOSS_POINTWISE, inputs, (), GL_NO_LABEL, GL_NO_WEIGHT, 0, \
       gl_run_pointwise, .outputs = 1, .sums_gradients = 1)

#define SUMMED(name, inputs, parameters, label, weight, peaks, sums, saved, cancels)        \
  LOSS(#name, GL_FORMULA_##name, GPULOSS_ROWWISE, inputs, parameters, label, weight, saved, \
       gl_run_rowwise, .outputs = 1)

#define STATISTICS(name, inputs, parameters, peaks, sums, saved, count, locates)           \
  LOSS(#name, GL_FORMULA_##name, GPULOSS_ROWWISE, inputs, parameters, GL_CLASS_OR_IGNORED, \
       GL_NO_WEIGHT, saved, gl_run_rowwise, .outputs = (count))

#define DIVERGENCE(name, inputs, parameters, takes_logs) \
  GL_SECOND_PASS(SUMMED, name, inputs, parameters)

#define LIST(name, inputs) SUMMED(name, inputs, (), GL_CLASS_LIST, GL_NO_WEIGHT, 0, 0, 0, 0)

#define PAIRS(name, loss, parameters)                                                         \
  LOSS(name, loss, GPULOSS_STRIPS, 2, parameters, GL_NO_LABEL, GL_NO_WEIGHT, 0, gl_run_pairs, \
       .outputs = 1)

/* clang-format off */
static const gl_loss losses[] = {
  LOSS("value", GL_FORMULA_mse, GPULOSS_POINTWISE, 2, (), GL_NO_LABEL, GL_NO_WEIGHT, 0,
       gl_run_pointwise, .outputs = 1)
  PAIRS("fast_ap", GL_FAST_AP, (NATURAL(num_bins), FLAG(centers), FLAG(own)))
  PAIRS("supcon", GL_SUPCON, (ANY(scale), FLAG(own)))
  PAIRS("nt_xent", GL_NT_XENT, (ANY(scale), FLAG(own)))
  PAIRS("info_nce", GL_INFO_NCE, (ANY(scale), FLAG(symmetric)))
  PAIRS("siglip", GL_SIGLIP, (ANY(scale), ANY(bias)))
  GL_SUMMED_LOSSES(SUMMED)
  GL_POINTWISE_LOSSES(POINTWISE)
  GL_MONITORED_LOSSES(MONITORED)
  GL_LIKELIHOODS(LIKELIHOOD)
  GL_STATISTICS(STATISTICS)
  GL_DIVERGENCES(DIVERGENCE)
  GL_LIST_LOSSES(LIST)
};
/* clang-format on */

enum { LOSS_COUNT = sizeof losses / sizeof *losses };

const gl_loss *gl_find_loss(const char *name) {
  for (size_t i = 0; name && i < LOSS_COUNT; i++) {
    if (losses[i].info.name[0] == name[0] && strcmp(losses[i].info.name, name) == 0)
      return &losses[i];
  }
  return NULL;
}

const gpuloss_loss_info *gpuloss_find_loss(const char *name) {
  const gl_loss *loss = gl_find_loss(name);
  return loss ? &loss->info : NULL;
}

const gpuloss_loss_info *gpuloss_loss_at(size_t index) {
  return index < LOSS_COUNT ? &losses[index].info : NULL;
}
