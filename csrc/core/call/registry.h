/* The losses that the build found. It lists them in GL_LOSSES(X), and compiles each on its own. */
#ifndef GL_CORE_CALL_REGISTRY_H
#define GL_CORE_CALL_REGISTRY_H

#include "formulas/descriptor.h"

/* A loss, with what follows from its descriptor. */
typedef struct gl_entry {
  gpuloss_loss_info info;
  const gl_loss *declared;
  int32_t index; /* in GL_LOSSES */
  gl_label_kind label;
  gl_weight_kind weight;
  const char *input_names[GPULOSS_MAX_INPUTS];
} gl_entry;

/* Finds internal losses too. Returns NULL for an unknown name. */
const gl_entry *gl_find_entry(const char *name);

/* Returns NULL past the last. */
const gl_entry *gl_entry_at(size_t index);

#endif
