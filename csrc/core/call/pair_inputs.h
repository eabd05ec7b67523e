/* The inputs of a loss on pairs, which are told apart by their axes. */
#ifndef GL_CORE_CALL_PAIR_INPUTS_H
#define GL_CORE_CALL_PAIR_INPUTS_H

#include "core/call/job.h"

/* What a reduced forward pass saves before the sides' sums, with room to spare that aligns them. */
enum { GL_TOTALS = 8 };
/* Rows and depth are padded with zeros to what tensor cores want. */
enum { GL_PAIR_ALIGNMENT = 8 };

static inline int64_t gl_padded(int64_t size) {
  return gl_round_up(size > 0 ? size : 1, GL_PAIR_ALIGNMENT);
}

/* The place of the first or the second input with so many axes, or -1. */
int gl_place_of(const gpuloss_call *call, int axes, int earlier);
int gl_count_of(const gpuloss_call *call, int axes);

static inline bool gl_is_labelled(const gl_job *job) {
  return job->loss->declared->inputs[1].label == GL_NUMBER;
}

/* Checks what the other losses do not have. */
gpuloss_status gl_check_pairs(const gl_job *job);

int64_t gl_saved_pair_numbers(const gpuloss_call *call);

#endif
