/* Checks a call before anything runs, and derives its shapes. */
#include <inttypes.h>

#include "core/call/lattice_inputs.h"
#include "core/call/overlap_inputs.h"
#include "core/call/pair_inputs.h"

#define INVALID(...) GL_INVALID(job, __VA_ARGS__)

gpuloss_status gl_check_options(gl_job *job) {
  const gpuloss_call *call = job->call;
  job->loss = gl_find_entry(call->loss);
  if (!job->loss || job->loss->declared->is_internal)
    return INVALID("unknown loss \"%s\"", call->loss ? call->loss : "");
  const gpuloss_loss_info *info = &job->loss->info;
  job->weighted = info->takes_weight && call->input_count == info->input_count + 1;
  const int most = info->engine == GPULOSS_STRIPS ? GPULOSS_MAX_INPUTS : info->most_inputs;
  if (!call->inputs || call->input_count < info->input_count || call->input_count > most)
    return INVALID("%s takes %d inputs%s", info->name, info->input_count,
                   info->takes_weight         ? " and an optional weight"
                   : most > info->input_count ? " and optional ones"
                                              : "");
  if (call->parameter_count != info->parameter_count ||
      (info->parameter_count > 0 && !call->parameters))
    return INVALID("%s takes %d parameters", info->name, info->parameter_count);
  if (call->reduction < GPULOSS_NONE || call->reduction > GPULOSS_SUM)
    return INVALID("unknown reduction %d", call->reduction);
  if (call->flags >= 2 * GPULOSS_SAVES_SLOPES)
    return gl_fail(job->report, GPULOSS_UNSUPPORTED, "unknown flags %" PRIu32, call->flags);
  if (call->statistics && info->statistics == 0) return INVALID("%s has no statistics", info->name);
  if (call->on_strip && call->head_count == 0) return INVALID("on_strip needs heads");
  if (call->flags & GPULOSS_SAVES_SLOPES && call->head_count == 0)
    return INVALID("GPULOSS_SAVES_SLOPES needs a head");
  if (((uintptr_t)call->saved | (uintptr_t)call->workspace) % 16 != 0)
    return INVALID("saved and workspace must be 16-byte aligned");
  GL_TRY(gl_check_site(job));
  return gl_check_parameters(job);
}

static gpuloss_status broadcast_inputs(gl_job *job) {
  const gpuloss_call *call = job->call;
  gl_shape *shape = &job->shape;
  for (int i = 0; i < gl_leading_inputs(job); i++) {
    if (call->inputs[i].ndim > shape->ndim) shape->ndim = call->inputs[i].ndim;
  }
  for (int axis = 0; axis < shape->ndim; axis++) shape->sizes[axis] = 1;
  for (int i = 0; i < gl_leading_inputs(job); i++) {
    const gpuloss_tensor *input = &call->inputs[i];
    int64_t *sizes = shape->sizes + (shape->ndim - input->ndim);
    for (int axis = 0; axis < input->ndim; axis++) {
      if (sizes[axis] == 1) sizes[axis] = input->sizes[axis];
    }
    GL_TRY(gl_check_shape(job, input, "an input", shape, true));
  }
  if (gl_element_count(shape->sizes, shape->ndim) < 0)
    return INVALID("the inputs broadcast to more than 2^54 elements");
  return GPULOSS_OK;
}

static gpuloss_status derive_shape(gl_job *job) {
  const gpuloss_call *call = job->call;
  const bool pairs = job->loss->info.engine == GPULOSS_STRIPS;
  for (int i = 0; i < call->input_count; i++) {
    GL_TRY(gl_check_tensor(job, &call->inputs[i], "an input", false));
    const int leading = gl_leading_inputs(job);
    const bool counts = pairs                ? call->inputs[i].ndim == 2
                        : gl_is_overlap(job) ? i < leading
                        : gl_is_lattice(job) ? true
                                             : i != leading;
    job->wide |= counts && call->inputs[i].dtype == GPULOSS_FLOAT64;
  }
  job->wide |= call->output.dtype == GPULOSS_FLOAT64;
  if (gl_is_lattice(job)) { /* as rows, one to a sequence */
    GL_TRY(gl_check_lattice(job));
    job->shape = (gl_shape){2, {gl_size_lattice(job).sequences, 1}};
    job->class_axis = 1;
    return GPULOSS_OK;
  }
  if (pairs) {
    const gpuloss_tensor *matrix = &call->inputs[0];
    if (matrix->ndim != 2) return INVALID("the first input has %d axes, not 2", matrix->ndim);
    job->shape = (gl_shape){2, {matrix->sizes[0], matrix->sizes[1]}};
    job->class_axis = 1;
    return GPULOSS_OK;
  }
  GL_TRY(broadcast_inputs(job));
  job->class_axis = gl_is_overlap(job) ? 1 : -1;
  if (gl_is_overlap(job) && call->inputs[0].ndim < 2)
    return INVALID("the first input has %d axes, and so no classes", call->inputs[0].ndim);
  if (job->loss->info.engine == GPULOSS_ROWWISE) {
    const int ndim = job->shape.ndim;
    if (call->dim < -ndim || call->dim >= ndim)
      return INVALID("dim %d is out of range for %d axes", call->dim, ndim);
    job->class_axis = call->dim < 0 ? call->dim + ndim : call->dim;
    const int64_t width = job->shape.sizes[job->class_axis];
    if (job->loss->info.width != 0 && width != job->loss->info.width)
      return INVALID("%s takes rows of %d, not %" PRId64, call->loss, job->loss->info.width, width);
  }
  return GPULOSS_OK;
}

static gpuloss_status check_labels(const gl_job *job, const gl_shape *terms) {
  const gl_label_kind kind = job->loss->label;
  if (kind == GL_NO_LABEL) return GPULOSS_OK;
  const gpuloss_tensor *label = &job->call->inputs[job->loss->info.label_input];
  if (kind != GL_NUMBER && label->dtype != GPULOSS_INT64 && label->dtype != GPULOSS_UINT8)
    return INVALID("classes must be int64 or uint8, but have dtype %d", label->dtype);
  if (kind == GL_CLASS_LIST) return gl_check_shape(job, label, "the list", &job->shape, false);
  GL_TRY(gl_check_shape(job, label, "the label", terms, true));
  if (!job->weighted) return GPULOSS_OK;
  const gl_shape classes = {1, {job->shape.sizes[job->class_axis]}};
  return gl_check_shape(job, label + 1, "the class weight", &classes, false);
}

/* Several outputs per term lie along a first axis, and the last of them may be a column. */
static gpuloss_status check_output(const gl_job *job, const gl_shape *terms) {
  const gpuloss_call *call = job->call;
  const gpuloss_loss_info *info = &job->loss->info;
  GL_TRY(gl_check_tensor(job, &call->output, "output", true));
  gl_shape shape = {0};
  if (info->outputs > 1) {
    if (call->reduction != GPULOSS_NONE) return INVALID("%s cannot be reduced", info->name);
    const int64_t width = job->shape.sizes[job->class_axis];
    const int least = width > 1 << 24 ? GPULOSS_FLOAT64 : GPULOSS_FLOAT32;
    if (call->output.dtype < least)
      return INVALID("output has dtype %d, which cannot count %" PRId64 " classes",
                     call->output.dtype, width);
    shape.sizes[shape.ndim++] = info->outputs;
  }
  for (int axis = 0; call->reduction == GPULOSS_NONE && axis < terms->ndim; axis++)
    shape.sizes[shape.ndim++] = terms->sizes[axis];
  GL_TRY(gl_check_shape(job, &call->output, "output", &shape, false));
  return job->backward ? GPULOSS_OK : gl_check_writable(job, &call->output, "output");
}

static gpuloss_status check_reduction(gl_job *job) {
  const gpuloss_call *call = job->call;
  gl_shape rows = {0};
  for (int axis = 0; axis < job->shape.ndim; axis++) {
    if (axis != job->class_axis) rows.sizes[rows.ndim++] = job->shape.sizes[axis];
  }
  const gl_shape terms = gl_is_overlap(job) ? gl_overlap_terms(job) : rows;
  job->term_count = gl_element_count(terms.sizes, terms.ndim);
  GL_TRY(check_labels(job, &rows));

  GL_TRY(check_output(job, &terms));
  if (call->mask.dtype != GPULOSS_ABSENT) {
    GL_TRY(gl_check_tensor(job, &call->mask, "mask", false));
    GL_TRY(gl_check_shape(job, &call->mask, "mask", &rows, true));
  }
  const bool has_divisor = call->divisor.dtype != GPULOSS_ABSENT;
  if (has_divisor) {
    GL_TRY(gl_check_scalar(job, &call->divisor, "divisor", false));
    if (call->host_divisor) return INVALID("divisor and host_divisor are both given");
  }
  if ((has_divisor || call->host_divisor) && call->reduction != GPULOSS_MEAN)
    return INVALID("a divisor needs GPULOSS_MEAN, but reduction is %d", call->reduction);
  return GPULOSS_OK;
}

static gpuloss_status check_statistics(const gl_job *job) {
  const gpuloss_loss_info *info = &job->loss->info;
  const gpuloss_tensor *statistics = job->call->statistics;
  if (!statistics || job->backward) return GPULOSS_OK;
  for (int i = 0; i < info->statistics; i++)
    GL_TRY(gl_check_scalar(job, &statistics[i], "a statistic", true));
  return GPULOSS_OK;
}

static bool has_shape_of(const gpuloss_tensor *tensor, const gpuloss_tensor *other) {
  bool same = tensor->ndim == other->ndim;
  for (int axis = 0; same && axis < tensor->ndim; axis++)
    same = tensor->sizes[axis] == other->sizes[axis];
  return same;
}

gpuloss_status gl_check_gradients(const gl_job *job) {
  const gpuloss_call *call = job->call;
  if (!call->gradients) return INVALID("gradients is NULL");
  for (int i = 0; i < call->input_count; i++) {
    const gpuloss_tensor *gradient = &call->gradients[i];
    if (gradient->dtype == GPULOSS_ABSENT) continue;
    const gpuloss_tensor *input = &call->inputs[i];
    const bool pairs = job->loss->info.engine == GPULOSS_STRIPS;
    const bool has_own_shape = pairs || gl_is_lattice(job);
    if (pairs                ? input->ndim == 1
        : gl_is_lattice(job) ? !gl_lattice_differentiates(i)
                             : i >= gl_leading_inputs(job))
      return INVALID("labels and class weights have no gradient");
    gl_shape own;
    own.ndim = has_own_shape ? input->ndim : 0;
    for (int axis = 0; axis < own.ndim; axis++) own.sizes[axis] = input->sizes[axis];
    GL_TRY(gl_check_tensor(job, gradient, "a gradient", true));
    const bool awaits_terms = gl_scales_later(job) && call->reduction == GPULOSS_NONE;
    const bool summed =
        job->loss->info.sums_gradients && !awaits_terms && has_shape_of(gradient, input);
    GL_TRY(gl_check_shape(job, gradient, "a gradient", has_own_shape ? &own : &job->shape, summed));
    GL_TRY(gl_check_writable(job, gradient, "a gradient"));
    if (gl_has_joint(job)) GL_TRY(gl_check_joint_gradient(job, gradient));
    if (gradient->dtype == GPULOSS_FLOAT64 && !job->wide && !pairs)
      return INVALID("a float64 gradient needs a float64 input or output");
  }
  return GPULOSS_OK;
}

static int64_t saved_numbers(const gl_job *job) {
  const gpuloss_call *call = job->call;
  const bool reduced = call->reduction != GPULOSS_NONE;
  switch (job->loss->info.engine) {
    case GPULOSS_POINTWISE:
      if (call->reduction != GPULOSS_MEAN) return 0;
      return job->weighted || call->mask.dtype != GPULOSS_ABSENT ? 2 : 0;
    case GPULOSS_ROWWISE:
      return job->term_count * job->loss->info.saved_per_row + reduced;
    case GPULOSS_OVERLAPS:
      if (job->loss->info.outputs > 1) return 0;
      return job->term_count * GL_CLASS_SUMS + GL_OVERLAP_FACTORS;
    case GPULOSS_LATTICE:
      return gl_saved_lattice_numbers(job);
    default:
      return reduced ? gl_saved_pair_numbers(call) : 0;
  }
}

static gpuloss_status check_saved(gl_job *job) {
  const gpuloss_call *call = job->call;
  const size_t real_bytes = job->wide ? sizeof(double) : sizeof(float);
  const bool guesses =
      (job->expects && !gl_scales_later(job)) || (call->flags & GPULOSS_GRADIENTS_WRITTEN);
  job->saved_bytes = (size_t)saved_numbers(job) * real_bytes;
  const size_t needed = job->report->saved_bytes = job->saved_bytes + guesses * real_bytes;
  const size_t given = call->saved ? call->saved_bytes : 0;
  if ((job->backward || job->expects || call->saved) && given < needed)
    return gl_fail(job->report, GPULOSS_SHORT_BUFFER, "saved needs %zu bytes, but has %zu%s",
                   needed, given, job->backward ? ", and forward must have filled them" : "");
  return GPULOSS_OK;
}

gpuloss_status gl_validate(gl_job *job) {
  GL_TRY(derive_shape(job));
  if (job->loss->info.engine == GPULOSS_STRIPS) GL_TRY(gl_check_pairs(job));
  if (gl_is_overlap(job)) GL_TRY(gl_check_overlaps(job));
  GL_TRY(check_reduction(job));
  GL_TRY(gl_check_expectation(job));
  GL_TRY(check_statistics(job));
  if (job->backward || job->expects) GL_TRY(gl_check_gradients(job));
  if (gl_scales_later(job)) GL_TRY(gl_check_guess(job));
  return check_saved(job);
}
