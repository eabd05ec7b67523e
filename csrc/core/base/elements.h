/* Reading and writing single elements of any dtype, on the host and on the device. */
#ifndef GL_CORE_BASE_ELEMENTS_H
#define GL_CORE_BASE_ELEMENTS_H

#include <math.h>
#include <stdbool.h>

#include "gpuloss.h"

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#define GL_INLINE static __device__ __forceinline__
#define GL_HALF_TO_DOUBLE(bits) __half2float(__ushort_as_half(bits))
#define GL_BFLOAT_TO_DOUBLE(bits) __uint_as_float((uint32_t)(bits) << 16)
#define GL_DOUBLE_TO_HALF(x) __half_as_ushort(__double2half(x))
#define GL_DOUBLE_TO_BFLOAT(x) __bfloat16_as_ushort(__double2bfloat16(x))

/* Element e of a run of them, from the word that holds it and its neighbour. */
GL_INLINE float gl_bfloat16_in(uint32_t word, int e) {
  return __uint_as_float(e % 2 ? word & 0xffff0000u : word << 16);
}
#else
#include "core/base/half.h"
#define GL_INLINE static inline
#define GL_HALF_TO_DOUBLE(bits) gl_widen_half(bits, GL_FLOAT16_FRACTION_BITS)
#define GL_BFLOAT_TO_DOUBLE(bits) gl_widen_half(bits, GL_BFLOAT16_FRACTION_BITS)
#define GL_DOUBLE_TO_HALF(x) gl_round_to_half(x, GL_FLOAT16_FRACTION_BITS)
#define GL_DOUBLE_TO_BFLOAT(x) gl_round_to_half(x, GL_BFLOAT16_FRACTION_BITS)
#endif

GL_INLINE bool gl_is_floating(int dtype) {
  return dtype >= GPULOSS_FLOAT16 && dtype <= GPULOSS_FLOAT64;
}

GL_INLINE bool gl_is_half(int dtype) {
  return dtype == GPULOSS_FLOAT16 || dtype == GPULOSS_BFLOAT16;
}

GL_INLINE int gl_real_dtype(bool wide) { return wide ? GPULOSS_FLOAT64 : GPULOSS_FLOAT32; }

GL_INLINE int gl_dtype_bytes(int dtype) {
  switch (dtype) {
    case GPULOSS_FLOAT64:
    case GPULOSS_INT64:
      return 8;
    case GPULOSS_FLOAT32:
    case GPULOSS_INT32:
      return 4;
    case GPULOSS_UINT8:
    case GPULOSS_INT8:
      return 1;
    default:
      return 2;
  }
}

/* An absent tensor reads as 1, which is what a mask or a weight then means. */
GL_INLINE double gl_load(const void *data, int dtype, int64_t index) {
  if (dtype == GPULOSS_FLOAT32) return (double)((const float *)data)[index];
  switch (dtype) {
    case GPULOSS_ABSENT:
      return 1;
    case GPULOSS_FLOAT16:
      return GL_HALF_TO_DOUBLE(((const uint16_t *)data)[index]);
    case GPULOSS_BFLOAT16:
      return GL_BFLOAT_TO_DOUBLE(((const uint16_t *)data)[index]);
    case GPULOSS_FLOAT64:
      return ((const double *)data)[index];
    case GPULOSS_UINT8:
      return ((const uint8_t *)data)[index];
    case GPULOSS_INT8:
      return ((const int8_t *)data)[index];
    case GPULOSS_INT16:
      return ((const int16_t *)data)[index];
    case GPULOSS_INT32:
      return ((const int32_t *)data)[index];
    default:
      return (double)((const int64_t *)data)[index];
  }
}

#define GL_BAD_MASK "mask must hold only 0 and 1"

/* Unsigned bytes stand for booleans, where anything but 0 is true. */
GL_INLINE bool gl_fits_a_mask(double value, int dtype) {
  return dtype == GPULOSS_UINT8 || value == 0 || value == 1;
}

GL_INLINE int64_t gl_load_class(const void *data, int dtype, int64_t index) {
  return dtype == GPULOSS_INT64 ? ((const int64_t *)data)[index] : ((const uint8_t *)data)[index];
}

GL_INLINE double gl_round(double value, int dtype) {
  if (dtype == GPULOSS_FLOAT16) return GL_HALF_TO_DOUBLE(GL_DOUBLE_TO_HALF(value));
  if (dtype == GPULOSS_BFLOAT16) return GL_BFLOAT_TO_DOUBLE(GL_DOUBLE_TO_BFLOAT(value));
  return dtype == GPULOSS_FLOAT32 ? (double)(float)value : value;
}

/* `dtype` is floating. */
GL_INLINE void gl_store(void *data, int dtype, int64_t index, double value) {
  switch (dtype) {
    case GPULOSS_FLOAT16:
      ((uint16_t *)data)[index] = GL_DOUBLE_TO_HALF(value);
      break;
    case GPULOSS_BFLOAT16:
      ((uint16_t *)data)[index] = GL_DOUBLE_TO_BFLOAT(value);
      break;
    case GPULOSS_FLOAT32:
      ((float *)data)[index] = (float)value;
      break;
    default:
      ((double *)data)[index] = value;
  }
}

#endif
