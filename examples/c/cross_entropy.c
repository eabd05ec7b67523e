/* A cross-entropy and its gradient, on the host and, if compiled with -DWITH_CUDA, on a GPU. */
#include <gpuloss.h>
#include <stdio.h>
#include <stdlib.h>
#ifdef WITH_CUDA
#include <cuda_runtime_api.h>
#endif

enum { ROWS = 2, CLASSES = 3 };

/* All that a step touches, so that one copy takes it to the GPU and one brings it back. */
typedef struct batch {
  _Alignas(16) float saved[16];
  float logits[ROWS][CLASSES], gradient[ROWS][CLASSES], loss, upstream;
  int64_t classes[ROWS];
} batch;

static void require(gpuloss_status status, const gpuloss_report *report) {
  if (status == GPULOSS_OK) return;
  (void)fprintf(stderr, "%s: %s\n", gpuloss_status_message(status), report->message);
  exit(EXIT_FAILURE);
}

/* `data` is on `device`. Sizes, strides and parameters are always on the host. */
static void step(batch *data, gpuloss_device device) {
  const int64_t sizes[] = {ROWS, CLASSES}, strides[] = {CLASSES, 1}, contiguous = 1;
  const gpuloss_tensor inputs[] = {{data->logits, sizes, strides, 2, GPULOSS_FLOAT32},
                                   {data->classes, sizes, &contiguous, 1, GPULOSS_INT64}};
  const gpuloss_tensor gradients[2] = {{data->gradient, sizes, strides, 2, GPULOSS_FLOAT32}};
  const double parameters[] = {-100, 0, 0, 1, 0}; /* ignore_index, smoothing, z_loss, scale, cap */
  gpuloss_call call = {.struct_size = sizeof call,
                       .loss = "cross_entropy",
                       .device = device,
                       .inputs = inputs,
                       .input_count = 2,
                       .parameters = parameters,
                       .parameter_count = 5,
                       .dim = -1,
                       .reduction = GPULOSS_MEAN,
                       .output = {.data = &data->loss, .dtype = GPULOSS_FLOAT32},
                       .gradients = gradients,
                       .saved = data->saved,
                       .saved_bytes = sizeof data->saved};
  gpuloss_report report;
  require(gpuloss_forward(&call, &report), &report);
  call.output.data = &data->upstream;
  require(gpuloss_backward(&call, &report), &report);
}

static void print(const char *where, const batch *data) {
  printf("%s: loss %.4f, gradient", where, (double)data->loss);
  for (int i = 0; i < ROWS * CLASSES; i++)
    printf(" %.4f", (double)data->gradient[i / CLASSES][i % CLASSES]);
  printf("\n");
}

int main(void) {
  const batch given = {.logits = {{2, 0, -1}, {0, 1, 3}}, .classes = {0, 1}, .upstream = 1};
  batch result = given;
  step(&result, GPULOSS_HOST);
  print("host", &result);
#ifdef WITH_CUDA
  void *on_gpu = NULL;
  cudaError_t error = cudaMalloc(&on_gpu, sizeof given);
  if (!error) error = cudaMemcpy(on_gpu, &given, sizeof given, cudaMemcpyHostToDevice);
  if (!error) step(on_gpu, GPULOSS_CUDA);
  if (!error) error = cudaMemcpy(&result, on_gpu, sizeof result, cudaMemcpyDeviceToHost);
  cudaFree(on_gpu);
  if (error) {
    (void)fprintf(stderr, "CUDA: %s\n", cudaGetErrorString(error));
    return EXIT_FAILURE;
  }
  print("GPU", &result);
#endif
  return EXIT_SUCCESS;
}
