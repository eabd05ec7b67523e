/* A sum over many blocks, before and after the device's memory is freed and handed out again. */
#include <gpuloss.h>

#include <vector>

enum { COUNT = 1 << 22 };

static bool sums_rightly(int round) {
  const std::vector<float> given(COUNT, (float)round);
  std::vector<float> kept(COUNT);
  float *values, *zero, *sum, result;
  if (cudaMalloc(&values, sizeof(float) * COUNT * round) || cudaMalloc(&zero, 4) ||
      cudaMalloc(&sum, 4) || cudaMemset(zero, 0, 4) ||
      cudaMemcpy(values, given.data(), sizeof(float) * COUNT, cudaMemcpyDefault))
    return false;
  const int64_t size = COUNT, stride = 1;
  const gpuloss_tensor inputs[] = {{values, &size, &stride, 1, GPULOSS_FLOAT32},
                                   {zero, nullptr, nullptr, 0, GPULOSS_FLOAT32}};
  gpuloss_call call = {sizeof call, "l1", GPULOSS_CUDA};
  call.inputs = inputs;
  call.input_count = 2;
  call.reduction = GPULOSS_MEAN;
  call.output = {sum, nullptr, nullptr, 0, GPULOSS_FLOAT32};
  return gpuloss_forward(&call, nullptr) == GPULOSS_OK &&
         !cudaMemcpy(&result, sum, 4, cudaMemcpyDefault) &&
         !cudaMemcpy(kept.data(), values, sizeof(float) * COUNT, cudaMemcpyDefault) &&
         result == (float)round && kept == given;
}

int main() {
  for (int round = 1; round <= 4; round++) {
    if (!sums_rightly(round) || cudaDeviceReset()) return round;
  }
}
