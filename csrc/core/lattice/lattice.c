/* Describes a job's lattice, and runs its passes. */
#include "core/lattice/passes.h"
#include "core/lattice/tracks.h"
#include "core/plan/launch.h"

/* Of a tensor that has, or broadcasts to, an entry or a row for each sequence. */
static gl_node_view by_sequence(const gpuloss_tensor *tensor) {
  const bool moves = tensor->dtype != GPULOSS_ABSENT && tensor->ndim > 0 && tensor->sizes[0] > 1;
  return (gl_node_view){.data = tensor->data,
                        .sequence_stride = moves ? tensor->strides[0] : 0,
                        .dtype = tensor->dtype};
}

static gl_node_view view_of_logits(const gl_lattice *lattice, const gpuloss_tensor *tensor) {
  const int64_t *strides = tensor->strides;
  return (gl_node_view){.data = tensor->data,
                        .sequence_stride = strides[!lattice->transduces],
                        .frame_stride = strides[lattice->transduces],
                        .column_stride = lattice->transduces ? strides[2] : 0,
                        .class_stride = strides[tensor->ndim - 1],
                        .dtype = tensor->dtype};
}

static bool wants_gradients(const gl_job *job) {
  for (int i = 0; (job->backward || job->expects) && i < job->call->input_count; i++) {
    if (job->call->gradients[i].dtype != GPULOSS_ABSENT) return true;
  }
  return false;
}

static gl_lattice describe(const gl_job *job) {
  const gpuloss_call *call = job->call;
  const gpuloss_tensor *targets = &call->inputs[GL_TARGETS];
  const double clamp = gl_parameter_named(job, "clamp", 0);
  gl_lattice lattice = {.sizes = gl_size_lattice(job),
                        .targets = by_sequence(targets),
                        .input_lengths = by_sequence(&call->inputs[GL_INPUT_LENGTHS]),
                        .target_lengths = by_sequence(&call->inputs[GL_TARGET_LENGTHS]),
                        .mask = by_sequence(&call->mask),
                        .most_labels = targets->sizes[targets->ndim - 1],
                        .transduces = gl_transduces(job),
                        .concatenated = targets->ndim == 1,
                        .from_logits = gl_parameter_named(job, "from_logits", 1) != 0,
                        .zero_infinity = gl_parameter_named(job, "zero_infinity", 0) != 0,
                        .finds_posteriors = call->saved != NULL,
                        .writes_gradients = wants_gradients(job),
                        .backward = job->backward,
                        .blank = (int32_t)gl_parameter_named(job, "blank", 0),
                        .bound = clamp > 0 ? clamp : HUGE_VAL,
                        .label_factor = 1 + gl_parameter_named(job, "fastemit", 0),
                        .output_stride = by_sequence(&call->output).sequence_stride};
  lattice.targets.column_stride = targets->strides[targets->ndim - 1];
  if (lattice.transduces)
    lattice.most_labels = smaller(lattice.most_labels, lattice.sizes.rows_per_frame - 1);
  lattice.most_steps = (lattice.sizes.frames + lattice.sizes.rows_per_frame) / 2;
  return lattice;
}

/* Returns its bytes. Without a workspace it only measures. */
static size_t divide_workspace(gl_lattice_work *work, gl_plan *totals, void *workspace) {
  const gl_job *job = work->job;
  gl_lattice *lattice = &work->lattice;
  const gl_lattice_sizes *sizes = &lattice->sizes;
  const size_t real = job->wide ? sizeof(double) : sizeof(float);
  gl_arena arena = {workspace, 0};
  work->context = gl_context_of(job);
  work->context.workspace_bytes = GL_ROW_WORKSPACE_BYTES;
  work->context.workspace = gl_take(&arena, GL_ROW_WORKSPACE_BYTES, 1);
  totals->kept_count = gl_take(&arena, 1, real);
  char *saved = job->call->saved ? job->call->saved : gl_take(&arena, 1, job->saved_bytes);
  lattice->normalisers = saved;
  lattice->nodes = saved ? saved + (size_t)sizes->rows * 2 * real : NULL;
  lattice->sequences = gl_take(&arena, sizes->sequences, sizeof(gl_sequence));
  lattice->labels = gl_take(&arena, sizes->columns, sizeof(int32_t));
  if (lattice->writes_gradients && !lattice->transduces)
    lattice->sorted = gl_take(&arena, sizes->columns, sizeof(gl_sorted_label));
  lattice->kept_rows = gl_take(&arena, sizes->rows, 1);
  lattice->zero = gl_take(&arena, 1, 1);
  lattice->upstreams = gl_take(&arena, sizes->rows, real);
  if (!job->backward) {
    lattice->log_sums = gl_take(&arena, sizes->rows, real);
    lattice->middles = gl_take(&arena, 2 * sizes->columns, GL_STATE_NUMBERS * real);
    lattice->borders = gl_take(&arena, 2 * sizes->sequences * lattice->most_steps, 2 * real);
    lattice->posteriors = gl_take(&arena, lattice->most_labels + 1, 2 * real);
  }
  if (gl_has_joint(job)) gl_plan_joint(work, &arena);
  return arena.used;
}

static gpuloss_status pass_over_logits(const gl_lattice_work *work, bool differentiates) {
  if (gl_has_joint(work->job)) return gl_pass_over_joint(work, differentiates);
  const gpuloss_call *call = work->job->call;
  const gl_lattice *lattice = &work->lattice;
  const gpuloss_tensor *logits = &call->inputs[GL_LOGITS];
  const gpuloss_tensor *gradient = differentiates ? &call->gradients[GL_LOGITS] : NULL;
  gl_window window = {.rows = {0, lattice->sizes.rows}, .logits = view_of_logits(lattice, logits)};
  if (gradient) window.gradient = view_of_logits(lattice, gradient);
  return gl_pass_over_rows(work, &window, logits, gradient);
}

gpuloss_status gl_run_lattice(const gl_job *job) {
  const gl_lattice_steps *steps = job->backend->lattice;
  gl_lattice_work work = {
      .job = job, .steps = job->wide ? steps->wide : steps->narrow, .lattice = describe(job)};
  gl_plan totals;
  GL_TRY(gl_plan_totals(job, &totals));
  totals.divides_by_count &= totals.reduction == GPULOSS_MEAN;
  const gl_context given = gl_context_of(job);
  GL_TRY(gl_require_workspace(&given, divide_workspace(&work, &totals, NULL)));
  divide_workspace(&work, &totals, given.workspace);

  GL_TRY(work.steps->list(&work.lattice, &totals, &work.context));
  if (!job->backward) {
    GL_TRY(pass_over_logits(&work, false));
    GL_TRY(work.steps->sweep(&work.lattice, &totals, &work.context));
    GL_TRY(work.steps->finish(&work.lattice, &totals, &work.context));
  }
  return work.lattice.writes_gradients ? pass_over_logits(&work, true) : GPULOSS_OK;
}
