/* What callers that were compiled against other versions of the header rely on. */
#include "fixture.h"

/* Released layouts, on a 64-bit machine. Later fields go after these. */
#define AT(type, field, offset) _Static_assert(offsetof(type, field) == (offset), #field " moved")
_Static_assert(sizeof(gpuloss_tensor) == 32 && sizeof(gpuloss_report) == 256, "these never grow");
AT(gpuloss_tensor, dtype, 28);
AT(gpuloss_report, message, 16);
AT(gpuloss_head, weight, 16);
AT(gpuloss_head, bias_gradient, 112);
AT(gpuloss_call, inputs, 32);
AT(gpuloss_call, mask, 64);
AT(gpuloss_call, output, 136);
AT(gpuloss_call, saved, 176);
AT(gpuloss_call, expected, 224);
AT(gpuloss_call, heads, 264);
AT(gpuloss_call, statistics, 296);
AT(gpuloss_loss_info, sums_gradients, 40);

/* An array of `count` copies of a struct, as a header with another size for it lays them out. */
static char *resized(const void *current, size_t size, int count) {
  const size_t known = *(const size_t *)current;
  char *array = memset(poisoned(size * (size_t)count), 0, size * (size_t)count);
  for (char *copy = array; copy < array + size * (size_t)count; copy += size) {
    memcpy(copy, current, size < known ? size : known);
    memcpy(copy, &size, sizeof size);
  }
  return array;
}

static void test_a_call_of_another_size(size_t size) {
  fixture f;
  set_up(&f, gpuloss_find_loss("mse"), (settings){3, 4, GPULOSS_FLOAT64, .reduction = GPULOSS_SUM});
  CHECK(run(&f, gpuloss_forward) == GPULOSS_OK);
  const double want = get(&f.call.output, 0);
  set(&f.call.output, 0, NAN);
  char *call = resized(&f.call, size, 1);
  CHECK(gpuloss_forward((gpuloss_call *)call, NULL) == GPULOSS_OK &&
        get(&f.call.output, 0) == want);
  if (size > sizeof f.call) {
    call[size - 1] = 1;
    CHECK(gpuloss_forward((gpuloss_call *)call, &f.report) == GPULOSS_UNSUPPORTED &&
          strstr(f.report.message, "newer gpuloss"));
  }
  free(call);
  tear_down(&f);
}

static void test_heads_of_another_size(size_t size) {
  fixture f;
  set_up(&f, gpuloss_find_loss("kl_divergence"),
         (settings){5, DEPTH, GPULOSS_FLOAT64, GPULOSS_SUM, .headed = true});
  const gpuloss_head heads[] = {f.head, f.head};
  f.call.heads = heads;
  f.call.head_count = 2;
  CHECK(run(&f, gpuloss_forward) == GPULOSS_OK);
  const double want = get(&f.call.output, 0);
  set(&f.call.output, 0, NAN);
  char *others = resized(&f.head, size, 2);
  f.call.heads = (gpuloss_head *)others;
  CHECK(run(&f, gpuloss_forward) == GPULOSS_OK && get(&f.call.output, 0) == want && want > 0);
  free(others);
  tear_down(&f);
}

static void test_status_messages(void) {
  const char *unknown = gpuloss_status_message(-1);
  CHECK(strcmp(gpuloss_status_message(GPULOSS_BAD_DATA + 1), unknown) == 0);
  for (int status = GPULOSS_OK; status <= GPULOSS_BAD_DATA; status++) {
    for (int other = -1; other < status; other++)
      CHECK(strcmp(gpuloss_status_message(status), gpuloss_status_message(other)) != 0);
  }
}

int main(void) {
  CHECK(gpuloss_version() == GPULOSS_VERSION);
  test_status_messages();
  test_a_call_of_another_size(offsetof(gpuloss_call, saved));
  test_a_call_of_another_size(sizeof(gpuloss_call) + 40);
  test_heads_of_another_size(offsetof(gpuloss_head, weight_gradient));
  test_heads_of_another_size(sizeof(gpuloss_head) + 24);
  return failures != 0;
}
