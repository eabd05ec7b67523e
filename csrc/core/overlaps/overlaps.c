/* Describes a job's overlaps, and runs their passes. */
#include "core/overlaps/overlaps.h"

#include <stdlib.h>

#include "core/plan/planning.h"

/* In a batch of smaller images, those are one more axis of pixels. */
enum { FEWEST_PIXELS = 256 };

/* Of one axis of the input, in each map. */
typedef struct axis_strides {
  int64_t size, strides[GL_MAPS];
} axis_strides;

static axis_strides strides_of(const gl_job *job, const gpuloss_tensor *const *tensors, int axis) {
  axis_strides found = {.size = job->shape.sizes[axis]};
  for (int map = 0; map < GL_MAPS; map++) {
    const gpuloss_tensor *tensor = tensors[map];
    if (tensor->dtype == GPULOSS_ABSENT) continue;
    const bool has_classes = tensor->ndim == job->shape.ndim;
    const int own = axis - (job->shape.ndim - tensor->ndim) + (axis == 0 && !has_classes);
    const bool is_there = has_classes || (axis != job->class_axis && own >= 0);
    if (is_there && tensor->sizes[own] > 1)
      found.strides[map] = tensor->strides[own] * gl_dtype_bytes(tensor->dtype);
  }
  return found;
}

static bool continues(const axis_strides *inner, const axis_strides *outer) {
  for (int map = 0; map < GL_MAPS; map++) {
    if (outer->strides[map] != inner->strides[map] * inner->size) return false;
  }
  return true;
}

/* In the order of the input's memory, and merged where all maps allow. Returns their number. */
static int list_pixel_axes(const gl_job *job, const gpuloss_tensor *const *tensors, int first,
                           axis_strides *axes) {
  int count = 0, merged = 0;
  for (int axis = job->shape.ndim - 1; axis >= first; axis--) {
    if (axis == job->class_axis || job->shape.sizes[axis] == 1) continue;
    const axis_strides own = strides_of(job, tensors, axis);
    int place = count++;
    for (; place > 0 && llabs(axes[place - 1].strides[GL_INPUT]) > llabs(own.strides[GL_INPUT]);
         place--)
      axes[place] = axes[place - 1];
    axes[place] = own;
  }
  for (int i = 0; i < count; i++) {
    if (merged > 0 && continues(&axes[merged - 1], &axes[i])) {
      axes[merged - 1].size *= axes[i].size;
    } else {
      axes[merged++] = axes[i];
    }
  }
  return merged;
}

static gpuloss_status lay_out(const gl_job *job, gl_overlaps *overlaps) {
  static const gpuloss_tensor absent = {0};
  const gpuloss_call *call = job->call;
  const bool writes = job->backward || job->expects;
  const gpuloss_tensor *const tensors[GL_MAPS] = {&call->inputs[0], &call->inputs[1], &call->mask,
                                                  writes ? &call->gradients[0] : &absent,
                                                  writes ? &call->gradients[1] : &absent};
  const axis_strides images = strides_of(job, tensors, 0), classes = strides_of(job, tensors, 1);
  const int64_t pixels = gl_element_count(job->shape.sizes + 2, job->shape.ndim - 2);
  const bool is_batch = gl_parameter_named(job, "batch", 0) != 0;
  const bool folds = is_batch && (pixels < FEWEST_PIXELS || images.size == 0);
  overlaps->images = folds ? 1 : images.size;
  overlaps->groups = is_batch ? 1 : images.size;
  overlaps->pixels = folds ? pixels * images.size : pixels;
  overlaps->classes = (int32_t)classes.size;

  axis_strides axes[GL_MAX_AXES];
  const bool is_empty = pixels == 0 || images.size == 0;
  overlaps->pixel_axes = is_empty ? 0 : list_pixel_axes(job, tensors, folds ? 0 : 2, axes);
  if (overlaps->pixel_axes > GL_PIXEL_AXES)
    return gl_fail(job->report, GPULOSS_UNSUPPORTED,
                   "the pixels have %d axes that do not merge, past the limit of %d",
                   overlaps->pixel_axes, GL_PIXEL_AXES);
  for (int i = 0; i < GL_MAPS; i++) {
    if (tensors[i]->dtype == GPULOSS_ABSENT) continue;
    gl_map *map = &overlaps->maps[i];
    *map = (gl_map){.data = tensors[i]->data,
                    .image_stride = images.strides[i],
                    .class_stride = classes.strides[i],
                    .dtype = tensors[i]->dtype,
                    .bytes = gl_dtype_bytes(tensors[i]->dtype),
                    .classes = tensors[i]->ndim == job->shape.ndim ? overlaps->classes : 1};
    for (int axis = 0; axis < overlaps->pixel_axes; axis++) {
      overlaps->pixel_sizes[axis] = axes[axis].size;
      map->pixel_strides[axis] = axes[axis].strides[i];
    }
  }
  return GPULOSS_OK;
}

static void describe_output(const gl_job *job, gl_overlaps *overlaps) {
  const gpuloss_tensor *output = &job->call->output;
  overlaps->outputs = job->loss->info.outputs;
  overlaps->saved = job->saved_bytes > 0 ? job->call->saved : NULL;
  if (output->ndim == 0) return;
  const int first = overlaps->outputs > 1;
  overlaps->output_step = first ? output->strides[0] : 0;
  overlaps->group_stride = output->ndim - first == 2 ? output->strides[first] : 0;
  overlaps->term_stride = output->strides[output->ndim - 1];
}

static gl_overlaps describe(const gl_job *job) {
  const gl_overlap_traits *traits = &job->loss->declared->overlaps;
  const bool dense = gl_has_dense_target(job);
  gl_overlaps overlaps = {
      .kind = {.activation = (gl_activation)gl_parameter_named(job, "activation", 0),
               .dense = dense,
               .takes_lesser = dense && gl_parameter_named(job, "product", 0) == 0,
               .squared = gl_parameter_named(job, "squared", 0) != 0},
      .adds_surprise = traits->adds_surprise,
      .ignore_index = gl_as_index(gl_parameter_named(job, "ignore_index", 0)),
      .hit = traits->hit,
      .alpha = gl_parameter_named(job, "alpha", 1),
      .beta = gl_parameter_named(job, "beta", 1),
      .smooth = gl_parameter_named(job, "smooth", 0),
      .smooth_below = gl_parameter_named(job, "smooth_below", 0),
      .ratio_factor = gl_parameter_named(job, "ratio_factor", 1),
      .surprise_factor = gl_parameter_named(job, "surprise_factor", 0),
      .first_class = gl_parameter_named(job, "include_background", 1) == 0,
      .absent = (gl_absence)gl_parameter_named(job, "absent", 0)};
  if (job->weighted) {
    const gpuloss_tensor *weight = &job->call->inputs[2];
    overlaps.weight = weight->data;
    overlaps.weight_stride = weight->strides[0];
    overlaps.weight_dtype = weight->dtype;
  }
  describe_output(job, &overlaps);
  return overlaps;
}

gpuloss_status gl_run_overlaps(const gl_job *job) {
  const gl_overlap_steps *steps = job->backend->overlaps;
  const gl_context context = gl_context_of(job);
  gl_overlaps overlaps = describe(job);
  GL_TRY(lay_out(job, &overlaps));
  gl_plan totals;
  GL_TRY(gl_plan_totals(job, &totals));
  if (!job->backward) GL_TRY(steps->add_up(&overlaps, &totals, &context));
  const bool writes = overlaps.maps[GL_BY_INPUT].dtype != GPULOSS_ABSENT ||
                      overlaps.maps[GL_BY_TARGET].dtype != GPULOSS_ABSENT;
  if (!writes || overlaps.images == 0 || overlaps.pixels == 0) return GPULOSS_OK;
  return steps->write_gradients(&overlaps, &totals, &context);
}
