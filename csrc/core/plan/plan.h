/* A validated pointwise or rowwise call, reduced to rows and columns. Engines read only this. */
#ifndef GL_CORE_PLAN_PLAN_H
#define GL_CORE_PLAN_PLAN_H

#include "core/base/elements.h"
#include "core/plan/history.h"
#include "formulas/descriptor.h"

enum {
  GL_ROW_DIMS = GPULOSS_MAX_DIMS - 1,
  GL_PACKET = 4,           /* elements in one vector load */
  GL_TILE = 4 * GL_PACKET, /* elements that a thread holds of each input; in float64, a packet */
  GL_ROW_TILE = 8 * GL_PACKET, /* the same where a team takes a whole row */
  GL_PACKET_BYTES = 16,        /* of the widest load */
  GL_MOST_HELD_CLASSES = 32,   /* of four pixels in a half type, in a thread's registers */
  GL_BLOCK_LOG2 = 8,
  GL_BLOCK = 1 << GL_BLOCK_LOG2, /* threads, unless a team holds its row in registers */
  GL_MAX_TEAM_LOG2 = 9,
  GL_MAX_TEAM = 1 << GL_MAX_TEAM_LOG2,
  GL_MAX_PARTIAL_SUMS = 2048,
  GL_MAX_SUMMING_BLOCKS = GL_MAX_PARTIAL_SUMS / 2, /* pointwise: each may leave two */
  GL_MAX_PARTIAL_COLUMNS = 1 << 18, /* of a summed gradient, over all groups of rows */
  GL_MAX_SHARED_CHUNKS = 508,       /* per row, where several groups sum each */
  GL_MAX_ROW_PARTS = 4096, /* over all rows, where blocks leave their sums in the workspace */
  GL_ROW_PART_BYTES = 128, /* for one such block's sums, of all passes */
  GL_LARGEST_CLUSTER = 16, /* blocks */
  GL_MOST_STAGED_INPUTS = 3,
  GL_FLOAT16_TOP = 14, /* a gradient is scaled to stay under 2^15, which is half of the range */
  GL_BRIEFS = 3,       /* of each team whose rows are in shared memory */
  GL_BRIEF_BYTES = 80,
  GL_INBOX_BYTES = 2560 /* of shared memory, in each block of a cluster */
};

typedef struct gl_operand {
  void *data;
  int64_t column_stride;
  int64_t row_strides[GL_ROW_DIMS];
  int32_t dtype;
  uint32_t bytes;
  bool packed; /* every packet is contiguous, and aligned unless the launch is ragged */
} gl_operand;

/* A step is a forward pass that writes the gradients too. */
typedef enum gl_pass { GL_FORWARD, GL_BACKWARD, GL_STEP } gl_pass;

/* One operand's lines in a sheet, in bytes. See sheets.cuh. */
typedef struct gl_sheet_part {
  const char *end;                               /* past the operand's highest element */
  uint32_t offset, row_step, column_step;        /* in shared memory */
  uint32_t element_step, group_step, last_group; /* there, from a lane's first element */
  uint32_t lines;                                /* 0 if it has no part */
  uint32_t pitch, line_stride;                   /* from line to line, there and in the operand */
  uint32_t length, growth;           /* of a line with one row, and with each further one */
  uint32_t packets, inverse_packets; /* of a line at most, and 2^31 over that */
  bool has_line_per_row;
  /* If a whole sheet has only whole packets, this many threads move them, in equal turns. */
  uint32_t movers, turn_pitch, turn_stride;
} gl_sheet_part;

typedef struct gl_sheets {
  uint32_t count, per_axis;
  uint32_t axis, rows; /* of the first row axis, and of a whole sheet */
  uint32_t buffer_bytes;
  uint32_t spread; /* rows between those of a warp's teams */
  int32_t groups;  /* of four elements of a row in a lane, at most */
  /* The columns from lane to lane, within a group, and from group to group. See held_rows.cuh. */
  int32_t lane_log2, step_log2, group_log2;
  int32_t last_column; /* where the last groups start */
  gl_sheet_part inputs[GL_MAX_INPUTS], gradients[GL_MAX_INPUTS], label;
} gl_sheets;

/* How CUDA threads cover the rows. A team of threads takes one chunk of a row at a time. */
typedef struct gl_launch {
  int64_t chunks, runs; /* per row */
  uint32_t run;         /* chunks that a team takes together, in rowwise backward */
  int32_t team_log2;
  int32_t threads;
  uint32_t blocks, parts; /* the grid: `parts` blocks share each row */
  /* The workspace holds the sums of `summed_parts` blocks per row, from the first passes. */
  uint32_t summed_parts, summed_passes;
  bool packets; /* a thread's columns come in adjacent fours; otherwise threads are adjacent */
  /* And: whole packets, one row axis, every operand packed or constant along a row, and rows,
   * columns and chunks that 32 bits can count. */
  bool plain;

  uint32_t row_groups; /* blocks that share a chunk's columns, to sum a gradient */
  /* A pointwise plan's rows have been laid end to end, as one. `row_inverse` divides by their
   * width, and an operand's row_strides[0] is how far it jumps after each. In a plain pointwise
   * launch, `row_inverse` divides by `chunks`. */
  bool flat;

  /* The plain kernels that cut rows as lines.cuh does allow more. */
  bool eights;   /* a packet holds eight halves */
  bool ragged;   /* some row starts or ends within a packet */
  int32_t alike; /* the inputs' dtype, if they have only one and are all in phase */
  uint32_t phase, phase_steps[2]; /* where a row starts in its packet, by up to two row axes */
  uint32_t row_inverse, row_log2; /* to divide by row_sizes[0] with a product and a shift */

  bool rows_first; /* in rowwise backward, adjacent teams take adjacent rows */

  uint32_t staged_bytes, most_shared_bytes; /* of dynamic shared memory */
  uint32_t tile_offsets[GL_MAX_INPUTS];     /* see staging.cuh */
  const char *ends[GL_MAX_INPUTS];          /* past each input's highest element */
  /* See slots.cuh. A thread's packets are `leap` apart, and its slots `slot_bytes`. */
  uint32_t leap, slot_bytes, planes;
  uint32_t briefs;     /* where those are */
  uint32_t prefetched; /* elements of the next row, by each of its blocks */
  uint32_t gathered;   /* a bit per input that is strided, or out of phase with the cut */

  /* For the kernels that take more than one kind of pass. */
  gl_pass pass;
  bool notes; /* the last sums leave notes for the only gradient, that of `noted_input` */
  int32_t noted_input;
  gl_sheets sheets;
} gl_launch;

typedef struct gl_statistic {
  void *data;
  int32_t dtype;
} gl_statistic;

typedef struct gl_plan {
  int64_t rows, width;
  int64_t row_sizes[GL_ROW_DIMS]; /* fastest axis first */
  int64_t groups, group_size;     /* if gradients are summed over groups of rows */
  int32_t row_dims;
  int32_t formula; /* its index among all that the build found */
  int32_t input_count;
  int32_t reduction;
  bool wide;           /* float64 arithmetic */
  bool counts_terms;   /* a mean is 0 if the count of kept terms is */
  bool counts_weights; /* a term counts as its weight */
  bool ignores;        /* a row is dropped if its class is `ignore_index` */
  gl_launch launch;

  /* A rowwise plan's mask and output have one element per row. `inputs` leaves out the label, and
   * `input_count` also a weight that is read only at the label. */
  gl_operand inputs[GL_MAX_INPUTS], gradients[GL_MAX_INPUTS], label, mask, output;
  int64_t output_step; /* from one of a row's outputs to the next */
  int64_t ignore_index;
  float float_parameters[GL_MAX_PARAMETERS];
  float float_inverse_width;
  double parameters[GL_MAX_PARAMETERS], inverse_width;

  const void *divisor;
  int32_t divisor_dtype;
  bool divides_by_count;
  double denominator;   /* where neither the count nor `divisor` gives it */
  double count_scale;   /* as in torch, a weight counts once, however often it is broadcast */
  void *row_statistics; /* per row: each softmax's maximum and 1 / sum, then what the term saves */
  void *kept_count;     /* in units of `count_unit` */
  double count_unit, inverse_count_unit;
  void *mean_term; /* a pointwise loss's sum over its count, which the weights' gradient needs */

  /* A reduced loss's upstream gradient: the output, or the guess while forward writes gradients.
   * Absent, it is 1. */
  const void *upstream;
  int32_t upstream_dtype;
  int32_t expected_dtype;
  const void *expected; /* NULL for `host_expected` */
  double host_expected;
  uint32_t *history; /* of a site, or NULL. Forward expects what it tells, and scaling adds to it */
  void *guess;       /* where forward saves it, or NULL */
  double guess_per_term; /* if not 0, the guess is whatever gives each term this */
  bool tames_guess;      /* it must be one that can be scaled from */
  bool checks_guess;     /* backward has nothing to do if it was right */
  bool scales;           /* the identity scales a gradient, whose guess is the divisor */
  bool zero_cancels;     /* see gpuloss_scaling */

  /* A bit per input whose gradient is summed. In a pointwise plan that is over the rows, or if it
   * has one element, over all. In a rowwise plan it is over each group of rows. */
  uint8_t column_sums, whole_sums, group_sums;
  uint8_t group_axes;      /* a bit per row axis along which a group lies */
  int32_t statistic_count; /* 0 unless they are wanted */
  gl_statistic statistics[GPULOSS_MAX_STATISTICS];
} gl_plan;

/* Whether a forward pass adds anything up. */
static inline bool gl_has_totals(const gl_plan *plan) {
  return plan->reduction != GPULOSS_NONE || plan->statistic_count > 0;
}

/* A bit for each input whose gradient a backward pass adds up. */
static inline unsigned gl_summed_inputs(const gl_plan *plan) {
  return plan->column_sums | plan->whole_sums;
}

/* A row's index, split once for all operands. */
typedef struct gl_row {
  int64_t inner, outer;
} gl_row;

GL_INLINE gl_row gl_split_row(const gl_plan *plan, int64_t index) {
  gl_row row = {index, 0};
  if (plan->row_dims > 1) {
    row.outer = (int64_t)((uint64_t)index / (uint64_t)plan->row_sizes[0]);
    row.inner = index - row.outer * plan->row_sizes[0];
  }
  return row;
}

GL_INLINE int64_t gl_row_offset(const gl_plan *plan, const gl_operand *operand, gl_row row) {
  int64_t offset = row.inner * operand->row_strides[0];
  if (plan->row_dims <= 1) return offset;
  int axis = 1;
#ifdef __CUDACC__
#pragma unroll 1
#endif
  for (; axis < plan->row_dims - 1; axis++) {
    const int64_t outer = (int64_t)((uint64_t)row.outer / (uint64_t)plan->row_sizes[axis]);
    offset += (row.outer - outer * plan->row_sizes[axis]) * operand->row_strides[axis];
    row.outer = outer;
  }
  return offset + row.outer * operand->row_strides[axis];
}

GL_INLINE int64_t gl_row_of_group(const gl_plan *plan, int64_t group, int64_t member) {
  int64_t index = 0, step = 1;
  for (int axis = 0; axis < plan->row_dims; axis++) {
    const int64_t size = plan->row_sizes[axis];
    const bool within = (plan->group_axes >> axis & 1) != 0;
    const int64_t rest = within ? member : group, outer = rest < size ? 0 : rest / size;
    index += (rest - outer * size) * step;
    step *= size;
    member = within ? outer : member;
    group = within ? group : outer;
  }
  return index;
}

GL_INLINE double gl_denominator(const gl_plan *plan, double kept) {
  if (plan->divisor) return gl_load(plan->divisor, plan->divisor_dtype, 0);
  return plan->divides_by_count ? kept * plan->count_scale : plan->denominator;
}

/* Ends a reduced forward pass, given the sum and the number of the kept terms. */
GL_INLINE void gl_write_total(const gl_plan *plan, double sum, double kept) {
  const bool nothing = plan->counts_terms && kept == 0;
  gl_store(plan->output.data, plan->output.dtype, 0,
           nothing ? 0 : sum / gl_denominator(plan, kept));
  if (plan->kept_count)
    gl_store(plan->kept_count, gl_real_dtype(plan->wide), 0, kept * plan->inverse_count_unit);
  if (plan->mean_term)
    gl_store(plan->mean_term, gl_real_dtype(plan->wide), 0, kept == 0 ? 0 : sum / kept);
}

GL_INLINE void gl_write_statistic(const gl_plan *plan, int index, double sum, double kept) {
  const gl_statistic *statistic = &plan->statistics[index];
  gl_store(statistic->data, statistic->dtype, 0, kept == 0 ? 0 : sum / kept);
}

GL_INLINE double gl_saved_mean_term(const gl_plan *plan) {
  return plan->counts_weights ? gl_load(plan->mean_term, gl_real_dtype(plan->wide), 0) : 0;
}

GL_INLINE double gl_saved_count(const gl_plan *plan) {
  const bool counted = plan->counts_terms || plan->divides_by_count;
  return counted ? gl_load(plan->kept_count, gl_real_dtype(plan->wide), 0) * plan->count_unit : 1;
}

/* The upstream gradient of each kept term of a reduced loss. */
GL_INLINE double gl_reduced_upstream(const gl_plan *plan) {
  const double kept = gl_saved_count(plan);
  if (plan->counts_terms && kept == 0) return 0;
  return gl_load(plan->upstream, plan->upstream_dtype, 0) / gl_denominator(plan, kept);
}

/* Comes after the terms are counted. */
GL_INLINE void gl_save_guess(const gl_plan *plan) {
  if (!plan->guess) return;
  const double expected = plan->history    ? gl_remembered_guess(plan->history)
                          : plan->expected ? gl_load(plan->expected, plan->expected_dtype, 0)
                                           : plan->host_expected;
  /* The real upstream gradient will have the output's dtype. */
  double guess = gl_round(expected, plan->output.dtype);
  if (plan->tames_guess && !(fabs(guess) >= 0x1p-24 && fabs(guess) <= 0x1p24)) guess = 1;
  if (plan->guess_per_term != 0) {
    guess = plan->guess_per_term * gl_denominator(plan, gl_saved_count(plan));
    /* A power of two, as loss scales are, so that scaling rounds nothing. */
    guess = fabs(guess) >= 0x1p-120 && fabs(guess) <= 0x1p120 ? ldexp(1.0, ilogb(guess)) : 1;
  }
  gl_store(plan->guess, gl_real_dtype(plan->wide), 0, guess);
}

/* Every thread of a scaling starts here, and the first adds to the site's history. */
GL_INLINE bool gl_scales_by_one(const gl_plan *plan) {
#ifdef __CUDACC__
  const bool first = blockIdx.x == 0 && threadIdx.x == 0;
#else
  const bool first = true;
#endif
  if (first && plan->history)
    gl_remember_upstream(plan->history, gl_load(plan->upstream, plan->upstream_dtype, 0),
                         gl_denominator(plan, 1));
  return plan->checks_guess && gl_reduced_upstream(plan) == 1;
}

/* Whether the gradients that forward wrote are the right ones. If not, the caller with `forgets`
 * erases the guess, since they are about to change; to the others it is wrong either way. */
GL_INLINE bool gl_guess_was_right(const gl_plan *plan, bool forgets) {
  if (!plan->checks_guess) return false;
  const int real = gl_real_dtype(plan->wide);
  if (gl_load(plan->guess, real, 0) == gl_load(plan->upstream, plan->upstream_dtype, 0))
    return true;
  if (forgets) gl_store(plan->guess, real, 0, (double)NAN);
  return false;
}

#endif
