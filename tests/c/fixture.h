/* A good call of any loss. Every buffer has exactly its size, so AddressSanitizer sees overruns. */
#ifndef FIXTURE_H
#define FIXTURE_H

#include <stdlib.h>
#include <string.h>

#include "check.h"
#include "core/base/elements.h"

typedef enum layout { ROW_MAJOR, COLUMN_MAJOR, REVERSED, LAYOUTS } layout;

typedef struct settings {
  int64_t rows, columns;
  int dtype, reduction;
  layout order;
  bool masked;
  bool headed;   /* the first input comes from a linear layer */
  bool unbacked; /* the tensors have no memory, so the call can be planned but not run */
} settings;

enum { MOST_TENSORS = 24, DEPTH = 3, POISON = 0xff /* NaN in every floating dtype */ };

typedef struct storage {
  int64_t sizes[2], strides[2];
  char *memory;
  size_t bytes;
} storage;

typedef struct fixture {
  settings with;
  gpuloss_call call;
  gpuloss_tensor inputs[GPULOSS_MAX_INPUTS], gradients[GPULOSS_MAX_INPUTS];
  gpuloss_tensor statistics[GPULOSS_MAX_STATISTICS];
  gpuloss_head head;
  gpuloss_report report;
  double parameters[8];
  storage stored[MOST_TENSORS];
  int count;
} fixture;

typedef gpuloss_status (*entry)(const gpuloss_call *call, gpuloss_report *report);

static const struct {
  const char *loss;
  double values[5];
} usual_parameters[] = {{"gaussian_nll", {1, 1e-6}},
                        {"ppo_policy", {0.8, 1.2, 3}},
                        {"clipped_value", {0.2, 1, 2}},
                        {"nll", {-100}},
                        {"cross_entropy", {-100, 0.1, 0.01, 2, 5}},
                        {"soft_cross_entropy", {0.1, 0.01, 2, 0}},
                        {"shard_sums", {-100, 0, 0, 2, 0}},
                        {"token_stats", {-100, 2}},
                        {"triplet_margin", {1, 2, 1e-6, 1}},
                        {"cosine_embedding", {0}},
                        {"focal", {-100, 1.5}},
                        {"box_iou", {2, 1, 0}},
                        {"js_divergence", {2, 0.3}},
                        {"fast_ap", {10, 0, 0}},
                        {"supcon", {3, 0}},
                        {"nt_xent", {3, 0}},
                        {"multi_similarity", {2, 5, 0.5, 0, 0}},
                        {"batch_hard_triplet", {0.5, 1, 1, 0}},
                        {"arcface", {0.5, 3, 0, 0}},
                        {"cosface", {0.5, 3, 0, 0}},
                        {"info_nce", {3, 0}}};

static inline bool is(const fixture *f, const char *loss) {
  return strcmp(f->call.loss, loss) == 0;
}

static inline int64_t length_of(const gpuloss_tensor *tensor) {
  return (tensor->ndim > 0 ? tensor->sizes[0] : 1) * (tensor->ndim > 1 ? tensor->sizes[1] : 1);
}

/* The offset of the element at a flat index. */
static inline int64_t place(const gpuloss_tensor *tensor, int64_t index) {
  if (tensor->ndim < 2) return tensor->ndim == 0 ? 0 : index * tensor->strides[0];
  return index / tensor->sizes[1] * tensor->strides[0] +
         index % tensor->sizes[1] * tensor->strides[1];
}

static inline double get(const gpuloss_tensor *tensor, int64_t index) {
  return gl_load(tensor->data, tensor->dtype, place(tensor, index));
}

static inline void set(const gpuloss_tensor *tensor, int64_t index, double value) {
  if (tensor->dtype == GPULOSS_INT64) {
    ((int64_t *)tensor->data)[place(tensor, index)] = (int64_t)value;
  } else {
    gl_store(tensor->data, tensor->dtype, place(tensor, index), value);
  }
}

static inline void *poisoned(size_t bytes) {
  void *memory = malloc(bytes + !bytes);
  if (!memory) abort();
  return memset(memory, POISON, bytes);
}

static inline gpuloss_tensor blank(fixture *f, int dtype, layout order, int ndim, int64_t first,
                                   int64_t second) {
  storage *own = &f->stored[f->count++];
  *own = (storage){{ndim > 0 ? first : 1, ndim > 1 ? second : 1}, {1, 1}, NULL, 0};
  const int slow = order == COLUMN_MAJOR;
  if (own->sizes[!slow] > 0) own->strides[slow] = own->sizes[!slow];
  const size_t each = (size_t)gl_dtype_bytes(dtype);
  own->bytes = f->with.unbacked ? each : (size_t)(own->sizes[0] * own->sizes[1]) * each;
  char *data = own->memory = poisoned(own->bytes);
  if (order == REVERSED && own->bytes > 0) {
    for (int axis = 0; axis < 2; axis++) own->strides[axis] *= -1;
    data += own->bytes - each;
  }
  return (gpuloss_tensor){data, own->sizes, own->strides, ndim, dtype};
}

/* Integers count up to `modulus` and start again. Other numbers lie between 0.1 and 0.9. */
static inline gpuloss_tensor filled(fixture *f, int ndim, int64_t first, int64_t second,
                                    int64_t modulus) {
  const gpuloss_tensor made =
      blank(f, modulus ? GPULOSS_INT64 : f->with.dtype, f->with.order, ndim, first, second);
  for (int64_t i = 0; !f->with.unbacked && i < length_of(&made); i++)
    set(&made, i,
        modulus ? (double)(i % modulus) : 0.5 + 0.4 * sin((double)(i * i + 1) * f->count));
  return made;
}

static inline int multiply(void *context, const gpuloss_tensor *a, const gpuloss_tensor *b,
                           const gpuloss_tensor *addend, const gpuloss_tensor *out) {
  const int64_t columns = out->sizes[1], depth = a->sizes[1];
  for (int64_t i = 0; i < length_of(out); i++) {
    double sum = addend ? get(addend, addend == out ? i : i % columns) : 0;
    for (int64_t k = 0; k < depth; k++)
      sum += get(a, i / columns * depth + k) * get(b, k * columns + i % columns);
    set(out, i, sum);
  }
  return context ? *(const int *)context : 0;
}

static inline void add_inputs(fixture *f, const gpuloss_loss_info *info) {
  const settings *with = &f->with;
  const bool pairs = info->engine == GPULOSS_STRIPS, angular = is(f, "arcface") || is(f, "cosface");
  const bool labelled = pairs && !angular && !is(f, "info_nce") && !is(f, "siglip");
  const int label = labelled            ? 1
                    : angular           ? 2
                    : info->label_input ? info->label_input
                                        : info->input_count;
  const int64_t classes = labelled ? 2 : angular ? with->rows : with->columns;
  for (int i = 0; i < info->input_count; i++) {
    const bool headed = i == 0 && with->headed;
    const int64_t columns = headed ? DEPTH : with->columns;
    if (i < label) {
      f->inputs[i] = filled(f, 2, with->rows, columns, 0);
      f->gradients[i] =
          blank(f, with->dtype, headed ? ROW_MAJOR : with->order, 2, with->rows, columns);
    } else if (is(f, "multilabel_margin")) {
      f->inputs[i] = filled(f, 2, with->rows, columns, classes > 1 ? classes - 1 : 1);
    } else {
      f->inputs[i] = filled(f, 1, with->rows, 0, classes > 0 ? classes : 1);
    }
  }
}

static inline void add_head(fixture *f) {
  const settings *with = &f->with;
  f->head = (gpuloss_head){.struct_size = sizeof f->head, .dtype = with->dtype};
  f->head.weight = filled(f, 2, with->columns, DEPTH, 0);
  f->head.bias = filled(f, 1, with->columns, 0, 0);
  f->head.weight_gradient = blank(f, with->dtype, ROW_MAJOR, 2, with->columns, DEPTH);
  f->head.bias_gradient = blank(f, with->dtype, ROW_MAJOR, 1, with->columns, 0);
  f->call.heads = &f->head;
  f->call.head_count = 1;
  f->call.strip_rows = 4;
}

static inline void add_outputs(fixture *f, const gpuloss_loss_info *info) {
  const settings *with = &f->with;
  const int real = gl_real_dtype(with->dtype == GPULOSS_FLOAT64);
  const int axes = info->engine == GPULOSS_POINTWISE ? 2 : 1;
  if (info->outputs > 1) {
    f->call.reduction = GPULOSS_NONE;
    f->call.output = blank(f, real, with->order, 2, info->outputs, with->rows);
  } else {
    const int ndim = with->reduction == GPULOSS_NONE ? axes : 0;
    f->call.output = blank(f, real, with->order, ndim, with->rows, with->columns);
  }
  if (with->masked) f->call.mask = filled(f, axes, with->rows, with->columns, 2);
  for (int i = 0; i < info->statistics; i++) f->statistics[i] = blank(f, real, ROW_MAJOR, 0, 0, 0);
  if (info->statistics > 0) f->call.statistics = f->statistics;
}

static inline void set_up(fixture *f, const gpuloss_loss_info *info, settings with) {
  if (info->width != 0) with.columns = info->width;
  *f = (fixture){.with = with, .parameters = {1, 1, 1}};
  for (int i = 0; i < COUNT(usual_parameters); i++) {
    if (strcmp(usual_parameters[i].loss, info->name) == 0)
      memcpy(f->parameters, usual_parameters[i].values, sizeof usual_parameters[i].values);
  }
  f->call = (gpuloss_call){.struct_size = sizeof f->call,
                           .loss = info->name,
                           .inputs = f->inputs,
                           .gradients = f->gradients,
                           .parameters = f->parameters,
                           .input_count = info->input_count,
                           .parameter_count = info->parameter_count,
                           .dim = -1,
                           .reduction = with.reduction,
                           .saved = poisoned(0),
                           .multiply = multiply};
  add_inputs(f, info);
  add_outputs(f, info);
  if (with.headed) add_head(f);
}

static inline void grow(void **buffer, size_t *bytes, size_t needed) {
  if (needed <= *bytes) return;
  free(*buffer);
  *buffer = poisoned(*bytes = needed);
}

/* Gives the call the buffers that it asks for. */
static inline gpuloss_status run(fixture *f, entry pass) {
  gpuloss_status status = pass(&f->call, &f->report);
  for (int buffer = 0; buffer < 2 && status == GPULOSS_SHORT_BUFFER; buffer++) {
    grow(&f->call.saved, &f->call.saved_bytes, f->report.saved_bytes);
    grow(&f->call.workspace, &f->call.workspace_bytes, f->report.workspace_bytes);
    status = pass(&f->call, &f->report);
  }
  return status;
}

static inline void tear_down(fixture *f) {
  for (int i = 0; i < f->count; i++) free(f->stored[i].memory);
  free(f->call.saved);
  free(f->call.workspace);
}

#endif
