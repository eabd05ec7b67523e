/* The strips engine: a loss on the rows of left x right^T, without ever holding that matrix.
 *
 * For each strip of rows it multiplies, lets a row function turn the scores into terms and into
 * their gradient, and multiplies that back into the gradients of both factors. */
#ifndef GL_CORE_STRIPS_H
#define GL_CORE_STRIPS_H

#include "core/elements.h"

enum {
  GL_STRIP_ALIGNMENT = 8, /* rows and depth are padded with zeros to what tensor cores want */
  GL_HALF_SCALE = 256     /* keeps the low float16 half of a unit vector out of the subnormals */
};

/* One side of the product: `values`, or if the product is split, its halves. Scores take float16
 * halves for their 22 bits; gradients have no known range and take bfloat16 halves. */
typedef struct gl_factor {
  int64_t rows;
  void *values;              /* real [rows][depth] */
  uint16_t *score_halves;    /* float16 [rows][low, high, high, low][depth] */
  uint16_t *gradient_halves; /* bfloat16 [high, low][rows][depth] */
  void *gradient;            /* real [rows][depth], added to; NULL if not wanted */
} gl_factor;

typedef struct gl_strip {
  int64_t first, rows, columns;
  void *scores;              /* real [rows][columns]; replaced by the gradient unless split */
  uint16_t *gradient_halves; /* bfloat16 [high, low][rows][columns] */
  float score_scale;         /* turns a stored score into a dot product */
  int32_t dtype;
  bool wants_gradient;
} gl_strip;

typedef struct gl_strips {
  gl_factor left, right;
  gl_strip strip; /* the buffers, and in `rows` how many they hold */
  int64_t depth;
  bool split;
} gl_strips;

GL_INLINE void gl_store_factor(const gl_strips *strips, const gl_factor *factor, int64_t row,
                               int64_t column, double value) {
  const int64_t depth = strips->depth, index = row * depth + column;
  if (factor->gradient) gl_store(factor->gradient, strips->strip.dtype, index, 0);
  if (!strips->split) {
    gl_store(factor->values, strips->strip.dtype, index, value);
    return;
  }
  uint16_t *halves = factor->score_halves + 4 * row * depth + column;
  const double scaled = value * GL_HALF_SCALE;
  const uint16_t high = GL_DOUBLE_TO_HALF(scaled);
  halves[depth] = halves[2 * depth] = high;
  halves[0] = halves[3 * depth] = GL_DOUBLE_TO_HALF(scaled - GL_HALF_TO_DOUBLE(high));
  if (factor->gradient_halves) {
    const uint16_t coarse = GL_DOUBLE_TO_BFLOAT(value);
    factor->gradient_halves[index] = coarse;
    factor->gradient_halves[factor->rows * depth + index] =
        GL_DOUBLE_TO_BFLOAT(value - GL_BFLOAT_TO_DOUBLE(coarse));
  }
}

/* Reads back what the row function wrote. */
GL_INLINE double gl_load_strip_gradient(const gl_strip *strip, int64_t row, int64_t column) {
  const int64_t index = row * strip->columns + column;
  if (!strip->gradient_halves) return gl_load(strip->scores, strip->dtype, index);
  return gl_load(strip->gradient_halves, GPULOSS_BFLOAT16, index) +
         gl_load(strip->gradient_halves, GPULOSS_BFLOAT16, strip->rows * strip->columns + index);
}

#endif
