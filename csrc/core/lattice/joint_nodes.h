/* A joint network's hidden layer, and the way back from it. Include lattice.h and prelude.h, and
 * define `real`, first. */

FORMULA int64_t element_of(const gl_matrix *matrix, int64_t row, int64_t column) {
  return row * matrix->strides[0] + column;
}

/* So many numbers are loaded before the first is used, which a GPU needs to hide the wait. Past the
 * end the last one is loaded again, since a branch would part the loads. */
enum { AT_ONCE = 8 };

/* Padding is 0, whatever the inputs hold there. `lanes` threads may share a row. */
FORMULA void join_row(const gl_lattice *lattice, const gl_joint *joint, gl_joint_dtypes dtypes,
                      gl_rows rows, int64_t row, int lane, int lanes) {
  const gl_matrix *hidden = &joint->hidden, *logits = &joint->logits;
  const gl_node_view *encoded = &joint->encoded, *predicted = &joint->predicted;
  const gl_node node = gl_node_of_row(lattice, rows.first + row);
  const int64_t frame = gl_index_in(encoded, node, 0), column = gl_index_in(predicted, node, 0);
  const int features = (int)hidden->sizes[1];
  const bool is_kept = lattice->kept_rows[rows.first + row] != 0;
  for (int first = lane; first < features; first += AT_ONCE * lanes) {
    real sides[AT_ONCE][2] = {{0}};
    for (int i = 0; is_kept && i < AT_ONCE; i++) {
      const int feature = first + i * lanes < features ? first + i * lanes : features - 1;
      sides[i][0] =
          (real)gl_load(encoded->data, dtypes.encoded, frame + feature * encoded->class_stride);
      sides[i][1] = (real)gl_load(predicted->data, dtypes.predicted,
                                  column + feature * predicted->class_stride);
    }
    for (int i = 0; i < AT_ONCE; i++) {
      const real sum = sides[i][0] + sides[i][1], active = !joint->relu ? tanh(sum)
                                                           : sum < 0    ? 0
                                                                        : sum;
      if (first + i * lanes < features)
        gl_store(hidden->data, dtypes.hidden, element_of(hidden, row, first) + (int64_t)i * lanes,
                 (double)active);
    }
  }
  /* The rowwise engine copies only a row's own bytes of its last packet, but initcheck counts all.
   */
  for (int64_t gap = logits->sizes[1] + lane; gap < logits->strides[0]; gap += lanes)
    gl_store(logits->data, dtypes.by_hidden, element_of(logits, row, gap), 0);
}

/* The gradient by the sum of the inputs, over `count` rows of the strip that are `step` apart. */
FORMULA double sum_by_joined(const gl_joint *joint, gl_joint_dtypes dtypes, int64_t row,
                             int64_t step, int count, int64_t feature) {
  const gl_matrix *hidden = &joint->hidden; /* whose gradient has the same pitch */
  int64_t at = element_of(hidden, row, feature);
  double sum = 0;
  for (int first = 0; first < count; first += AT_ONCE) {
    real active[AT_ONCE], pull[AT_ONCE], part = 0;
    for (int i = 0; i < AT_ONCE; i++) {
      active[i] = (real)gl_load(hidden->data, dtypes.hidden, at);
      pull[i] = (real)gl_load(joint->by_hidden.data, dtypes.by_hidden, at);
      at += first + i + 1 < count ? step * hidden->strides[0] : 0;
    }
    for (int i = 0; i < AT_ONCE; i++) {
      const real slope = !joint->relu ? 1 - active[i] * active[i] : active[i] > 0 ? 1 : 0;
      part += first + i < count ? pull[i] * slope : 0;
    }
    sum += (double)part;
  }
  return sum;
}

/* `element` counts the features of the strip's frames. */
FORMULA void unjoin_encoded(const gl_lattice *lattice, const gl_joint *joint,
                            gl_joint_dtypes dtypes, gl_rows rows, int64_t element) {
  const int64_t features = joint->hidden.sizes[1], columns = lattice->sizes.rows_per_frame;
  const int64_t frame = element / features, row = rows.first + frame * columns;
  const int labels = lattice->sequences[gl_node_of_row(lattice, row).sequence].labels;
  const int count = lattice->kept_rows[row] ? labels + 1 : 0;
  gl_store(joint->by_encoded, dtypes.by_hidden, rows.first / columns * features + element,
           sum_by_joined(joint, dtypes, frame * columns, 1, count, element - frame * features));
}

/* `element` counts those of the strip's sequences' columns. A sequence's first strip starts the
 * sum, and the others add to it. */
FORMULA void unjoin_predicted(const gl_lattice *lattice, const gl_joint *joint,
                              gl_joint_dtypes dtypes, gl_rows rows, int64_t element) {
  const int64_t features = joint->hidden.sizes[1], columns = lattice->sizes.rows_per_frame;
  const int64_t line = element / features, column = line % columns;
  const int64_t index = gl_sequences_in(lattice, rows).first + line / columns;
  const gl_sequence *sequence = &lattice->sequences[index];
  const int64_t start = index * lattice->sizes.frames; /* in frames of all sequences */
  const int64_t strip_start = rows.first / columns, strip_end = strip_start + rows.count / columns;
  const int64_t first = start > strip_start ? start : strip_start;
  const int64_t end = start + sequence->frames < strip_end ? start + sequence->frames : strip_end;
  const bool adds = end > first && lattice->kept_rows[first * columns + column];
  const int64_t feature = element - line * features;
  const int64_t at = (index * columns + column) * features + feature;
  const int dtype = dtypes.by_hidden;
  gl_store(joint->by_predicted, dtype, at,
           (first == start ? 0 : gl_load(joint->by_predicted, dtype, at)) +
               sum_by_joined(joint, dtypes, (first - strip_start) * columns + column, columns,
                             adds ? (int)(end - first) : 0, feature));
}

/* `dtype` is that of `from`. */
FORMULA void sum_rows_at(const gl_row_sums *sums, int dtype, int64_t element) {
  const gl_matrix *from = &sums->from, *to = &sums->to;
  const int64_t row = element / to->sizes[1], column = element - row * to->sizes[1];
  const int64_t start = row * sums->count, left = from->sizes[0] - start;
  const int64_t end = start + (left < sums->count ? left : sums->count);
  double sum = sums->adds ? gl_load(to->data, to->dtype, element_of(to, row, column)) : 0;
  for (int64_t first = start; first < end; first += AT_ONCE) {
    real numbers[AT_ONCE];
    for (int i = 0; i < AT_ONCE; i++)
      numbers[i] = (real)gl_load(from->data, dtype,
                                 element_of(from, first + i < end ? first + i : first, column));
    for (int i = 0; i < AT_ONCE; i++) sum += first + i < end ? (double)numbers[i] : 0;
  }
  gl_store(to->data, to->dtype, element_of(to, row, column), sum);
}
