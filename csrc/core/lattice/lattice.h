/* The lattice engine: a sum over all the ways to align each sequence's frames with its target.
 *
 * A sequence of L labels has L + 1 columns, and a node for each frame and column. A node holds two
 * numbers, for the blank and for the next label. They start as log-probabilities, which are picked
 * from a row of logits: the node's own in a transducer, and otherwise its frame's. The sweeps of
 * tracks.h turn them into posteriors, in place. The rowwise engine finds each row's normaliser
 * before, and writes its softmax as the gradient after. The posteriors then correct a few classes.
 */
#ifndef GL_CORE_LATTICE_LATTICE_H
#define GL_CORE_LATTICE_LATTICE_H

#include <stdalign.h>

#include "core/base/report.h"
#include "core/call/lattice_inputs.h"
#include "core/plan/plan.h"
#include "core/products/matrix.h"

/* One that is dropped has no frames and no labels. */
typedef struct gl_sequence {
  int64_t first_column; /* among those of all sequences */
  int32_t frames, labels;
  double term; /* infinite if there is no alignment */
} gl_sequence;

/* A sequence's labels, sorted by class and then by column, are summed in that order. */
typedef struct gl_sorted_label {
  alignas(16) int32_t class_index;
  int32_t column;
  int32_t before, after; /* how many of its class come so */
} gl_sorted_label;

/* A tensor by sequence, frame, column and class. The lengths and targets use what they have. */
typedef struct gl_node_view {
  void *data;
  int64_t origin, sequence_stride, frame_stride, column_stride, class_stride;
  int32_t dtype;
} gl_node_view;

/* The rows whose logits are at hand: all of them, or a joint network's strip. */
typedef struct gl_window {
  gl_rows rows;
  gl_node_view logits, gradient;
} gl_window;

/* A joint network, with the matrices of a strip. Its rows are those of whole frames. */
typedef struct gl_joint {
  gl_node_view encoded, predicted; /* whose features are the classes */
  gl_matrix hidden, by_hidden, logits;
  void *by_encoded, *by_predicted; /* contiguous, in the dtype of `by_hidden`, or NULL */
  bool relu;
} gl_joint;

/* Each row of `to` becomes, or `adds`, the sum of `count` rows of `from`, or of those that are
 * left. */
typedef struct gl_row_sums {
  gl_matrix from, to;
  int64_t count;
  bool adds;
} gl_row_sums;

/* A kernel makes these constants. */
typedef struct gl_joint_dtypes {
  int encoded, predicted, hidden, by_hidden;
} gl_joint_dtypes;

GL_INLINE gl_joint_dtypes gl_dtypes_of(const gl_joint *joint) {
  const gl_joint_dtypes dtypes = {joint->encoded.dtype, joint->predicted.dtype, joint->hidden.dtype,
                                  joint->logits.dtype};
  return dtypes;
}

typedef struct gl_lattice {
  gl_lattice_sizes sizes;
  gl_node_view targets, input_lengths, target_lengths, mask;
  int64_t most_labels; /* of a sequence */
  bool transduces, concatenated, from_logits, zero_infinity;
  bool finds_posteriors, writes_gradients, backward;
  int32_t blank;
  double bound;        /* on a term's derivatives */
  double label_factor; /* on the labels' posteriors */
  int64_t output_stride;

  /* These are saved, in pairs of the arithmetic's type. A row has its peak, and the factor that
   * takes exp(logit - peak) to the gradient. */
  void *normalisers, *nodes;

  gl_sequence *sequences;
  int32_t *labels;            /* by column */
  gl_sorted_label *sorted;    /* likewise, if the gradient needs them */
  uint8_t *kept_rows, *zero;  /* masks for the rowwise engine */
  void *log_sums, *upstreams; /* by row */
  void *middles;              /* each sweep's last states: see tracks.h */
  void *borders;              /* a pair for each of a sweep's `most_steps`, for the GPU's own use */
  void *posteriors; /* and one for each of the `most_labels` + 1 columns, for the host's */
  int64_t most_steps;
} gl_lattice;

typedef gpuloss_status (*gl_lattice_step)(const gl_lattice *lattice, const gl_plan *totals,
                                          const gl_context *context);
typedef gpuloss_status (*gl_window_step)(const gl_lattice *lattice, const gl_window *window,
                                         const gl_context *context);
typedef gpuloss_status (*gl_joint_step)(const gl_lattice *lattice, const gl_joint *joint,
                                        gl_rows rows, const gl_context *context);

/* In the order of a step, and in one precision. */
typedef struct gl_real_lattice_steps {
  /* Checks the data, saves any guess, and fills in the sequences, labels, masks and upstreams. */
  gl_lattice_step list;
  gl_joint_step join; /* writes `hidden` */
  gl_window_step pick;
  gl_lattice_step sweep;  /* finds the terms and the posteriors */
  gl_lattice_step finish; /* writes the output, and completes the rows' factors */
  gl_window_step correct;
  gl_joint_step unjoin; /* takes `by_hidden` to the two inputs */
  gpuloss_status (*sum_rows)(const gl_row_sums *sums, const gl_context *context);
} gl_real_lattice_steps;

typedef struct gl_lattice_steps {
  const gl_real_lattice_steps *narrow, *wide;
} gl_lattice_steps;

/* Where a row is. Its column is 0 unless the lattice transduces. */
typedef struct gl_node {
  int64_t sequence;
  int32_t frame, column;
} gl_node;

/* Rows are in the order of the logits' axes. */
GL_INLINE gl_node gl_node_of_row(const gl_lattice *lattice, int64_t row) {
  const gl_lattice_sizes *sizes = &lattice->sizes;
  const int64_t outer = lattice->transduces ? row / sizes->rows_per_frame : row;
  const int64_t size = lattice->transduces ? sizes->frames : sizes->sequences;
  const int64_t first = outer / size, second = outer - first * size;
  const gl_node node = {lattice->transduces ? first : second,
                        (int32_t)(lattice->transduces ? second : first),
                        (int32_t)(row - outer * sizes->rows_per_frame)};
  return node;
}

GL_INLINE int64_t gl_row_of_node(const gl_lattice *lattice, gl_node node) {
  const gl_lattice_sizes *sizes = &lattice->sizes;
  if (!lattice->transduces) return node.frame * sizes->sequences + node.sequence;
  return (node.sequence * sizes->frames + node.frame) * sizes->rows_per_frame + node.column;
}

GL_INLINE int64_t gl_index_in(const gl_node_view *view, gl_node node, int64_t class_index) {
  return view->origin + node.sequence * view->sequence_stride + node.frame * view->frame_stride +
         node.column * view->column_stride + class_index * view->class_stride;
}

GL_INLINE double gl_element_in(const gl_node_view *view, gl_node node, int64_t class_index) {
  return gl_load(view->data, view->dtype, gl_index_in(view, node, class_index));
}

#ifdef __CUDACC__
#define GL_ON_BOTH_SIDES static __host__ __device__ __forceinline__
#else
#define GL_ON_BOTH_SIDES static inline
#endif

/* Those that a transducer's strip has frames of. Without any frames, its one strip has them all. */
GL_ON_BOTH_SIDES gl_rows gl_sequences_in(const gl_lattice *lattice, gl_rows rows) {
  const int64_t each = lattice->sizes.frames * lattice->sizes.rows_per_frame;
  const int64_t first = each > 0 ? rows.first / each : 0;
  const int64_t end =
      each > 0 ? (rows.first + rows.count + each - 1) / each : lattice->sizes.sequences;
  const gl_rows sequences = {first, end - first};
  return sequences;
}

/* How many of each input's gradient a strip writes or adds to. */
typedef struct gl_joint_elements {
  int64_t encoded, predicted;
} gl_joint_elements;

GL_ON_BOTH_SIDES gl_joint_elements gl_elements_to_unjoin(const gl_lattice *lattice,
                                                         const gl_joint *joint, gl_rows rows) {
  const int64_t features = joint->hidden.sizes[1], columns = lattice->sizes.rows_per_frame;
  const gl_joint_elements elements = {
      joint->by_encoded ? rows.count / columns * features : 0,
      joint->by_predicted ? gl_sequences_in(lattice, rows).count * columns * features : 0};
  return elements;
}

/* How many nodes lie between a sequence's frames. */
GL_INLINE int32_t gl_node_pitch(const gl_lattice *lattice, const gl_sequence *sequence) {
  return lattice->transduces ? (int32_t)lattice->sizes.rows_per_frame : sequence->labels + 1;
}

/* Of a node's first number. */
GL_INLINE int64_t gl_node_index(const gl_lattice *lattice, const gl_sequence *sequence,
                                int64_t frame, int64_t column) {
  return 2 * (sequence->first_column * lattice->sizes.frames +
              frame * gl_node_pitch(lattice, sequence) + column);
}

#endif
