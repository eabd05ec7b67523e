#include "core/call/registry.h"

#include <string.h>
#include <threads.h>

#define DECLARE(name) extern const gl_loss *const gl_descriptor_##name;
GL_LOSSES(DECLARE)

#define NAME(loss) {.info = {.name = #loss}},
static gl_entry entries[] = {GL_LOSSES(NAME)};

enum { ENTRIES = sizeof entries / sizeof *entries };

static void complete(gl_entry *entry, const gl_loss *loss) {
  gpuloss_loss_info *info = &entry->info;
  entry->declared = loss;
  entry->index = (int32_t)(entry - entries);
  static const gpuloss_engine engines[] = {
      [GL_POINTWISE] = GPULOSS_POINTWISE, [GL_ROWS] = GPULOSS_ROWWISE,
      [GL_LISTS] = GPULOSS_ROWWISE,       [GL_PAIRS] = GPULOSS_STRIPS,
      [GL_OVERLAPS] = GPULOSS_OVERLAPS,   [GL_LATTICE] = GPULOSS_LATTICE};
  info->engine = (int32_t)engines[loss->engine];
  if (loss->engine != GL_PAIRS) {
    entry->label = gl_label_of(loss);
    entry->weight = gl_weight_of(loss);
  }
  info->most_inputs = gl_count_inputs(loss);
  for (int i = 0; i < info->most_inputs; i++) {
    entry->input_names[i] = loss->inputs[i].name;
    info->input_count += !loss->inputs[i].optional;
  }
  while (info->parameter_count < GL_MAX_DECLARED_PARAMETERS &&
         loss->parameters[info->parameter_count].name)
    info->parameter_count++;
  info->saved_per_row = loss->saved;
  info->label_input = entry->label != GL_NO_LABEL ? gl_count_data(loss) : 0;
  info->takes_weight = entry->weight != GL_NO_WEIGHT;
  info->outputs = gl_count_outputs(loss);
  info->statistics = gl_count_names(loss->statistics, GPULOSS_MAX_STATISTICS);
  info->sums_gradients = loss->sums_gradients;
  info->mean_by_weights = entry->weight == GL_MEAN_WEIGHT;
  info->width = loss->width;
  info->takes_heads = loss->takes_heads;
  info->input_names = entry->input_names;
  info->statistic_names = loss->statistics;
  info->parameters = loss->parameters;
}

static void complete_all(void) {
  gl_entry *next = entries;
#define COMPLETE(name) complete(next++, gl_descriptor_##name);
  GL_LOSSES(COMPLETE)
}

const gl_entry *gl_entry_at(size_t index) {
  static once_flag completed = ONCE_FLAG_INIT;
  call_once(&completed, complete_all);
  return index < ENTRIES ? &entries[index] : NULL;
}

const gl_entry *gl_find_entry(const char *name) {
  for (size_t i = 0; name && i < ENTRIES; i++) {
    const char *own = entries[i].info.name;
    if (own[0] == name[0] && strcmp(own, name) == 0) return gl_entry_at(i);
  }
  return NULL;
}
