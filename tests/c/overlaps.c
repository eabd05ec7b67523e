/* The overlap losses, whose inputs have three axes: their gradients, refusals and launches. */
#include "core/overlaps/overlaps.h"

#include "fixture.h"

enum { ACTIVATION = 0, SMOOTH = 7 };

typedef struct map {
  int64_t sizes[3], strides[3], count;
  char *memory;
} map;

typedef struct maps {
  fixture f; /* for its call and its buffers */
  map stored[6];
  int count;
  double parameters[GL_MAX_DECLARED_PARAMETERS];
} maps;

/* COLUMN_MAJOR has the classes last in memory. Numbers lie between 0.1 and 0.9. */
static gpuloss_tensor new_map(maps *m, int dtype, layout order, int ndim, const int64_t *sizes) {
  map *own = &m->stored[m->count++];
  own->count = 1;
  for (int i = ndim - 1; i >= 0; i--) {
    const int axis = order == COLUMN_MAJOR && ndim == 3 && i > 0 ? 3 - i : i;
    own->sizes[axis] = sizes[axis];
    own->strides[axis] = order == REVERSED ? -own->count : own->count;
    own->count *= sizes[axis];
  }
  const int64_t bytes = gl_dtype_bytes(dtype), held = m->f.with.unbacked ? 1 : own->count;
  own->memory = poisoned((size_t)(held * bytes));
  for (int64_t i = 0; i < held; i++) {
    if (dtype == GPULOSS_UINT8) {
      own->memory[i] = (char)(i % 3 > 0);
    } else {
      gl_store(own->memory, dtype, i, 0.5 + 0.4 * sin((double)(i * i + 1) * m->count));
    }
  }
  char *data = own->memory + (order == REVERSED && held > 0 ? (held - 1) * bytes : 0);
  return (gpuloss_tensor){data, own->sizes, own->strides, ndim, dtype};
}

static void set_up_maps(maps *m, const char *loss, settings with, int64_t pixels, bool dense) {
  const gpuloss_loss_info *info = gpuloss_find_loss(loss);
  *m = (maps){.f.with = with, .parameters = {0, -100, 0, 0, 0, 1, 0, 0.1, 0.2, 0.3, 0.8}};
  fixture *f = &m->f;
  const int64_t shape[] = {with.rows, with.columns, pixels}, of_pixels[] = {with.rows, pixels},
                sums[] = {info->outputs, with.rows, with.columns};
  f->inputs[0] = new_map(m, with.dtype, with.order, 3, shape);
  f->gradients[0] = new_map(m, with.dtype, with.order, 3, shape);
  f->inputs[1] = dense ? new_map(m, with.dtype, ROW_MAJOR, 3, shape)
                       : new_map(m, GPULOSS_UINT8, with.order, 2, of_pixels);
  if (dense) f->gradients[1] = new_map(m, with.dtype, with.order, 3, shape);
  const int axes = info->outputs > 1 ? 3 : with.reduction == GPULOSS_NONE ? 2 : 0;
  f->call = (gpuloss_call){.struct_size = sizeof f->call,
                           .loss = loss,
                           .inputs = f->inputs,
                           .gradients = f->gradients,
                           .parameters = m->parameters,
                           .input_count = 2,
                           .parameter_count = info->parameter_count,
                           .reduction = info->outputs > 1 ? GPULOSS_NONE : with.reduction,
                           .output = new_map(m, gl_real_dtype(with.dtype == GPULOSS_FLOAT64),
                                             with.order, axes, sums + 3 - axes),
                           .saved = poisoned(0)};
  if (with.masked) f->call.mask = new_map(m, GPULOSS_UINT8, with.order, 1, &pixels);
}

static void tear_down_maps(maps *m) {
  for (int i = 0; i < m->count; i++) free(m->stored[i].memory);
  tear_down(&m->f);
}

static double *element(const gpuloss_tensor *tensor, int64_t index) {
  int64_t offset = 0;
  for (int axis = tensor->ndim - 1; axis >= 0; index /= tensor->sizes[axis--])
    offset += index % tensor->sizes[axis] * tensor->strides[axis];
  return (double *)tensor->data + offset;
}

/* The outputs' sum, but for the last of five, which is a count. It leaves that as the upstream. */
static double objective(fixture *f) {
  const gpuloss_tensor *output = &f->call.output;
  const int64_t count = gl_element_count(output->sizes, output->ndim);
  const int64_t counted = output->ndim == 3 && output->sizes[0] == 5 ? count / 5 * 4 : count;
  CHECK(run(f, gpuloss_forward) == GPULOSS_OK);
  double sum = 0;
  for (int64_t i = 0; i < count; i++) {
    sum += i < counted ? *element(output, i) : 0;
    *element(output, i) = i < counted;
  }
  return sum;
}

static void test_slopes(const char *loss, settings with, bool dense, int activation) {
  TRYING("%s, reduction %d, layout %d, dense %d", loss, with.reduction, with.order, dense);
  maps m;
  set_up_maps(&m, loss, with, 5, dense);
  m.parameters[ACTIVATION] = activation;
  fixture *f = &m.f;
  objective(f);
  CHECK(run(f, gpuloss_backward) == GPULOSS_OK);
  for (int64_t i = 0; i < m.stored[0].count * (1 + dense); i++) {
    const int input = (int)(i / m.stored[0].count);
    double *x = element(&f->inputs[input], i % m.stored[0].count);
    const double value = *x, step = 1e-6;
    *x = value + step;
    const double above = objective(f);
    *x = value - step;
    const double slope = (above - objective(f)) / (2 * step);
    *x = value;
    CHECK(fabs(slope - *element(&f->gradients[input], i % m.stored[0].count)) < 1e-6);
  }
  tear_down_maps(&m);
}

#define REFUSED(change, status, cause)                                                   \
  do {                                                                                   \
    TRYING("%s", #change);                                                               \
    maps m;                                                                              \
    set_up_maps(&m, "dice_cross_entropy",                                                \
                (settings){2, 3, GPULOSS_FLOAT32, .reduction = GPULOSS_MEAN}, 5, false); \
    fixture *f = &m.f;                                                                   \
    const float before = *(float *)f->call.output.data;                                  \
    (change);                                                                            \
    CHECK(run(f, gpuloss_forward) == (status) && strstr(f->report.message, cause));      \
    CHECK(*(float *)f->call.output.data == before);                                      \
    tear_down_maps(&m);                                                                  \
  } while (0)

static void test_refusals(void) {
  static const double two = 2;
  const gpuloss_status invalid = GPULOSS_INVALID_ARGUMENT;
  REFUSED(f->inputs[0].ndim = 1, invalid, "no classes");
  REFUSED(f->inputs[0].dtype = GPULOSS_INT32, invalid, "input must be floating");
  REFUSED(f->inputs[1].ndim = 1, invalid, "target has 1 axes");
  REFUSED(m.stored[2].sizes[1] = 4, invalid, "target has size 4 on axis 1");
  REFUSED(m.stored[0].sizes[1] = 1, invalid, "a softmax needs 2");
  REFUSED(m.stored[0].sizes[1] = 513, GPULOSS_UNSUPPORTED, "limit of 512");
  REFUSED((f->inputs[2] = f->inputs[1], f->call.input_count = 3), invalid, "the class weight");
  REFUSED(f->call.mask = f->inputs[0], invalid, "mask has 3 axes");
  REFUSED(m.parameters[ACTIVATION] = 2, invalid, "needs an activation");
  REFUSED(m.parameters[SMOOTH] = -1, invalid, "smooth must be at least 0");
  REFUSED(f->call.reduction = GPULOSS_NONE, invalid, "must be reduced");
  REFUSED(f->call.host_divisor = &two, invalid, "no divisor");
  REFUSED(f->call.host_expected = &two, invalid, "only with GPULOSS_SCALED_LATER");
  REFUSED((f->gradients[1] = f->gradients[0], f->call.flags = GPULOSS_SCALED_LATER), invalid,
          "no gradient");
  REFUSED(m.stored[2].memory[9] = 3, GPULOSS_BAD_DATA, "Target 3 is out of bounds for 3");
}

static int shared_bytes;

/* Whatever a sheet's phase, its elements and packets stay within the map's own part. */
static uint32_t check_lines(const gl_overlaps *overlaps, const gl_map *own, uint32_t start) {
  const gl_map_lines *lines = &own->lines;
  const uint32_t pixels = overlaps->launch.sheet_pixels, bytes = (uint32_t)own->bytes;
  uint32_t end = lines->offset + GL_PACKET_BYTES + (pixels - 1) * lines->pixel_step +
                 (uint32_t)(own->classes - 1) * lines->class_step;
  CHECK(lines->offset >= start && lines->offset % GL_PACKET_BYTES == 0);
  CHECK(lines->pixel_step % bytes == 0 && lines->class_step % bytes == 0);
  if (lines->packets == 0) return end;
  const uint32_t count = lines->count + pixels * lines->count_per_pixel;
  CHECK(count * (lines->length + pixels * lines->length_per_pixel) ==
        pixels * bytes * (uint32_t)own->classes);
  CHECK((lines->pitch - lines->stride) % GL_PACKET_BYTES == 0);
  CHECK(lines->packets * GL_PACKET_BYTES <= lines->pitch);
  CHECK(lines->packets <= 1U << lines->across_log2 || lines->across_log2 == GL_BLOCK_LOG2);
  return end;
}

static gpuloss_status check_launch(gl_overlaps *overlaps, const gl_plan *totals, bool backward) {
  const gl_overlap_launch *launch = &overlaps->launch;
  gl_launch_overlaps(overlaps, totals->wide, backward, 132, shared_bytes);
  CHECK(launch->slots << launch->team_log2 >= overlaps->classes && launch->team_log2 <= 5);
#define IF_FEWER(count)                             \
  CHECK(totals->wide || (count) >= launch->slots || \
        (count) << launch->team_log2 < overlaps->classes);
  GL_OVERLAP_SLOTS(IF_FEWER)
  CHECK(1 << launch->team_log2 <= overlaps->classes);
  CHECK(launch->shared_bytes <= launch->most_shared_bytes);
  CHECK(launch->parts >= 1 && (launch->parts <= launch->sheets || overlaps->pixels == 0));
  const int64_t at_once =
      (totals->wide ? 1 : GL_OVERLAP_PIXELS(launch->slots)) * GL_BLOCK >> launch->team_log2;
  const int64_t turns = (launch->sheet_pixels + at_once - 1) / at_once;
  CHECK(backward || launch->sheets <= 64 / turns * launch->parts);
  CHECK(GL_OVERLAP_PIXELS(launch->slots) == 1 || launch->team_log2 == 0);
  uint32_t end = 0;
  for (int i = backward ? GL_MAPS - 1 : GL_MASK; i >= 0; i--) {
    if (overlaps->maps[i].dtype != GPULOSS_ABSENT)
      end = check_lines(overlaps, &overlaps->maps[i], end);
  }
  CHECK(end + launch->stage_bytes <= launch->shared_bytes);
  return GPULOSS_OK;
}

static gpuloss_status check_first(gl_overlaps *overlaps, gl_plan *totals,
                                  const gl_context *unused) {
  (void)unused;
  return check_launch(overlaps, totals, false);
}

static gpuloss_status check_second(gl_overlaps *overlaps, gl_plan *totals,
                                   const gl_context *unused) {
  (void)unused;
  return check_launch(overlaps, totals, true);
}

static void test_launches(settings with, int64_t pixels, bool dense) {
  TRYING("%lldx%lldx%lld, dtype %d, layout %d, dense %d, in %d bytes", (long long)with.rows,
         (long long)with.columns, (long long)pixels, with.dtype, with.order, dense, shared_bytes);
  static const gl_overlap_steps steps = {check_first, check_second};
  static const gl_backend backend = {.overlaps = &steps};
  maps m;
  set_up_maps(&m, "dice", with, pixels, dense);
  m.parameters[ACTIVATION] = 1;
  m.f.call.flags = GPULOSS_SCALED_LATER;
  m.f.call.saved_bytes = SIZE_MAX;
  gl_job job = {.call = &m.f.call, .report = &m.f.report, .backend = &backend};
  CHECK(gl_check_options(&job) == GPULOSS_OK && gl_validate(&job) == GPULOSS_OK &&
        gl_run_overlaps(&job) == GPULOSS_OK);
  tear_down_maps(&m);
}

int main(void) {
  const gpuloss_loss_info *info;
  for (size_t index = 0; (info = gpuloss_loss_at(index)) != NULL; index++) {
    for (int choice = 0; info->engine == GPULOSS_OVERLAPS && choice < 3 * LAYOUTS * 8; choice++) {
      int rest = choice;
      settings with = {2, 3, GPULOSS_FLOAT64, .reduction = next_digit(&rest, 3)};
      with.order = (layout)next_digit(&rest, LAYOUTS);
      with.masked = next_digit(&rest, 2);
      if (with.reduction != GPULOSS_NONE || strcmp(info->name, "dice_cross_entropy") != 0)
        test_slopes(info->name, with, rest % 2, rest / 2);
    }
  }
  test_refusals();
  static const int64_t images[] = {1, 7, 5000},
                       pixels[] = {0, 1, 33, 4096, 1000003, INT64_C(1) << 31};
  for (int choice = 0; choice < GPULOSS_MAX_OVERLAP_CLASSES * 3 * 6 * 3 * 2 * 2 * 2; choice++) {
    int rest = choice;
    settings with = {images[next_digit(&rest, 3)], .reduction = GPULOSS_MEAN, .masked = true,
                     .unbacked = true};
    with.dtype = GPULOSS_BFLOAT16 + next_digit(&rest, 3);
    with.order = (layout)next_digit(&rest, 2);
    shared_bytes = (next_digit(&rest, 2) ? 228 : 64) * 1024;
    const int64_t count = pixels[next_digit(&rest, 6)];
    with.columns = 1 + rest / 2;
    test_launches(with, count, rest % 2);
  }
  return failures != 0;
}
