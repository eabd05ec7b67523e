#include "cuda/device/tensor_copies.cuh"

/* Through the runtime, so that the library loads on a machine without a driver. */
static auto find_encoder() {
  void *found = nullptr;
#if CUDART_VERSION >= 12050
  cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &found, 12000, cudaEnableDefault);
#else
  cudaGetDriverEntryPoint("cuTensorMapEncodeTiled", &found, cudaEnableDefault);
#endif
  return (decltype(&cuTensorMapEncodeTiled))found;
}

gpuloss_status gl_map_boxes(gl_lines lines, int box_lines, const gl_context *context,
                            CUtensorMap *map) {
  static const auto encode = find_encoder();
  const cuuint64_t sizes[] = {(cuuint64_t)lines.length, (cuuint64_t)lines.count};
  const cuuint64_t stride = 2 * (cuuint64_t)lines.stride;
  const cuuint32_t box[] = {BOX_WIDTH, (cuuint32_t)box_lines}, steps[] = {1, 1};
  const CUresult result =
      encode ? encode(map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 2, (void *)lines.data, sizes, &stride,
                      box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                      CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE)
             : CUDA_ERROR_NOT_FOUND;
  if (result == CUDA_SUCCESS) return GPULOSS_OK;
  return gl_fail(context->report, GPULOSS_CUDA_ERROR, "cuTensorMapEncodeTiled returned %d", result);
}
