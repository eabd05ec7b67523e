/* Checks and lists a lattice's sequences. */
#include <inttypes.h>
#include <string.h>

#include "host/lattice/lattice.h"

static gpuloss_status report_fault(gl_fault fault, int64_t sequence, const gl_context *context) {
  if (!fault.cause) return GPULOSS_OK;
  if (strcmp(fault.cause, GL_BAD_MASK) == 0)
    return gl_fail(context->report, GPULOSS_BAD_DATA, GL_BAD_MASK);
  return gl_fail(context->report, GPULOSS_BAD_DATA, "%s: %.0f, in sequence %" PRId64, fault.cause,
                 fault.number, sequence);
}

static gpuloss_status mark_sequence(const gl_lattice *lattice, const gl_plan *totals, int64_t index,
                                    const gl_context *context) {
  const gl_sequence *sequence = &lattice->sequences[index];
  for (int32_t column = 0; column < sequence->labels; column++)
    GL_TRY(report_fault(gl_read_label(lattice, index, column), index, context));
  for (int32_t column = 0; gl_needs_sorting(lattice, sequence) && column < sequence->labels;
       column++)
    gl_sort_label(lattice, sequence, column);
  const double upstream = gl_sequence_upstream(lattice, totals, index);
  for (gl_node node = {index, 0, 0}; node.frame < lattice->sizes.frames; node.frame++) {
    for (node.column = 0; node.column < lattice->sizes.rows_per_frame; node.column++)
      gl_mark_row(lattice, totals, node, upstream);
  }
  return GPULOSS_OK;
}

gpuloss_status gl_host_list_sequences(const gl_lattice *lattice, const gl_plan *totals,
                                      const gl_context *context) {
  gl_census census = {0, 0};
  for (int64_t index = 0; index < lattice->sizes.sequences; index++)
    GL_TRY(report_fault(gl_list_sequence(lattice, index, &census), index, context));
  const gl_fault fault = gl_end_census(lattice, totals, census);
  if (fault.cause)
    return gl_fail(context->report, GPULOSS_BAD_DATA, "%s: %.0f, and not %" PRId64, fault.cause,
                   fault.number, lattice->most_labels);
  for (int64_t index = 0; index < lattice->sizes.sequences; index++)
    GL_TRY(mark_sequence(lattice, totals, index, context));
  return GPULOSS_OK;
}
