/* The ways through a sequence's nodes.
 *
 * Two sweeps start at its two ends, and each takes half of the steps. A step is a frame, or in a
 * transducer a diagonal, and a column needs only its own state and its left neighbour's. On the way
 * in, a sweep replaces each log-probability by where its paths came from. The states in the middle
 * give the term and the first posteriors, which then flow back out the way that the paths came.
 *
 * A reversed sweep counts its columns from the last, so both have the same recursion. */
#ifndef GL_CORE_LATTICE_TRACKS_H
#define GL_CORE_LATTICE_TRACKS_H

#include "core/lattice/lattice.h"

enum { GL_STATE_NUMBERS = 4 };

typedef struct gl_sweep {
  gl_sequence sequence;
  int32_t steps;
  bool reversed;
} gl_sweep;

GL_INLINE gl_sweep gl_sweep_of(const gl_lattice *lattice, int64_t index, bool reversed) {
  const gl_sequence *sequence = &lattice->sequences[index];
  const int32_t steps = sequence->frames + (lattice->transduces ? sequence->labels : 0);
  const gl_sweep sweep = {{sequence->first_column, sequence->frames, sequence->labels, 0},
                          (steps + reversed) / 2,
                          reversed};
  return sweep;
}

typedef struct gl_steps {
  int32_t first, end;
} gl_steps;

/* Those among the sweep's. */
GL_INLINE gl_steps gl_steps_from(const gl_sweep *sweep, int32_t first, int32_t count) {
  const int32_t start = first > 0 ? first : 0;
  const int32_t end = first + count < sweep->steps ? first + count : sweep->steps;
  const gl_steps steps = {start, end > start ? end : start};
  return steps;
}

GL_INLINE bool gl_has_step(gl_steps steps, int32_t step) {
  return (uint32_t)(step - steps.first) < (uint32_t)(steps.end - steps.first);
}

/* Before and after these steps, the columns hold no path. */
GL_INLINE gl_steps gl_live_steps(const gl_lattice *lattice, const gl_sweep *sweep, int32_t column,
                                 int32_t count) {
  if (!lattice->transduces) return gl_steps_from(sweep, 0, sweep->steps);
  return gl_steps_from(sweep, column - 1, count + sweep->sequence.frames + 1);
}

/* The two numbers that a column uses at each step. They are at index + step * stride. */
typedef struct gl_track {
  int64_t blank_index, label_index;
  gl_steps blank_steps, label_steps;
  int32_t stride;
  bool skips; /* its label may follow the left one's with no blank between */
} gl_track;

/* Of a lattice with a label per frame. */
GL_INLINE int32_t gl_label_of_column(const gl_sweep *sweep, int32_t column) {
  const int32_t labels = sweep->sequence.labels;
  return sweep->reversed && column < labels ? labels - 1 - column : column;
}

GL_INLINE bool gl_skips(const gl_lattice *lattice, const gl_sweep *sweep, int32_t column) {
  if (lattice->transduces || column == 0 || column >= sweep->sequence.labels) return false;
  const int32_t *labels = lattice->labels + sweep->sequence.first_column;
  return labels[gl_label_of_column(sweep, column)] != labels[gl_label_of_column(sweep, column - 1)];
}

/* A column past the last has no steps. */
GL_INLINE gl_track gl_track_of(const gl_lattice *lattice, const gl_sweep *sweep, int32_t column) {
  const gl_sequence *sequence = &sweep->sequence;
  const int32_t labels = sequence->labels, last_frame = sequence->frames - 1;
  const int32_t frames = column <= labels ? sequence->frames : 0;
  gl_track track;
  track.stride = (sweep->reversed ? -2 : 2) * gl_node_pitch(lattice, sequence);
  track.skips = gl_skips(lattice, sweep, column);
  if (!lattice->transduces) {
    track.blank_index = gl_node_index(lattice, sequence, sweep->reversed ? last_frame : 0,
                                      gl_label_of_column(sweep, column));
    track.label_index = track.blank_index + 1;
    track.blank_steps = gl_steps_from(sweep, 0, frames);
    track.label_steps = gl_steps_from(sweep, 0, column < labels ? frames : 0);
    return track;
  }
  /* An edge belongs to the node that it leaves, which a reversed sweep arrives at. */
  track.blank_index = sweep->reversed
                          ? gl_node_index(lattice, sequence, last_frame + column, labels - column)
                          : gl_node_index(lattice, sequence, -column, column);
  track.label_index = track.blank_index + 1 + (sweep->reversed ? 0 : track.stride - 2);
  track.blank_steps = gl_steps_from(sweep, column, frames);
  track.label_steps = gl_steps_from(sweep, column - !sweep->reversed, column > 0 ? frames : 0);
  return track;
}

/* Of a column's state where the sweeps meet, in `middles`. */
GL_INLINE int64_t gl_middle_index(const gl_lattice *lattice, const gl_sweep *sweep) {
  return sweep->sequence.first_column + (sweep->reversed ? lattice->sizes.columns : 0);
}

#endif
