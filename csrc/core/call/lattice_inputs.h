/* The inputs of a lattice loss. */
#ifndef GL_CORE_CALL_LATTICE_INPUTS_H
#define GL_CORE_CALL_LATTICE_INPUTS_H

#include "core/call/job.h"

/* Their places. A joint network's encoded frames take that of the logits. */
enum {
  GL_LOGITS,
  GL_TARGETS,
  GL_INPUT_LENGTHS,
  GL_TARGET_LENGTHS,
  GL_PREDICTIONS,
  GL_JOINT_WEIGHT,
  GL_JOINT_BIAS
};

/* With the padding. lattice.h of the core explains the words. */
typedef struct gl_lattice_sizes {
  int64_t sequences, frames, classes;
  int64_t rows_per_frame, rows; /* the second is of all sequences, as is the next */
  int64_t columns;
} gl_lattice_sizes;

static inline bool gl_has_joint(const gl_job *job) {
  return job->loss->declared->lattice.has_joint;
}

static inline bool gl_transduces(const gl_job *job) {
  return job->loss->declared->lattice.topology == GL_TRANSDUCER;
}

static inline bool gl_lattice_differentiates(int input) {
  return input == GL_LOGITS || input >= GL_PREDICTIONS;
}

gpuloss_status gl_check_lattice(const gl_job *job);
gpuloss_status gl_check_joint_gradient(const gl_job *job, const gpuloss_tensor *gradient);

/* These come after gl_check_lattice. */
gl_lattice_sizes gl_size_lattice(const gl_job *job);
int64_t gl_saved_lattice_numbers(const gl_job *job);

#endif
