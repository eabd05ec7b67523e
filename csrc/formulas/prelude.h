/* What formulas may use besides the maths library. They are written in `real`, which the including
 * engine defines as float or double. */
#ifndef GL_FORMULAS_PRELUDE_H
#define GL_FORMULAS_PRELUDE_H

#include <float.h>

#define REAL_IS_FLOAT (sizeof(real) == sizeof(float))
#define REAL_MAX ((real)(REAL_IS_FLOAT ? (double)FLT_MAX : DBL_MAX))
#define REAL_MIN ((real)(REAL_IS_FLOAT ? (double)FLT_MIN : DBL_MIN))
#define REAL_EPSILON ((real)(REAL_IS_FLOAT ? (double)FLT_EPSILON : DBL_EPSILON))

#ifdef __CUDACC__

#define FORMULA static __device__ __forceinline__
#define PLANNING static /* for a function that only the host calls */
#define LOSS(name) static constexpr declaration name

/* exp(x * scale), in two instructions for expf's nine. Its extra error is that of rounding
 * logit - max once more. */
FORMULA float softmax_exp(float x, float scale) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x * (scale * 1.4426950408889634f)));
  return result;
}
FORMULA double softmax_exp(double x, double scale) { return exp(x * scale); }

/* For a whole number or -inf. A subnormal float is 0. */
FORMULA float power_of_two(float x) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}
FORMULA double power_of_two(double x) { return exp2(x); }

/* As exact as expf, in five instructions for its eight, where the result is a normal number. */
FORMULA float normal_exp(float x) {
  const float exponent = x * 1.4426950408889634f;
  const float lost = fmaf(exponent, 1.90465421e-9f, fmaf(exponent, -0.693147182f, x));
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(exponent));
  return fmaf(result, lost, result);
}
FORMULA double normal_exp(double x) { return exp(x); }

/* Never fused into a later subtraction, so that equal products cancel. */
FORMULA float rounded_product(float a, float b) { return __fmul_rn(a, b); }
FORMULA double rounded_product(double a, double b) { return __dmul_rn(a, b); }

/* exp(x) - 1 for x within 1/4 of zero, by a minimax polynomial with a relative error of 9e-8. */
FORMULA float small_expm1(float x) {
  const float tail = 0.499998359f + x * (0.166667105f + x * (0.0417741919f + x * 0.00833593887f));
  return x * (1 + x * tail);
}
FORMULA double small_expm1(double x) { return expm1(x); }

/* Within one unit in the last place, for normal numbers. */
FORMULA float rough_sqrt(float x) {
  float result;
  asm("sqrt.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}
FORMULA double rough_sqrt(double x) { return sqrt(x); }

/* Within one unit in the last place, for normal numbers. */
FORMULA float reciprocal(float x) {
  float result;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}
FORMULA double reciprocal(double x) { return 1 / x; }

/* log(1 + x) for x in [0, 1], by a minimax polynomial with a relative error of 1.4e-7. */
FORMULA float unit_log1p(float x) {
  constexpr float coefficients[] = {0.00536481058f, -0.0300657395f, 0.079204455f,
                                    -0.137537956f,  0.191536516f,   -0.248571634f,
                                    0.33321324f,    -0.499996483f,  1.0f};
  float sum = coefficients[0];
#pragma unroll
  for (int i = 1; i < 9; i++) sum = fmaf(sum, x, coefficients[i]);
  return sum * x;
}
FORMULA double unit_log1p(double x) { return log1p(x); }

/* Within a few units in the last place for x up to 1/2 and from 2 on, but not near 1. */
FORMULA float rough_log(float x) { return __logf(x); }
FORMULA double rough_log(double x) { return log(x); }

/* The same, but a subnormal float counts as 0. */
FORMULA float normal_log(float x) {
  float result;
  asm("lg2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result * 0.6931471805599453f;
}
FORMULA double normal_log(double x) { return log(x); }

/* For x >= 0. The error grows with the result's logarithm, so it suits results near 1. */
FORMULA float rough_pow(float x, float exponent) {
  float logarithm, result;
  asm("lg2.approx.ftz.f32 %0, %1;" : "=f"(logarithm) : "f"(x));
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(logarithm * exponent));
  return result;
}
inline __device__ __noinline__ double rough_pow(double x, double exponent) {
  return exp(log(x) * exponent);
}

/* The power of two that takes x into [1, 2), as far as it and its inverse are normal numbers. */
FORMULA float binary_scale(float x) {
  const int exponent = __float_as_int(fminf(fmaxf(x, FLT_MIN), 1 / FLT_MIN)) & 0x7f800000;
  return __int_as_float(0x7f000000 - exponent);
}
FORMULA double binary_scale(double x) {
  const int exponent = __double2hiint(fmin(fmax(x, DBL_MIN), 1 / DBL_MIN)) & 0x7ff00000;
  return __hiloint2double(0x7fe00000 - exponent, 0);
}

#else

#include <tgmath.h>

#define FORMULA static inline
#define PLANNING static inline
#define LOSS(name) __attribute__((unused)) static const declaration name
#define softmax_exp(x, scale) exp((x) * (scale))
#define power_of_two(x) exp2(x)
#define normal_exp(x) exp(x)
#define rounded_product(a, b) ((a) * (b))
#define small_expm1(x) expm1(x)
#define rough_sqrt(x) sqrt(x)
#define reciprocal(x) (1 / (x))
#define unit_log1p(x) log1p(x)
#define rough_log(x) log(x)
#define normal_log(x) log(REAL_IS_FLOAT &&fabs(x) < REAL_MIN ? 0 : (x))
#define rough_pow(x, exponent) pow(x, exponent)
#define binary_scale(x) ldexp((real)1, -ilogb(fmin(fmax(x, REAL_MIN), 1 / REAL_MIN)))

#endif
#endif
