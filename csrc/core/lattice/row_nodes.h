/* Between a row of logits and its nodes. Include sequences.h and alignments.h first.
 *
 * A transducer's row has one node. A frame's has one for each column, and `lanes` threads may share
 * those. */

typedef struct lattice_row {
  gl_node node;
  int32_t labels;         /* from its first node on */
  const int32_t *targets; /* likewise */
  node_pair *nodes;
  real *normaliser; /* the peak and the factor */
} lattice_row;

FORMULA lattice_row open_lattice_row(const gl_lattice *lattice, int64_t index) {
  const gl_node node = gl_node_of_row(lattice, index);
  const gl_sequence *sequence = &lattice->sequences[node.sequence];
  const lattice_row row = {node, sequence->labels - node.column,
                           lattice->labels + sequence->first_column + node.column,
                           (node_pair *)((real *)lattice->nodes +
                                         gl_node_index(lattice, sequence, node.frame, node.column)),
                           (real *)lattice->normalisers + 2 * index};
  return row;
}

/* +inf is no probability. */
FORMULA real log_probability(const gl_window *window, const lattice_row *row, int class_index,
                             real peak, real log_sum) {
  const real found = (real)gl_element_in(&window->logits, row->node, class_index) - peak - log_sum;
  return found > REAL_MAX ? (real)NAN : found;
}

FORMULA void pick_row(const gl_lattice *lattice, const gl_window *window, int64_t index, int lane,
                      int lanes) {
  const lattice_row row = open_lattice_row(lattice, index);
  if (!lattice->from_logits && lane == 0) {
    row.normaliser[0] = 0;
    row.normaliser[1] = lattice->transduces ? 0 : 1;
  }
  if (!lattice->kept_rows[index]) return;
  const real peak = lattice->from_logits ? row.normaliser[0] : 0;
  const real log_sum = lattice->from_logits ? ((const real *)lattice->log_sums)[index] : 0;
  node_pair logs = {log_probability(window, &row, lattice->blank, peak, log_sum), 0};
  for (int column = lane; column <= (lattice->transduces ? 0 : row.labels); column += lanes) {
    /* No sweep touches the last column's label, so it holds its posterior already. */
    logs.label = column == row.labels
                     ? 0
                     : log_probability(window, &row, row.targets[column], peak, log_sum);
    row.nodes[column] = logs;
  }
}

/* Every path visits every frame, but only some of a transducer's nodes. */
FORMULA void weigh_row(const gl_lattice *lattice, int64_t index) {
  if (!lattice->kept_rows[index] || (lattice->transduces && !lattice->from_logits)) return;
  const lattice_row row = open_lattice_row(lattice, index);
  row.normaliser[1] *=
      lattice->transduces
          ? row.nodes->blank + (real)lattice->label_factor * row.nodes->label
          : (real)gl_posterior_mass(lattice, lattice->sequences[row.node.sequence].term);
}

FORMULA void correct_class(const gl_lattice *lattice, const gl_window *window, int64_t index,
                           const lattice_row *row, int class_index, real posterior) {
  const real factor = row->normaliser[1], bound = (real)lattice->bound;
  const real logit = factor == 0 ? 0 : (real)gl_element_in(&window->logits, row->node, class_index);
  const real expected = factor == 0 ? 0 : softmax_exp(logit - row->normaliser[0], (real)1) * factor;
  const real slope = expected - posterior;
  const real clamped = fabs(slope) > bound ? copysign(bound, slope) : slope;
  const gl_node_view *gradient = &window->gradient;
  gl_store(gradient->data, gradient->dtype, gl_index_in(gradient, row->node, class_index),
           (double)(clamped * ((const real *)lattice->upstreams)[index]));
}

FORMULA void correct_node(const gl_lattice *lattice, const gl_window *window, int64_t index) {
  if (!lattice->kept_rows[index]) return;
  const lattice_row row = open_lattice_row(lattice, index);
  const node_pair posteriors = *row.nodes;
  correct_class(lattice, window, index, &row, lattice->blank, posteriors.blank);
  if (row.labels > 0)
    correct_class(lattice, window, index, &row, *row.targets,
                  (real)lattice->label_factor * posteriors.label);
}

/* Without an alignment, the factor has made a frame's whole gradient 0 or NaN. */
FORMULA bool needs_correcting(const gl_lattice *lattice, int64_t index) {
  return lattice->kept_rows[index] && ((const real *)lattice->normalisers)[2 * index + 1] > 0;
}

FORMULA node_pair sum_of_posteriors(const lattice_row *row, int lane, int lanes) {
  node_pair sums = {0, 0};
  for (int column = lane; column <= row->labels; column += lanes) {
    sums.blank += row->nodes[column].blank;
    sums.label += row->nodes[column].label;
  }
  return sums;
}

/* Dividing by the frame's own sums undoes the drift of the sweeps' rounding. */
FORMULA real inverse_of_sum(node_pair sums) { return 1 / (sums.blank + sums.label); }

FORMULA const gl_sorted_label *sorted_labels(const gl_lattice *lattice, const lattice_row *row) {
  return lattice->sorted + (row->targets - lattice->labels);
}
