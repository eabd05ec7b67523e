/* Where a sequence's two sweeps meet. Include tracks.h and alignments.h first. */

FORMULA column_state *middle_of(const gl_lattice *lattice, const gl_sweep *sweep) {
  return (column_state *)lattice->middles + gl_middle_index(lattice, sweep);
}

FORMULA column_state arrivals_in(const gl_lattice *lattice, const gl_sweep *sweep, int column) {
  const column_state *states = middle_of(lattice, sweep);
  node_pair shares;
  return arrivals(states[column], column > 0 ? states[column - 1].label : no_mass(),
                  gl_skips(lattice, sweep, column), &shares);
}

/* The whole paths that pass through a column's last states. */
FORMULA column_state paths_through(const gl_lattice *lattice, const gl_sweep *sweep, int column) {
  gl_sweep other = *sweep;
  other.reversed = !sweep->reversed;
  const int mirrored = sweep->sequence.labels - column;
  column_state own = middle_of(lattice, sweep)[column];
  if (lattice->transduces) {
    own.label = times(own.label, middle_of(lattice, &other)[mirrored].label);
  } else {
    own.blank = times(own.blank, arrivals_in(lattice, &other, mirrored).blank);
    if (mirrored > 0)
      own.label = times(own.label, arrivals_in(lattice, &other, mirrored - 1).label);
  }
  return own;
}

/* Of the columns from `first` on that are `step` apart. */
FORMULA mass sum_of_paths(const gl_lattice *lattice, const gl_sweep *sweep, int first, int step) {
  mass sum = no_mass();
  for (int column = first; column <= sweep->sequence.labels; column += step) {
    const column_state paths = paths_through(lattice, sweep, column);
    sum = plus(sum, plus(paths.blank, paths.label));
  }
  return sum;
}

FORMULA double term_of_paths(mass all) { return 0 - log_of_mass(all); }

FORMULA node_pair first_posteriors(const gl_lattice *lattice, const gl_sweep *sweep, int column,
                                   mass all) {
  const real whole = (real)gl_posterior_mass(lattice, term_of_paths(all));
  node_pair posteriors = {whole, whole};
  if (whole != 1) return posteriors;
  const column_state paths = paths_through(lattice, sweep, column);
  posteriors.blank = ratio_of(paths.blank, all);
  posteriors.label = ratio_of(paths.label, all);
  return posteriors;
}
