/* From a lattice's lengths and targets to its sequences, and from their terms to the loss. */
#ifndef GL_CORE_LATTICE_SEQUENCES_H
#define GL_CORE_LATTICE_SEQUENCES_H

#include "core/lattice/lattice.h"

#define GL_BAD_INPUT_LENGTH "an input length is negative, or past the input's frames"
#define GL_BAD_TARGET_LENGTH "a target length is negative, or past its tensor"
#define GL_BAD_TOTAL_LENGTH "the target lengths do not add up to the size of targets"
#define GL_BAD_LABEL "a label in targets is out of bounds"
#define GL_BLANK_LABEL "a label in targets is the blank"

/* What is wrong with the data, or NULL, and the number that is. */
typedef struct gl_fault {
  const char *cause;
  double number;
} gl_fault;

GL_INLINE gl_fault gl_fault_unless(bool is_right, const char *cause, double number) {
  const gl_fault fault = {is_right ? NULL : cause, number};
  return fault;
}

GL_INLINE double gl_of_sequence(const gl_node_view *view, int64_t sequence) {
  return gl_load(view->data, view->dtype, sequence * view->sequence_stride);
}

/* What the sequences up to some index add up to. */
typedef struct gl_census {
  int64_t labels, kept;
} gl_census;

/* Checks a sequence and counts it in. With the census of all before it, its record is right. */
GL_INLINE gl_fault gl_list_sequence(const gl_lattice *lattice, int64_t index, gl_census *census) {
  const double keeps = gl_of_sequence(&lattice->mask, index);
  if (!gl_fits_a_mask(keeps, lattice->mask.dtype))
    return gl_fault_unless(false, GL_BAD_MASK, keeps);
  const bool is_kept = keeps != 0;
  const double frames = is_kept ? gl_of_sequence(&lattice->input_lengths, index) : 0;
  const double labels =
      is_kept || lattice->concatenated ? gl_of_sequence(&lattice->target_lengths, index) : 0;
  if (frames < 0 || frames > (double)lattice->sizes.frames)
    return gl_fault_unless(false, GL_BAD_INPUT_LENGTH, frames);
  if (labels < 0 || labels > (double)lattice->most_labels)
    return gl_fault_unless(false, GL_BAD_TARGET_LENGTH, labels);
  const int64_t room =
      lattice->transduces ? lattice->sizes.rows_per_frame : lattice->most_labels + 1;
  const gl_sequence sequence = {lattice->concatenated ? census->labels + index : index * room,
                                (int32_t)frames, is_kept ? (int32_t)labels : 0, 0};
  lattice->sequences[index] = sequence;
  census->labels += (int64_t)labels;
  census->kept += is_kept;
  return gl_fault_unless(true, NULL, 0);
}

GL_INLINE gl_fault gl_end_census(const gl_lattice *lattice, const gl_plan *totals, gl_census all) {
  *lattice->zero = 0;
  gl_store(totals->kept_count, gl_real_dtype(totals->wide), 0, (double)all.kept);
  gl_save_guess(totals);
  return gl_fault_unless(!lattice->concatenated || all.labels == lattice->most_labels,
                         GL_BAD_TOTAL_LENGTH, (double)all.labels);
}

GL_INLINE gl_fault gl_read_label(const gl_lattice *lattice, int64_t index, int32_t column) {
  const gl_node_view *targets = &lattice->targets;
  const int64_t first = lattice->sequences[index].first_column;
  const int64_t start = lattice->concatenated ? (first - index) * targets->column_stride
                                              : index * targets->sequence_stride;
  const double label =
      gl_load(targets->data, targets->dtype, start + column * targets->column_stride);
  if (label < 0 || label >= (double)lattice->sizes.classes)
    return gl_fault_unless(false, GL_BAD_LABEL, label);
  lattice->labels[first + column] = (int32_t)label;
  return gl_fault_unless(label != lattice->blank, GL_BLANK_LABEL, label);
}

/* Counting takes no longer than the sweeps do, since a longer target has no alignment. */
GL_INLINE bool gl_needs_sorting(const gl_lattice *lattice, const gl_sequence *sequence) {
  return lattice->sorted && sequence->labels <= sequence->frames;
}

GL_INLINE void gl_sort_label(const gl_lattice *lattice, const gl_sequence *sequence,
                             int32_t column) {
  const int32_t *labels = lattice->labels + sequence->first_column;
  gl_sorted_label own = {labels[column], column, 0, 0};
  int32_t lower = 0;
  for (int32_t other = 0; other < sequence->labels; other++) {
    lower += labels[other] < own.class_index;
    own.before += (labels[other] == own.class_index) & (other < column);
    own.after += (labels[other] == own.class_index) & (other > column);
  }
  lattice->sorted[sequence->first_column + lower + own.before] = own;
}

/* A mean of frames' alignments takes each term per label. */
GL_INLINE double gl_sequence_weight(const gl_lattice *lattice, const gl_plan *totals,
                                    const gl_sequence *sequence) {
  const bool divides = !lattice->transduces && totals->reduction == GPULOSS_MEAN;
  return divides && sequence->labels > 0 ? 1.0 / sequence->labels : 1;
}

GL_INLINE double gl_sequence_upstream(const gl_lattice *lattice, const gl_plan *totals,
                                      int64_t index) {
  if (!lattice->writes_gradients) return 1;
  if (totals->reduction != GPULOSS_NONE)
    return gl_reduced_upstream(totals) *
           gl_sequence_weight(lattice, totals, &lattice->sequences[index]);
  return gl_load(totals->upstream, totals->upstream_dtype,
                 lattice->backward ? index * lattice->output_stride : 0);
}

/* Backward drops a sequence without an upstream gradient, whose posteriors may be NaN. */
GL_INLINE void gl_mark_row(const gl_lattice *lattice, const gl_plan *totals, gl_node node,
                           double upstream) {
  const gl_sequence *sequence = &lattice->sequences[node.sequence];
  const int64_t row = gl_row_of_node(lattice, node);
  lattice->kept_rows[row] = node.frame < sequence->frames && node.column <= sequence->labels &&
                            !(lattice->backward && upstream == 0);
  gl_store(lattice->upstreams, gl_real_dtype(totals->wide), row, upstream);
}

/* What a sequence's posteriors add up to at each step. */
GL_INLINE double gl_posterior_mass(const gl_lattice *lattice, double term) {
  return isfinite(term) ? 1 : lattice->zero_infinity && term > 0 ? 0 : (double)NAN;
}

/* Returns what the sequence adds to a reduced loss. */
GL_INLINE double gl_finish_sequence(const gl_lattice *lattice, const gl_plan *totals,
                                    int64_t index) {
  const gl_sequence *sequence = &lattice->sequences[index];
  const double term = gl_posterior_mass(lattice, sequence->term) == 0 ? 0 : sequence->term;
  if (totals->reduction == GPULOSS_NONE)
    gl_store(totals->output.data, totals->output.dtype, index * lattice->output_stride, term);
  return term * gl_sequence_weight(lattice, totals, sequence);
}

GL_INLINE void gl_finish_sequences(const gl_plan *totals, double sum) {
  if (totals->reduction != GPULOSS_NONE) gl_write_total(totals, sum, gl_saved_count(totals));
}

#endif
