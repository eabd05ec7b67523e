/* The rowwise engine does all that concerns every class, and the lattice's steps the rest. */
#include "core/lattice/passes.h"

enum { MOST_ROW_AXES = 3 };

static void *from_row(void *array, int64_t row, int bytes) { return (char *)array + row * bytes; }

static gpuloss_status run_normaliser(const gl_lattice_work *work, gl_rows rows,
                                     const gpuloss_tensor *logits, const gpuloss_tensor *gradient) {
  const gl_lattice *lattice = &work->lattice;
  const int real = gl_real_dtype(work->job->wide), bytes = gl_dtype_bytes(real);
  const int axes = logits->ndim - 1;
  int64_t strides[MOST_ROW_AXES];
  for (int axis = axes - 1; axis >= 0; axis--)
    strides[axis] = axis + 1 < axes ? strides[axis + 1] * logits->sizes[axis + 1] : 1;
  const gpuloss_tensor kept = {lattice->kept_rows + rows.first, logits->sizes, strides, axes,
                               GPULOSS_UINT8};
  const gpuloss_tensor none = {.data = lattice->zero, .dtype = GPULOSS_UINT8};
  const gpuloss_call call = {
      .loss = work->job->call->loss,
      .device = work->job->call->device,
      .stream = work->context.stream,
      .inputs = logits,
      .parameters = &lattice->bound,
      .input_count = 1,
      .parameter_count = 1,
      .dim = -1,
      /* Of its log-probabilities, a transducer depends on two in each row. */
      .mask = lattice->transduces && !lattice->from_logits ? none : kept,
      .output = {from_row(gradient ? lattice->upstreams : lattice->log_sums, rows.first, bytes),
                 logits->sizes, strides, axes, real},
      .gradients = gradient,
      .saved = from_row(lattice->normalisers, rows.first, 2 * bytes),
      .saved_bytes = (size_t)(rows.count * 2 * bytes),
      .workspace = work->context.workspace,
      .workspace_bytes = work->context.workspace_bytes};
  gl_job job = {.call = &call,
                .report = work->job->report,
                .backward = gradient != NULL,
                .backend = work->job->backend,
                .loss = gl_find_entry("normaliser")};
  GL_TRY(gl_validate(&job));
  return gl_run_job(&job);
}

gpuloss_status gl_pass_over_rows(const gl_lattice_work *work, const gl_window *window,
                                 const gpuloss_tensor *logits, const gpuloss_tensor *gradient) {
  if (window->rows.count == 0) return GPULOSS_OK;
  if (gradient || work->lattice.from_logits)
    GL_TRY(run_normaliser(work, window->rows, logits, gradient));
  return (gradient ? work->steps->correct : work->steps->pick)(&work->lattice, window,
                                                               &work->context);
}
