/* A head's slopes from forward and its own transform give what a plain backward pass does, and its
 * chosen logits are the products. */
#include "fixture.h"

enum { ROWS = 600, CLASSES = 5 };

static void set_up_head(fixture *f, const char *loss, int dtype) {
  TRYING("%s, dtype %d", loss, dtype);
  set_up(f, gpuloss_find_loss(loss),
         (settings){ROWS, CLASSES, dtype, GPULOSS_NONE, .masked = true, .headed = true});
}

static void set_upstream(fixture *f) {
  for (int64_t i = 0; i < length_of(&f->call.output); i++)
    set(&f->call.output, i, i < ROWS ? (double)(i % 3 + 1) : 0);
}

/* Returns the gradient, and leaves a blank one in its place. */
static gpuloss_tensor taken(fixture *f, gpuloss_tensor *gradient) {
  const gpuloss_tensor found = *gradient;
  *gradient = blank(f, found.dtype, ROW_MAJOR, 2, found.sizes[0], found.sizes[1]);
  return found;
}

static bool are_close(const gpuloss_tensor *got, const gpuloss_tensor *want) {
  double squares = 0, errors = 0;
  for (int64_t i = 0; i < length_of(want); i++) {
    squares += pow(get(want, i), 2);
    errors += pow(get(got, i) - get(want, i), 2);
  }
  return squares > 0 && sqrt(errors / squares) < (want->dtype < GPULOSS_FLOAT32 ? 5e-2 : 1e-5);
}

static void test_saved_slopes(const char *loss, int dtype, int64_t fitting) {
  fixture f;
  set_up_head(&f, loss, dtype);
  set_upstream(&f);
  CHECK(run(&f, gpuloss_backward) == GPULOSS_OK);
  const gpuloss_tensor of_input = taken(&f, f.gradients),
                       of_weight = taken(&f, &f.head.weight_gradient);
  grow(&f.call.saved, &f.call.saved_bytes, (size_t)(fitting * (64 * gl_dtype_bytes(dtype) + 8)));
  f.call.flags = GPULOSS_SAVES_SLOPES;
  CHECK(run(&f, gpuloss_forward) == GPULOSS_OK);
  set_upstream(&f);
  CHECK(run(&f, gpuloss_backward) == GPULOSS_OK);
  CHECK(are_close(f.gradients, &of_input) && are_close(&f.head.weight_gradient, &of_weight));
  f.gradients[0].data = (char *)f.gradients[0].data + 8;
  CHECK(run(&f, gpuloss_backward) == GPULOSS_INVALID_ARGUMENT);
  tear_down(&f);
}

static void test_an_inputs_gradient_in_forward(const char *loss, int dtype) {
  fixture f;
  set_up_head(&f, loss, dtype);
  for (int64_t i = 0; i < length_of(&f.call.output); i++) set(&f.call.output, i, i < ROWS);
  CHECK(run(&f, gpuloss_backward) == GPULOSS_OK);
  const gpuloss_tensor want = taken(&f, f.gradients);
  f.head.weight_gradient = f.head.bias_gradient = (gpuloss_tensor){0};
  f.call.flags = GPULOSS_SCALED_LATER;
  CHECK(run(&f, gpuloss_forward) == GPULOSS_OK && are_close(f.gradients, &want));
  tear_down(&f);
}

static void test_a_heads_transform(int dtype) {
  fixture f;
  set_up_head(&f, "cross_entropy", dtype);
  set_upstream(&f);
  CHECK(run(&f, gpuloss_backward) == GPULOSS_OK);
  const gpuloss_tensor want = taken(&f, f.gradients);
  f.head.logit_scale = f.parameters[3], f.head.softcap = f.parameters[4];
  f.parameters[3] = 1, f.parameters[4] = 0;
  CHECK(run(&f, gpuloss_backward) == GPULOSS_OK && are_close(f.gradients, &want));
  tear_down(&f);
}

static void test_chosen_logits(int dtype) {
  fixture f;
  set_up_head(&f, "token_stats", dtype);
  f.head.ids = filled(&f, 2, ROWS, 7, CLASSES);
  f.head.picked = blank(&f, f.call.output.dtype, COLUMN_MAJOR, 2, ROWS, 7);
  CHECK(run(&f, gpuloss_forward) == GPULOSS_OK);
  for (int64_t i = 0; i < length_of(&f.head.ids); i++) {
    const int64_t row = i / 7, id = i % CLASSES;
    double logit = get(&f.head.bias, id);
    for (int k = 0; k < DEPTH; k++)
      logit += get(f.inputs, row * DEPTH + k) * get(&f.head.weight, id * DEPTH + k);
    CHECK(fabs(get(&f.head.picked, i) - logit * get(&f.call.mask, row)) < 1e-6);
  }
  set(&f.head.ids, 7, CLASSES);
  CHECK(run(&f, gpuloss_forward) == GPULOSS_BAD_DATA && strstr(f.report.message, "ids"));
  tear_down(&f);
}

#define REFUSED(loss, dtype, change, cause)                      \
  do {                                                           \
    fixture f;                                                   \
    set_up_head(&f, loss, dtype);                                \
    (change);                                                    \
    CHECK(run(&f, gpuloss_forward) == GPULOSS_INVALID_ARGUMENT); \
    CHECK(strstr(f.report.message, cause) != NULL);              \
    tear_down(&f);                                               \
  } while (0)

static void test_refusals(void) {
  const int single = GPULOSS_FLOAT32;
  REFUSED("cross_entropy", single, f.call.flags = GPULOSS_SCALED_LATER, "does not factor out");
  REFUSED("cross_entropy", single, f.head.softcap = -1, "softcap must be");
  REFUSED("chi_square", GPULOSS_FLOAT16, f.call.flags = GPULOSS_SAVES_SLOPES, "nothing bounds");
  REFUSED("cross_entropy", single, (f.call.flags = GPULOSS_SAVES_SLOPES, f.call.head_count = 0),
          "needs a head");
  REFUSED("token_stats", single, f.head.statistics = f.call.output, "has no statistics");
  REFUSED("cross_entropy", single, f.head.statistics = f.call.output, "statistics has 1 axes");
  REFUSED("token_stats", single, f.head.ids = f.inputs[0], "ids must be int64");
}

int main(void) {
  static const char *const losses[] = {"cross_entropy", "token_stats"};
  static const int64_t budgets[] = {0, 300, ROWS};
  for (int dtype = GPULOSS_FLOAT16; dtype <= GPULOSS_FLOAT64; dtype++) {
    for (int i = 0; i < COUNT(losses); i++) {
      for (int j = 0; j < COUNT(budgets); j++) test_saved_slopes(losses[i], dtype, budgets[j]);
      test_an_inputs_gradient_in_forward(losses[i], dtype);
    }
    test_a_heads_transform(dtype);
    test_chosen_logits(dtype);
  }
  test_refusals();
  return failures != 0;
}
