/* A lattice's sweeps as plain loops, in `real`. The columns' states stay in `middles`. */

static real *number_at(const gl_lattice *lattice, int64_t index, const gl_track *track, int step) {
  return (real *)lattice->nodes + (index + (int64_t)step * track->stride);
}

static node_pair read_track(const gl_lattice *lattice, const gl_track *track, int step,
                            real absent) {
  return (node_pair){
      gl_has_step(track->blank_steps, step) ? *number_at(lattice, track->blank_index, track, step)
                                            : absent,
      gl_has_step(track->label_steps, step) ? *number_at(lattice, track->label_index, track, step)
                                            : absent};
}

static void write_track(const gl_lattice *lattice, const gl_track *track, int step,
                        node_pair pair) {
  if (gl_has_step(track->blank_steps, step))
    *number_at(lattice, track->blank_index, track, step) = pair.blank;
  if (gl_has_step(track->label_steps, step))
    *number_at(lattice, track->label_index, track, step) = pair.label;
}

/* The inverse of gl_live_steps. */
static gl_steps live_columns(const gl_lattice *lattice, const gl_sweep *sweep, int step) {
  const int end = sweep->sequence.labels + 1, first = step - sweep->sequence.frames;
  if (!lattice->transduces) return (gl_steps){0, end};
  return (gl_steps){first > 0 ? first : 0, step + 2 < end ? step + 2 : end};
}

static void sweep_in(const gl_lattice *lattice, const gl_sweep *sweep) {
  column_state *states = middle_of(lattice, sweep);
  for (int column = 0; column <= sweep->sequence.labels; column++)
    states[column] = first_state(lattice->transduces, column);
  for (int step = 0; step < sweep->steps; step++) {
    const gl_steps live = live_columns(lattice, sweep, step);
    const bool rescales = (step + 1) % STEPS_PER_RESCALING == 0 || step + 1 == sweep->steps;
    for (int column = live.end - 1; column >= live.first; column--) {
      const gl_track track = gl_track_of(lattice, sweep, column);
      const mass left = column > 0 ? states[column - 1].label : no_mass();
      write_track(lattice, &track, step,
                  step_in(lattice->transduces, track.skips, &states[column], left,
                          read_track(lattice, &track, step, -(real)INFINITY)));
      if (rescales) states[column] = rescaled_state(states[column]);
    }
  }
}

static void sweep_out(const gl_lattice *lattice, const gl_sweep *sweep, node_pair *posteriors) {
  for (int step = sweep->steps - 1; step >= 0; step--) {
    const gl_steps live = live_columns(lattice, sweep, step);
    for (int column = live.first; column < live.end; column++) {
      const gl_track track = gl_track_of(lattice, sweep, column);
      node_pair emitted;
      const real to_left =
          step_out(lattice->transduces, track.skips, &posteriors[column],
                   read_track(lattice, &track, step, all_from_the_left()), &emitted);
      write_track(lattice, &track, step, emitted);
      if (column > 0) posteriors[column - 1].label += to_left;
    }
  }
}

static gpuloss_status sweep_all(const gl_lattice *lattice, const gl_plan *totals,
                                const gl_context *context) {
  (void)totals, (void)context;
  for (int64_t index = 0; index < lattice->sizes.sequences; index++) {
    const gl_sweep sweeps[] = {gl_sweep_of(lattice, index, false),
                               gl_sweep_of(lattice, index, true)};
    for (int i = 0; i < 2; i++) sweep_in(lattice, &sweeps[i]);
    lattice->sequences[index].term = term_of_paths(sum_of_paths(lattice, &sweeps[0], 0, 1));
    for (int i = 0; lattice->finds_posteriors && i < 2; i++) {
      const mass all = sum_of_paths(lattice, &sweeps[i], 0, 1);
      node_pair *posteriors = lattice->posteriors;
      for (int column = 0; column <= sweeps[i].sequence.labels; column++)
        posteriors[column] = first_posteriors(lattice, &sweeps[i], column, all);
      sweep_out(lattice, &sweeps[i], posteriors);
    }
  }
  return GPULOSS_OK;
}
