/* Eight adjacent elements that start on 16 bytes, as floats. Their dtype is float32 or a half. */
#ifndef GL_CUDA_DEVICE_EIGHTS_CUH
#define GL_CUDA_DEVICE_EIGHTS_CUH

#include "cuda/device/tile.cuh"

enum { EIGHT = 8 };

GL_INLINE void load_eight(const void *data, int dtype, int64_t index, float *values) {
  if (dtype == GPULOSS_FLOAT32) {
    const float4 *from = (const float4 *)((const float *)data + index);
    const float4 packets[] = {from[0], from[1]};
    memcpy(values, packets, sizeof packets);
    return;
  }
  const uint4 packet = *(const uint4 *)((const uint16_t *)data + index);
  const uint32_t words[] = {packet.x, packet.y, packet.z, packet.w};
  widen<EIGHT>(dtype, words, values);
}

GL_INLINE void store_eight(void *data, int dtype, int64_t index, const float *values) {
  if (dtype == GPULOSS_FLOAT32) {
    float4 *to = (float4 *)((float *)data + index);
    to[0] = make_float4(values[0], values[1], values[2], values[3]);
    to[1] = make_float4(values[4], values[5], values[6], values[7]);
    return;
  }
  uint32_t words[EIGHT / 2];
  pack_halves<EIGHT>(dtype, values, words);
  *(uint4 *)((uint16_t *)data + index) = make_uint4(words[0], words[1], words[2], words[3]);
}

#endif
