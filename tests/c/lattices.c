/* The lattice losses: their gradients, in two passes and in a step, and their refusals. */
#include "fixture.h"

enum { SEQUENCES = 3, FRAMES = 6, LABELS = 2, CLASSES = 4, FEATURES = 3 };
enum { LOGITS, TARGETS, INPUT_LENGTHS, TARGET_LENGTHS, PREDICTED, WEIGHT, BIAS };

typedef struct block {
  int64_t sizes[4], strides[4], count;
  char *memory;
} block;

typedef struct batch {
  fixture f; /* for its call and its buffers */
  block stored[MOST_TENSORS];
  int count;
} batch;

/* Floating numbers lie between -1 and 1. Integers are `values`. */
static gpuloss_tensor new_block(batch *b, layout order, int ndim, const int64_t *sizes,
                                const int16_t *values) {
  block *own = &b->stored[b->count++];
  own->count = 1;
  for (int i = 0; i < ndim; i++) {
    const int axis = order == COLUMN_MAJOR ? i : ndim - 1 - i;
    own->sizes[axis] = sizes[axis];
    own->strides[axis] = order == REVERSED ? -own->count : own->count;
    own->count *= sizes[axis];
  }
  const int dtype = values ? GPULOSS_INT16 : GPULOSS_FLOAT64;
  const int64_t bytes = gl_dtype_bytes(dtype), last = own->count - 1;
  own->memory = poisoned((size_t)(own->count * bytes));
  for (int64_t i = 0; i <= last; i++) {
    if (values) {
      ((int16_t *)own->memory)[order == REVERSED ? last - i : i] = values[i];
    } else {
      gl_store(own->memory, dtype, i, sin((double)(i * i + 1) * b->count));
    }
  }
  char *data = own->memory + (order == REVERSED ? last * bytes : 0);
  return (gpuloss_tensor){data, own->sizes, own->strides, ndim, dtype};
}

static void add_trained(batch *b, int input, int ndim, const int64_t *sizes) {
  fixture *f = &b->f;
  f->inputs[input] = new_block(b, f->with.order, ndim, sizes, NULL);
  f->gradients[input] =
      new_block(b, is(f, "linear_rnnt") ? ROW_MAJOR : f->with.order, ndim, sizes, NULL);
}

#define SIZES(...) \
  COUNT(((int64_t[]){__VA_ARGS__})), (int64_t[]) { __VA_ARGS__ }

static void set_up_batch(batch *b, const char *loss, settings with, bool concatenated) {
  static const int16_t padded[] = {1, 1, 3, 2, 2, 2}, frames[] = {6, 3, 1}, lengths[] = {2, 1, 0},
                       kept[] = {1, 0, 1};
  const gpuloss_loss_info *info = gpuloss_find_loss(loss);
  *b = (batch){.f.with = with};
  fixture *f = &b->f;
  f->call = (gpuloss_call){.struct_size = sizeof f->call,
                           .loss = loss,
                           .inputs = f->inputs,
                           .gradients = f->gradients,
                           .parameters = f->parameters,
                           .input_count = info->most_inputs,
                           .parameter_count = info->parameter_count,
                           .reduction = with.reduction,
                           .saved = poisoned(0),
                           .multiply = multiply,
                           .strip_rows = 4 * (int64_t)(LABELS + 1)};
  if (is(f, "ctc")) {
    f->parameters[1] = 1;
    add_trained(b, LOGITS, SIZES(FRAMES, SEQUENCES, CLASSES));
  } else if (is(f, "rnnt")) {
    f->parameters[3] = 1;
    add_trained(b, LOGITS, SIZES(SEQUENCES, FRAMES, LABELS + 1, CLASSES));
  } else {
    add_trained(b, LOGITS, SIZES(SEQUENCES, FRAMES, FEATURES));
    add_trained(b, PREDICTED, SIZES(SEQUENCES, LABELS + 1, FEATURES));
    add_trained(b, WEIGHT, SIZES(CLASSES, FEATURES));
    add_trained(b, BIAS, SIZES(CLASSES));
  }
  f->inputs[TARGETS] = concatenated ? new_block(b, with.order, SIZES(3), padded)
                                    : new_block(b, with.order, SIZES(SEQUENCES, LABELS), padded);
  f->inputs[INPUT_LENGTHS] = new_block(b, with.order, SIZES(SEQUENCES), frames);
  f->inputs[TARGET_LENGTHS] = new_block(b, with.order, SIZES(SEQUENCES), lengths);
  f->call.output =
      new_block(b, with.order, with.reduction == GPULOSS_NONE, (int64_t[]){SEQUENCES}, NULL);
  if (with.masked) f->call.mask = new_block(b, with.order, SIZES(SEQUENCES), kept);
}

static void tear_down_batch(batch *b) {
  for (int i = 0; i < b->count; i++) free(b->stored[i].memory);
  tear_down(&b->f);
}

static int64_t count_of(const gpuloss_tensor *tensor) {
  int64_t count = tensor->dtype != GPULOSS_ABSENT;
  for (int axis = 0; axis < tensor->ndim; axis++) count *= tensor->sizes[axis];
  return count;
}

static double *element(const gpuloss_tensor *tensor, int64_t index) {
  int64_t offset = 0;
  for (int axis = tensor->ndim - 1; axis >= 0; index /= tensor->sizes[axis--])
    offset += index % tensor->sizes[axis] * tensor->strides[axis];
  return (double *)tensor->data + offset;
}

/* The outputs' sum. It leaves that as the upstream gradient. */
static double objective(fixture *f) {
  CHECK(run(f, gpuloss_forward) == GPULOSS_OK);
  double sum = 0;
  for (int64_t i = 0; i < count_of(&f->call.output); i++) {
    sum += *element(&f->call.output, i);
    *element(&f->call.output, i) = 1;
  }
  return sum;
}

static void test_slopes(const char *loss, settings with, bool concatenated, bool steps) {
  TRYING("%s, reduction %d, layout %d, step %d", loss, with.reduction, with.order, steps);
  batch b;
  set_up_batch(&b, loss, with, concatenated);
  fixture *f = &b.f;
  f->call.flags = steps ? GPULOSS_SCALED_LATER : 0;
  objective(f);
  const int64_t numbers =
      is(f, "ctc") ? (2 * (int64_t)SEQUENCES + count_of(&f->inputs[TARGETS])) * 2 * FRAMES
                   : (int64_t)4 * SEQUENCES * FRAMES * (LABELS + 1);
  CHECK(f->call.saved_bytes == (size_t)numbers * sizeof(double));
  if (!steps) CHECK(run(f, gpuloss_backward) == GPULOSS_OK);
  free(f->call.saved);
  f->call.saved = NULL;
  f->call.flags = 0;
  for (int input = 0; input < f->call.input_count; input++) {
    for (int64_t i = 0; i < count_of(&f->gradients[input]); i++) {
      double *x = element(&f->inputs[input], i);
      const double value = *x, step = 1e-6;
      *x = value + step;
      const double above = objective(f);
      *x = value - step;
      const double slope = (above - objective(f)) / (2 * step);
      *x = value;
      CHECK(fabs(slope - *element(&f->gradients[input], i)) < 1e-7);
    }
  }
  tear_down_batch(&b);
}

#define REFUSED(loss, change, status, cause)                                        \
  do {                                                                              \
    TRYING("%s", #change);                                                          \
    batch b;                                                                        \
    set_up_batch(&b, loss, (settings){.reduction = GPULOSS_MEAN}, false);           \
    fixture *f = &b.f;                                                              \
    const double before = *(double *)f->call.output.data;                           \
    (change);                                                                       \
    CHECK(run(f, gpuloss_forward) == (status) && strstr(f->report.message, cause)); \
    CHECK(*(double *)f->call.output.data == before);                                \
    tear_down_batch(&b);                                                            \
  } while (0)

static void test_refusals(void) {
  static const double two = 2;
  const gpuloss_status invalid = GPULOSS_INVALID_ARGUMENT;
  REFUSED("ctc", f->call.input_count = 3, invalid, "takes 4 inputs");
  REFUSED("ctc", f->inputs[LOGITS].ndim = 2, invalid, "log_probs has 2 axes where 3");
  REFUSED("ctc", f->inputs[LOGITS].dtype = GPULOSS_INT32, invalid, "log_probs must be floating");
  REFUSED("ctc", f->inputs[TARGETS].dtype = GPULOSS_FLOAT16, invalid, "must hold integers");
  REFUSED("ctc", b.stored[3].sizes[0] = 2, invalid, "input_lengths has size 2");
  REFUSED("ctc", b.stored[0].sizes[0] = GPULOSS_MAX_SIDE + 1, GPULOSS_UNSUPPORTED, "limit of 2^28");
  REFUSED("ctc", f->parameters[0] = CLASSES, invalid, "blank is 4, but there are 4 classes");
  REFUSED("ctc", f->parameters[0] = -1, invalid, "blank must be");
  REFUSED("ctc", f->call.mask = f->inputs[TARGETS], invalid, "mask has 2 axes");
  REFUSED("ctc", f->call.host_expected = &two, invalid, "only with GPULOSS_SCALED_LATER");
  REFUSED("ctc",
          (f->gradients[TARGETS] = f->gradients[LOGITS], f->call.flags = GPULOSS_SCALED_LATER),
          invalid, "no gradient");
  REFUSED("ctc", f->parameters[0] = 3, GPULOSS_BAD_DATA, "is the blank: 3, in sequence 1");
  REFUSED("rnnt", f->inputs[TARGETS].ndim = 1, invalid, "targets has 1 axes");
  REFUSED("rnnt", b.stored[0].sizes[2] = 0, invalid, "predictions is empty");
  REFUSED("rnnt", b.stored[0].sizes[2] = LABELS, GPULOSS_BAD_DATA, "past its tensor: 2");
  REFUSED("linear_rnnt", f->call.multiply = NULL, invalid, "needs multiply");
  REFUSED("linear_rnnt", b.stored[2].sizes[2] = 2, invalid, "predicted has size 2 on axis 2");
  REFUSED("linear_rnnt", f->inputs[BIAS].dtype = GPULOSS_FLOAT32, invalid, "the bias has dtype");
  REFUSED("linear_rnnt", (b.stored[5].strides[1] = -1, f->call.flags = GPULOSS_SCALED_LATER),
          invalid, "must be contiguous");
  batch unreduced;
  set_up_batch(&unreduced, "linear_rnnt", (settings){.reduction = GPULOSS_NONE}, false);
  unreduced.f.call.flags = GPULOSS_SCALED_LATER;
  CHECK(run(&unreduced.f, gpuloss_forward) == invalid &&
        strstr(unreduced.f.report.message, "does not factor out"));
  tear_down_batch(&unreduced);
}

static void test_a_zero_upstream_gradient_may_cancel_nan(void) {
  for (int cancels = 0; cancels < 2; cancels++) {
    double gradient = (double)NAN, upstream = 0;
    const gpuloss_tensor own = {.data = &gradient, .dtype = GPULOSS_FLOAT64};
    const gpuloss_scaling scaling = {.struct_size = sizeof scaling,
                                     .gradient = own,
                                     .result = own,
                                     .upstream = {.data = &upstream, .dtype = GPULOSS_FLOAT64},
                                     .zero_cancels = cancels};
    CHECK(gpuloss_scale(&scaling, NULL) == GPULOSS_OK && (gradient == 0) == cancels);
  }
}

int main(void) {
  static const char *const losses[] = {"linear_rnnt", "rnnt", "ctc", "ctc"};
  for (int choice = 0; choice < COUNT(losses) * 3 * LAYOUTS * 4; choice++) {
    int rest = choice;
    const int loss = next_digit(&rest, COUNT(losses));
    settings with = {.reduction = next_digit(&rest, 3)};
    with.order = (layout)next_digit(&rest, LAYOUTS);
    with.masked = next_digit(&rest, 2);
    if (!(rest && loss == 0 && with.reduction == GPULOSS_NONE))
      test_slopes(losses[loss], with, loss == 3, rest);
  }
  test_refusals();
  test_a_zero_upstream_gradient_may_cancel_nan();
  return failures != 0;
}
