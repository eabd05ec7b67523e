/* One thing is wrong with a good call of each loss. It gets a status and a cause, and writes
 * nothing. */
#include "fixture.h"

static const gpuloss_loss_info *info;
static entry pass;
static bool headed;

static uint64_t hash_of_tensors(const fixture *f) {
  uint64_t hash = 0;
  for (const storage *own = f->stored; own < f->stored + f->count; own++) {
    for (size_t i = 0; i < own->bytes; i++) hash = hash * 1099511628211U + (uint8_t)own->memory[i];
  }
  return hash;
}

static bool is_poison(const uint8_t *memory, size_t bytes) {
  return bytes == 0 || (*memory == POISON && memcmp(memory, memory + 1, bytes - 1) == 0);
}

/* Unreduced, so that both passes ask for workspace. Afterwards all that they wrote is poison. */
static void prepare(fixture *f) {
  set_up(f, info,
         (settings){5, 4, GPULOSS_FLOAT32, GPULOSS_NONE, .masked = true, .headed = headed});
  CHECK(run(f, gpuloss_forward) == GPULOSS_OK && run(f, gpuloss_backward) == GPULOSS_OK);
  for (int64_t i = 0; i < length_of(&f->call.output); i++) set(&f->call.output, i, NAN);
  for (int64_t i = 0; i < length_of(f->gradients); i++) set(f->gradients, i, NAN);
  if (f->call.workspace) memset(f->call.workspace, POISON, f->call.workspace_bytes);
  memset(f->call.saved, POISON, f->call.saved_bytes);
}

static void expect(fixture *f, gpuloss_call good, gpuloss_status status, const char *cause) {
  const uint64_t before = hash_of_tensors(f);
  CHECK(pass(&f->call, NULL) == status);
  CHECK(pass(&f->call, &f->report) == status && strstr(f->report.message, cause));
  CHECK(hash_of_tensors(f) == before);
  CHECK(is_poison(good.saved, good.saved_bytes) && is_poison(good.workspace, good.workspace_bytes));
  f->call = good;
}

#define REFUSED_IF(applies, change, status, cause)                                                 \
  do {                                                                                             \
    TRYING("%s, head %d, backward %d: %s", info->name, headed, pass == gpuloss_backward, #change); \
    fixture f;                                                                                     \
    prepare(&f);                                                                                   \
    const gpuloss_call good = f.call;                                                              \
    if (applies) {                                                                                 \
      (change);                                                                                    \
      expect(&f, good, status, cause);                                                             \
    }                                                                                              \
    tear_down(&f);                                                                                 \
  } while (0)
#define INVALID_IF(applies, change, cause) \
  REFUSED_IF(applies, change, GPULOSS_INVALID_ARGUMENT, cause)
#define INVALID(change, cause) INVALID_IF(true, change, cause)

static void test_null_pointers(void) {
  INVALID(f.call.loss = NULL, "unknown loss");
  INVALID(f.call.inputs = NULL, "inputs");
  INVALID(f.inputs[0].data = NULL, "no data");
  INVALID(f.inputs[1].sizes = NULL, "lacks sizes");
  INVALID(f.inputs[1].strides = NULL, "lacks sizes");
  INVALID(f.call.output.data = NULL, "output has no data");
  INVALID(f.call.mask.data = NULL, "mask has no data");
  INVALID_IF(info->parameter_count > 0, f.call.parameters = NULL, "parameters");
  INVALID_IF(pass == gpuloss_backward, f.call.gradients = NULL, "gradients is NULL");
  INVALID_IF(pass == gpuloss_backward, f.gradients[0].data = NULL, "no data");
  INVALID_IF(headed || info->engine == GPULOSS_STRIPS, f.call.multiply = NULL, "multiply");
  INVALID_IF(headed, f.call.heads = NULL, "head is NULL");
  INVALID_IF(headed, f.head.weight.data = NULL, "weight has no data");
}

static void test_short_buffers(void) {
  const gpuloss_status status = GPULOSS_SHORT_BUFFER;
  REFUSED_IF(good.saved_bytes > 0, f.call.saved_bytes--, status, "saved needs");
  REFUSED_IF(good.workspace, f.call.workspace = NULL, status, "workspace needs");
  REFUSED_IF(good.workspace, f.call.workspace_bytes = 64, status, "workspace needs");
  REFUSED_IF(good.workspace && pass == gpuloss_backward, f.call.workspace_bytes--, status, "needs");
  INVALID_IF(good.workspace, f.call.workspace = (char *)good.workspace + 8, "aligned");
}

static void test_unknown_enums(void) {
  INVALID(f.call.loss = "nothing", "unknown loss \"nothing\"");
  INVALID(f.call.device = 2, "unknown device 2");
  INVALID(f.call.reduction = 3, "unknown reduction 3");
  INVALID(f.call.reduction = -1, "unknown reduction -1");
  REFUSED_IF(true, f.call.flags = 1U << 31, GPULOSS_UNSUPPORTED, "unknown flags");
  INVALID(f.inputs[0].dtype = 10, "unknown dtype 10");
  INVALID(f.inputs[1].dtype = -1, "unknown dtype -1");
  INVALID(f.call.mask.dtype = 99, "unknown dtype 99");
  INVALID(f.call.output.dtype = GPULOSS_INT64, "output must be floating");
  INVALID_IF(headed, f.head.dtype = GPULOSS_INT8, "must be floating");
  REFUSED_IF(!gpuloss_has_cuda(), f.call.device = GPULOSS_CUDA, GPULOSS_UNSUPPORTED, "no CUDA");
}

static void test_parameters(void) {
  const bool scaled = info->engine == GPULOSS_ROWWISE && strstr(info->name, "divergence");
  INVALID_IF(scaled, f.parameters[0] = NAN, "scale must be from 2^-64 to 2^64, not nan");
  INVALID_IF(is(&f, "clipped_value"), f.parameters[2] = 3, "distance must be 0, 1 or 2, not 3");
  INVALID_IF(is(&f, "poisson_nll"), f.parameters[1] = 0.5, "full must be 0 or 1");
  INVALID_IF(is(&f, "multi_margin"), f.parameters[0] = 3, "p must be 1 or 2");
  INVALID_IF(is(&f, "ppo_policy"), f.parameters[2] = 1, "dual must be above 1");
  INVALID_IF(is(&f, "js_divergence"), f.parameters[1] = 1, "beta must be between");
  INVALID_IF(is(&f, "cross_entropy"), f.parameters[4] = 1e-40, "softcap must be");
  INVALID_IF(is(&f, "info_nce"), f.parameters[1] = 2, "symmetric must be 0 or 1");
  INVALID_IF(is(&f, "fast_ap"), f.parameters[0] = 2.5, "num_bins must be a positive integer");
  REFUSED_IF(is(&f, "fast_ap"), f.parameters[0] = 1e300, GPULOSS_UNSUPPORTED, "limit of 1024");
}

static void test_counts_and_sizes(void) {
  static const int64_t negative[] = {-5, 4}, past_64_bits[] = {INT64_MAX, 4},
                       past_54_bits[] = {INT64_C(1) << 27, (INT64_C(1) << 27) + 1},
                       far[] = {INT64_MAX / 2, 1}, lowest[] = {INT64_MIN, 1}, still[] = {0, 0},
                       other[] = {6, 4}, narrow[] = {5, 3};
  INVALID(f.call.struct_size = 0, "struct_size 0");
  INVALID(f.call.struct_size = SIZE_MAX - 7, "struct_size");
  INVALID(f.call.input_count = INT32_MAX, "inputs");
  INVALID(f.call.input_count = -1, "inputs");
  INVALID(f.call.parameter_count++, "parameters");
  INVALID(f.call.head_count = 3, "head_count is 3");
  INVALID(f.call.head_count = -1, "head_count is -1");
  INVALID_IF(headed, f.head.struct_size = 0, "struct_size 0");
  INVALID_IF(headed, f.call.strip_rows = INT64_MIN, "strip_rows");
  INVALID_IF(info->engine == GPULOSS_ROWWISE, f.call.dim = INT32_MIN, "dim");
  INVALID_IF(info->statistics == 0, f.call.statistics = f.inputs, "has no statistics");
  INVALID_IF(info->width != 0, f.inputs[0].sizes = f.inputs[1].sizes = narrow, "takes rows of 4");
  INVALID(f.call.output.ndim = 0, "output has 0 axes");
  INVALID_IF(info->engine == GPULOSS_POINTWISE, f.inputs[1].sizes = other, "size 6 on axis 0");
  INVALID(f.inputs[0].ndim = INT32_MAX, "axes");
  INVALID(f.inputs[0].ndim = -1, "axes");
  INVALID(f.inputs[0].sizes = negative, "negative size");
  INVALID(f.inputs[0].sizes = past_64_bits, "2^54");
  INVALID(f.inputs[0].sizes = past_54_bits, "2^54");
  INVALID(f.inputs[0].strides = far, "spans");
  INVALID(f.call.output.strides = lowest, "spans");
  INVALID(f.call.mask.sizes = other, "size 6 on axis 0");
  INVALID(f.inputs[0].data = (char *)f.inputs[0].data + 1, "not aligned");
  INVALID_IF(pass == gpuloss_forward, f.call.output.strides = still, "stride 0");
}

static void test_broadcasting_past_64_bits(void) {
  const int64_t tall[] = {INT64_C(1) << 40, 1}, wide[] = {1, INT64_C(1) << 40}, still[] = {0, 0};
  INVALID_IF(info->engine == GPULOSS_POINTWISE,
             (f.inputs[0].sizes = tall, f.inputs[0].strides = still, f.inputs[1].sizes = wide,
              f.inputs[1].strides = still, f.inputs[2].ndim = f.inputs[3].ndim = 0),
             "broadcast to more than 2^54");
}

int main(void) {
  CHECK(gpuloss_forward(NULL, NULL) == GPULOSS_INVALID_ARGUMENT);
  CHECK(gpuloss_backward(NULL, NULL) == GPULOSS_INVALID_ARGUMENT);
  CHECK(!gpuloss_find_loss(NULL) && !gpuloss_find_loss("") && !gpuloss_loss_at(SIZE_MAX));
  for (size_t index = 0; (info = gpuloss_loss_at(index)) != NULL; index++) {
    if (info->engine >= GPULOSS_OVERLAPS) continue; /* see overlaps.c and lattices.c */
    for (int choice = 0; choice < (info->takes_heads ? 4 : 2); choice++) {
      pass = choice % 2 ? gpuloss_backward : gpuloss_forward;
      headed = choice >= 2;
      test_null_pointers();
      test_short_buffers();
      test_unknown_enums();
      test_parameters();
      test_counts_and_sizes();
      test_broadcasting_past_64_bits();
    }
  }
  return failures != 0;
}
