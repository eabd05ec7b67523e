/* What formulas may use besides the maths library. They are written in `real`, which the including
 * engine defines as float or double. */
#ifndef GL_LOSSES_PRELUDE_H
#define GL_LOSSES_PRELUDE_H

#ifdef __CUDACC__

#define FORMULA static __device__ __forceinline__

/* Two instructions for expf's nine. Its extra error is that of rounding logit - max once more. */
FORMULA float softmax_exp(float x) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x * 1.4426950408889634f));
  return result;
}
FORMULA double softmax_exp(double x) { return exp(x); }

/* Within one unit in the last place, for normal numbers. */
FORMULA float reciprocal(float x) {
  float result;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}
FORMULA double reciprocal(double x) { return 1 / x; }

#else

#include <tgmath.h>

#define FORMULA static inline
#define reciprocal(x) (1 / (x))

#endif
#endif
