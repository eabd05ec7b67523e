/* A lattice's steps as plain loops. The includer defines `real`, and STEPS as the table's name. */
#include "core/lattice/tracks.h"
#include "formulas/prelude.h"
#include "host/base/engines.h"
#include "host/lattice/lattice.h"

/* Each of these stands on those before it. */
#include "formulas/alignments.h"

#include "core/lattice/joint_nodes.h"
#include "core/lattice/middle.h"
#include "core/lattice/row_nodes.h"
#include "host/lattice/sweeps.h"

static gpuloss_status join(const gl_lattice *lattice, const gl_joint *joint, gl_rows rows,
                           const gl_context *context) {
  (void)context;
  for (int64_t row = 0; row < rows.count; row++)
    join_row(lattice, joint, gl_dtypes_of(joint), rows, row, 0, 1);
  return GPULOSS_OK;
}

static gpuloss_status pick(const gl_lattice *lattice, const gl_window *window,
                           const gl_context *context) {
  (void)context;
  for (int64_t row = 0; row < window->rows.count; row++)
    pick_row(lattice, window, window->rows.first + row, 0, 1);
  return GPULOSS_OK;
}

static gpuloss_status finish(const gl_lattice *lattice, const gl_plan *totals,
                             const gl_context *context) {
  (void)context;
  gl_sum sum = {0, 0};
  for (int64_t index = 0; index < lattice->sizes.sequences; index++)
    gl_add(&sum, gl_finish_sequence(lattice, totals, index));
  gl_finish_sequences(totals, gl_total(sum));
  for (int64_t row = 0; lattice->finds_posteriors && row < lattice->sizes.rows; row++)
    weigh_row(lattice, row);
  return GPULOSS_OK;
}

static void correct_frame(const gl_lattice *lattice, const gl_window *window, int64_t index) {
  const lattice_row row = open_lattice_row(lattice, index);
  const node_pair sums = sum_of_posteriors(&row, 0, 1);
  const real inverse = inverse_of_sum(sums);
  correct_class(lattice, window, index, &row, lattice->blank, sums.blank * inverse);
  real posterior = 0;
  for (int rank = 0; rank < row.labels; rank++) {
    const gl_sorted_label label = sorted_labels(lattice, &row)[rank];
    posterior = (label.before > 0 ? posterior : 0) + row.nodes[label.column].label;
    if (label.after == 0)
      correct_class(lattice, window, index, &row, label.class_index, posterior * inverse);
  }
}

static gpuloss_status correct(const gl_lattice *lattice, const gl_window *window,
                              const gl_context *context) {
  (void)context;
  const gl_rows rows = window->rows;
  for (int64_t index = rows.first; index < rows.first + rows.count; index++) {
    if (lattice->transduces) {
      correct_node(lattice, window, index);
    } else if (needs_correcting(lattice, index)) {
      correct_frame(lattice, window, index);
    }
  }
  return GPULOSS_OK;
}

static gpuloss_status unjoin(const gl_lattice *lattice, const gl_joint *joint, gl_rows rows,
                             const gl_context *context) {
  (void)context;
  const gl_joint_elements elements = gl_elements_to_unjoin(lattice, joint, rows);
  for (int64_t i = 0; i < elements.encoded; i++)
    unjoin_encoded(lattice, joint, gl_dtypes_of(joint), rows, i);
  for (int64_t i = 0; i < elements.predicted; i++)
    unjoin_predicted(lattice, joint, gl_dtypes_of(joint), rows, i);
  return GPULOSS_OK;
}

static gpuloss_status sum_rows(const gl_row_sums *sums, const gl_context *context) {
  (void)context;
  for (int64_t i = 0; i < sums->to.sizes[0] * sums->to.sizes[1]; i++)
    sum_rows_at(sums, sums->from.dtype, i);
  return GPULOSS_OK;
}

const gl_real_lattice_steps STEPS = {
    gl_host_list_sequences, join, pick, sweep_all, finish, correct, unjoin, sum_rows};
