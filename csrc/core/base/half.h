/* float16 and bfloat16 in portable C. They differ only in how 15 bits are split. */
#ifndef GL_CORE_BASE_HALF_H
#define GL_CORE_BASE_HALF_H

#include <math.h>
#include <stdint.h>

enum { GL_FLOAT16_FRACTION_BITS = 10, GL_BFLOAT16_FRACTION_BITS = 7 };

static inline double gl_widen_half(uint16_t bits, int fraction_bits) {
  const int top = 0x7fff >> fraction_bits, bias = top / 2;
  const int exponent = (bits & 0x7fff) >> fraction_bits;
  const int fraction = bits & ((1 << fraction_bits) - 1);
  double magnitude = fraction ? (double)NAN : (double)INFINITY;
  if (exponent == 0) {
    magnitude = ldexp(fraction, 1 - bias - fraction_bits);
  } else if (exponent < top) {
    magnitude = ldexp(fraction + (1 << fraction_bits), exponent - bias - fraction_bits);
  }
  return bits & 0x8000 ? -magnitude : magnitude;
}

/* Rounds once, to nearest even. */
static inline uint16_t gl_round_to_half(double value, int fraction_bits) {
  const int top = 0x7fff >> fraction_bits, bias = top / 2;
  const int sign = signbit(value) ? 0x8000 : 0;
  if (isnan(value)) return 0x7fff;
  int exponent = value == 0 ? 1 - bias : ilogb(value);
  if (exponent > bias) return (uint16_t)(sign | top << fraction_bits);
  if (exponent < 1 - bias) exponent = 1 - bias;
  /* The significand's leading one, and any carry out of it, add themselves to the exponent. */
  const int significand = (int)nearbyint(ldexp(fabs(value), fraction_bits - exponent));
  return (uint16_t)(sign | (((exponent + bias - 1) << fraction_bits) + significand));
}

#endif
