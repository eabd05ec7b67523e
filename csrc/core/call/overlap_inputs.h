/* The inputs of an overlap loss. */
#ifndef GL_CORE_CALL_OVERLAP_INPUTS_H
#define GL_CORE_CALL_OVERLAP_INPUTS_H

#include "core/call/job.h"

typedef enum gl_activation { GL_SOFTMAX, GL_SIGMOID, GL_NO_ACTIVATION } gl_activation;

enum { GL_CLASS_SUMS = 3 };

/* `saved` has each term's slopes by its sums, and then what a reduction multiplies each part by. */
enum { GL_RATIOS_FACTOR, GL_SURPRISE_FACTOR, GL_OVERLAP_FACTORS };

gpuloss_status gl_check_overlaps(const gl_job *job);

/* [N, C], or [C] for the whole batch. */
gl_shape gl_overlap_terms(const gl_job *job);

#endif
