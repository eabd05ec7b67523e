/* Every loss on the host, over dtypes, layouts and sizes: all outputs are written, nothing else is
 * touched, and in float64 the gradients are the slopes of the loss. */
#include "fixture.h"

static bool is_finite(const gpuloss_tensor *tensor) {
  bool finite = true;
  for (int64_t i = 0; tensor->dtype != GPULOSS_ABSENT && i < length_of(tensor); i++)
    finite &= isfinite(get(tensor, i)) != 0;
  return finite;
}

/* Of several outputs per term, only the first gets an upstream gradient. */
static int64_t differentiated(const fixture *f) {
  return length_of(&f->call.output) / gpuloss_find_loss(f->call.loss)->outputs;
}

static double loss_with(fixture *f, const gpuloss_tensor *input, int64_t index, double value) {
  set(input, index, value);
  CHECK(run(f, gpuloss_forward) == GPULOSS_OK);
  double sum = 0;
  for (int64_t i = 0; i < differentiated(f); i++) sum += get(&f->call.output, i);
  return sum;
}

static void check_slope(fixture *f, const gpuloss_tensor *input, const gpuloss_tensor *gradient) {
  if (gradient->dtype != GPULOSS_FLOAT64 || length_of(input) == 0 || f->with.rows == 0) return;
  const int64_t index = length_of(input) / 2;
  const double value = get(input, index), step = 1e-6;
  const double rise =
      loss_with(f, input, index, value + step) - loss_with(f, input, index, value - step);
  set(input, index, value);
  CHECK(fabs(rise / (2 * step) - get(gradient, index)) < 1e-6 * (1 + fabs(get(gradient, index))));
}

/* Forward's own gradients, once scaled, are what backward has written. */
static void check_scaling_later(fixture *f, const gpuloss_loss_info *info) {
  const bool factors_out =
      info->outputs == 1 && (info->engine != GPULOSS_STRIPS || f->with.reduction != GPULOSS_NONE);
  if (f->with.dtype != GPULOSS_FLOAT64) return;
  const gpuloss_tensor backwards = f->gradients[0];
  f->gradients[0] =
      blank(f, GPULOSS_FLOAT64, f->with.order, 2, backwards.sizes[0], backwards.sizes[1]);
  f->call.flags = GPULOSS_SCALED_LATER;
  const gpuloss_status status = run(f, gpuloss_forward);
  CHECK(status == (factors_out && !f->with.headed ? GPULOSS_OK : GPULOSS_INVALID_ARGUMENT));
  if (status == GPULOSS_OK) {
    const int axes = f->with.reduction == GPULOSS_NONE ? 2 : 0;
    const gpuloss_scaling scaling = {.struct_size = sizeof scaling,
                                     .gradient = f->gradients[0],
                                     .result = f->gradients[0],
                                     .upstream = filled(f, axes, f->with.rows, 1, 0)};
    CHECK(gpuloss_scale(&scaling, NULL) == GPULOSS_OK);
    for (int64_t i = 0; i < length_of(&backwards); i++) {
      const double want = get(&backwards, i) * get(&scaling.upstream, i / f->with.columns);
      CHECK(fabs(get(f->gradients, i) - want) <= 1e-14 * fabs(want));
    }
  }
  f->gradients[0] = backwards;
  f->call.flags = 0;
}

static void test_a_step(const gpuloss_loss_info *info, settings with) {
  TRYING("%s %dx%d, dtype %d, reduction %d, layout %d, mask %d, head %d", info->name,
         (int)with.rows, (int)with.columns, with.dtype, with.reduction, with.order, with.masked,
         with.headed);
  fixture f;
  set_up(&f, info, with);
  CHECK(run(&f, gpuloss_forward) == GPULOSS_OK);
  CHECK(is_finite(&f.call.output) || (with.rows == 0 && with.reduction == GPULOSS_MEAN));
  for (int i = 0; i < info->statistics; i++) CHECK(is_finite(&f.statistics[i]));
  for (int64_t i = 0; i < length_of(&f.call.output); i++)
    set(&f.call.output, i, i < differentiated(&f));
  CHECK(run(&f, gpuloss_backward) == GPULOSS_OK);
  for (int i = 0; i < info->input_count; i++) CHECK(is_finite(&f.gradients[i]));
  CHECK(is_finite(&f.head.weight_gradient) && is_finite(&f.head.bias_gradient));
  check_scaling_later(&f, info);
  /* A shard's gradients leave out its largest logit on purpose. */
  if (!is(&f, "shard_sums")) {
    for (int i = 0; i < info->input_count; i++) check_slope(&f, &f.inputs[i], &f.gradients[i]);
    check_slope(&f, &f.head.weight, &f.head.weight_gradient);
    check_slope(&f, &f.head.bias, &f.head.bias_gradient);
  }
  tear_down(&f);
}

int main(void) {
  static const int64_t shapes[][2] = {{0, 3}, {1, 1}, {4, 8}, {9, 7}};
  size_t index = 0;
  for (const gpuloss_loss_info *info; (info = gpuloss_loss_at(index)) != NULL; index++) {
    CHECK(gpuloss_find_loss(info->name) == info);
    if (info->engine >= GPULOSS_OVERLAPS) continue; /* see overlaps.c and lattices.c */
    const int head_choices = 1 + info->takes_heads;
    for (int choice = 0; choice < COUNT(shapes) * 4 * 3 * LAYOUTS * 2 * head_choices; choice++) {
      int rest = choice;
      const int64_t *shape = shapes[next_digit(&rest, COUNT(shapes))];
      settings with = {shape[0], shape[1], .dtype = GPULOSS_FLOAT16 + next_digit(&rest, 4)};
      with.reduction = next_digit(&rest, 3);
      with.order = (layout)next_digit(&rest, LAYOUTS);
      with.masked = next_digit(&rest, 2);
      with.headed = rest;
      test_a_step(info, with);
    }
  }
  CHECK(index > 30);
  return failures != 0;
}
