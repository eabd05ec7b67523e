/* From the sums of each group and class to the loss, and to its slopes by those sums. */
#ifndef GL_CORE_OVERLAPS_RATIOS_H
#define GL_CORE_OVERLAPS_RATIOS_H

#include "core/overlaps/overlaps.h"

/* What is added up over all groups. The first three are the further class's sums. */
enum { GL_RATIOS = GL_CLASS_SUMS, GL_RATIO_COUNT, GL_STEEPEST, GL_OVERLAP_TOTALS };

GL_INLINE int64_t gl_output_index(const gl_overlaps *overlaps, int output, int64_t group,
                                  int column) {
  return output * overlaps->output_step + group * overlaps->group_stride +
         column * overlaps->term_stride;
}

GL_INLINE int64_t gl_slope_index(const gl_overlaps *overlaps, int sum, int64_t group, int column) {
  return (group * overlaps->classes + column) * GL_CLASS_SUMS + sum;
}

GL_INLINE int64_t gl_factor_index(const gl_overlaps *overlaps, int factor) {
  return gl_slope_index(overlaps, factor, overlaps->groups, 0);
}

/* An infinite slope would make NaN of the pixels that it does not concern. */
GL_INLINE double gl_finite_slope(double slope, bool wide) {
  const double most = wide ? DBL_MAX : (double)FLT_MAX;
  return fabs(slope) > most ? copysign(most, slope) : slope;
}

/* The further class's sums take the place of class 0 in the last outputs. */
GL_INLINE void gl_write_sums(const gl_overlaps *overlaps, const gl_plan *totals, int64_t group,
                             int column, const double *sums) {
  const gl_operand *output = &totals->output;
  const bool is_further = column == overlaps->classes;
  const bool has_nan = isnan(sums[GL_PREDICTED]) || isnan(sums[GL_ACTUAL]); /* which fmin drops */
  for (int i = 0; i < GL_CLASS_SUMS; i++) {
    const int64_t later =
        gl_output_index(overlaps, GL_CLASS_SUMS + i, group, is_further ? 0 : column);
    if (!is_further)
      gl_store(output->data, output->dtype, gl_output_index(overlaps, i, group, column),
               i == GL_INTERSECTION && has_nan ? (double)NAN : sums[i]);
    if (GL_CLASS_SUMS + i < overlaps->outputs && column > 0)
      gl_store(output->data, output->dtype, later, is_further ? sums[i] : 0);
  }
}

/* Returns the term, and writes its slopes. */
GL_INLINE double gl_ratio(const gl_overlaps *overlaps, const double *sums, double *slopes) {
  const double both = sums[GL_INTERSECTION], alpha = overlaps->alpha, beta = overlaps->beta;
  const double misses = alpha * (sums[GL_PREDICTED] - both) + beta * (sums[GL_ACTUAL] - both);
  const double above = overlaps->hit * both + overlaps->smooth,
               below = overlaps->hit * both + misses + overlaps->smooth_below;
  if (above == 0 && below == 0) return 0;
  const double pull = above / below / below;
  slopes[GL_INTERSECTION] = (overlaps->hit - alpha - beta) * pull - overlaps->hit / below;
  slopes[GL_PREDICTED] = alpha * pull;
  slopes[GL_ACTUAL] = beta * pull;
  return (misses + (overlaps->smooth_below - overlaps->smooth)) / below;
}

/* Bounds what a term adds to any input's gradient, if no target has an excess. */
GL_INLINE double gl_steepest(const gl_overlaps *overlaps, const double *sums,
                             const double *slopes) {
  const double predicted = sums[GL_PREDICTED], own = fabs(slopes[GL_PREDICTED]);
  const double both = sums[GL_ACTUAL] == 0 ? 0 : fabs(slopes[GL_INTERSECTION]);
  const double largest = overlaps->kind.squared ? sqrt(predicted) : predicted;
  if (overlaps->kind.activation == GL_NO_ACTIVATION)
    return both + own * (overlaps->kind.squared ? 2 * largest : 1);
  return 2 * (both * fmin(largest, 1.0) + 2 * own * fmin(predicted, 1.0));
}

/* Writes what one class of one group has to, and adds to the totals. */
GL_INLINE void gl_finish_class(const gl_overlaps *overlaps, const gl_plan *totals, int64_t group,
                               int column, const double *sums, double *total) {
  if (overlaps->outputs > 1) {
    gl_write_sums(overlaps, totals, group, column, sums);
    return;
  }
  if (column == overlaps->classes) {
    for (int i = 0; i < GL_CLASS_SUMS; i++) total[i] += sums[i];
    return;
  }
  const bool is_included = column >= overlaps->first_class, is_absent = sums[GL_ACTUAL] == 0;
  double term = 0, slopes[GL_CLASS_SUMS] = {0};
  if (is_included && !(is_absent && overlaps->absent != GL_KEEP_ABSENT)) {
    const double weight = gl_class_weight(overlaps, column);
    term = weight * gl_ratio(overlaps, sums, slopes);
    for (int i = 0; i < GL_CLASS_SUMS; i++)
      slopes[i] = gl_finite_slope(weight * slopes[i], totals->wide);
    total[GL_STEEPEST] += gl_steepest(overlaps, sums, slopes);
  }
  total[GL_RATIOS] += term;
  total[GL_RATIO_COUNT] += is_included && !(is_absent && overlaps->absent == GL_SKIP_ABSENT);
  if (totals->reduction == GPULOSS_NONE)
    gl_store(totals->output.data, totals->output.dtype, gl_output_index(overlaps, 0, group, column),
             term);
  for (int i = 0; overlaps->saved && i < GL_CLASS_SUMS; i++)
    gl_store(overlaps->saved, gl_real_dtype(totals->wide),
             gl_slope_index(overlaps, i, group, column), slopes[i]);
}

/* The power of two at which a float16 gradient fills its range as far as is safe. */
GL_INLINE double gl_filling_guess(const gl_overlaps *overlaps, const double *total,
                                  const double *factors) {
  double weights = 0;
  for (int column = 0; overlaps->adds_surprise && column < overlaps->classes; column++)
    weights += fabs(gl_class_weight(overlaps, column));
  const double bound =
      (1 + sqrt(sqrt(total[GL_EXCESS]))) * (fabs(factors[GL_RATIOS_FACTOR]) * total[GL_STEEPEST] +
                                            2 * fabs(factors[GL_SURPRISE_FACTOR]) * weights);
  return bound >= 0x1p-60 && bound <= 0x1p60 ? ldexp(1.0, GL_FLOAT16_TOP - ilogb(bound)) : 1;
}

/* Ends a reduced pass. A mean of nothing is 0. */
GL_INLINE void gl_finish_overlaps(const gl_overlaps *overlaps, const gl_plan *totals,
                                  const double *total) {
  const int real = gl_real_dtype(totals->wide);
  double factors[GL_OVERLAP_FACTORS] = {overlaps->ratio_factor, overlaps->surprise_factor};
  if (totals->reduction == GPULOSS_MEAN) {
    const double terms = total[GL_RATIO_COUNT], count = total[GL_SURPRISE_COUNT];
    factors[GL_RATIOS_FACTOR] *= terms == 0 ? 0 : 1 / gl_denominator(totals, terms);
    factors[GL_SURPRISE_FACTOR] *= count == 0 ? 0 : 1 / count;
  }
  const double surprise =
      overlaps->adds_surprise ? factors[GL_SURPRISE_FACTOR] * total[GL_SURPRISE] : 0;
  gl_store(totals->output.data, totals->output.dtype, 0,
           factors[GL_RATIOS_FACTOR] * total[GL_RATIOS] + surprise);
  for (int i = 0; overlaps->saved && i < GL_OVERLAP_FACTORS; i++)
    gl_store(overlaps->saved, real, gl_factor_index(overlaps, i), factors[i]);
  if (totals->guess_per_term != 0) {
    gl_store(totals->guess, real, 0, gl_filling_guess(overlaps, total, factors));
  } else {
    gl_save_guess(totals);
  }
}

GL_INLINE double gl_upstream_at(const gl_overlaps *overlaps, const gl_plan *totals, int output,
                                int64_t group, int column) {
  return gl_load(totals->upstream, totals->upstream_dtype,
                 gl_output_index(overlaps, output, group, column));
}

GL_INLINE double gl_saved_factor(const gl_overlaps *overlaps, const gl_plan *totals, int factor) {
  if (totals->reduction == GPULOSS_NONE) return 1;
  return gl_load(overlaps->saved, gl_real_dtype(totals->wide), gl_factor_index(overlaps, factor));
}

/* The objective's derivative by one sum of a class. */
GL_INLINE double gl_slope_by_sum(const gl_overlaps *overlaps, const gl_plan *totals, int sum,
                                 int64_t group, int column) {
  if (overlaps->outputs > 1) return gl_upstream_at(overlaps, totals, sum, group, column);
  const double slope = gl_load(overlaps->saved, gl_real_dtype(totals->wide),
                               gl_slope_index(overlaps, sum, group, column));
  if (slope == 0) return 0; /* a term that is left out, whatever its upstream gradient */
  const double upstream = gl_upstream_at(overlaps, totals, 0, group, column);
  const double product = slope * gl_saved_factor(overlaps, totals, GL_RATIOS_FACTOR) * upstream;
  return isinf(upstream) ? product : gl_finite_slope(product, totals->wide);
}

GL_INLINE double gl_slope_by_surprise(const gl_overlaps *overlaps, const gl_plan *totals,
                                      int64_t group) {
  if (!overlaps->adds_surprise) return 0;
  if (overlaps->outputs > 1)
    return gl_upstream_at(overlaps, totals, GL_CLASS_SUMS + GL_SURPRISE, group, 0);
  return gl_saved_factor(overlaps, totals, GL_SURPRISE_FACTOR) *
         gl_upstream_at(overlaps, totals, 0, group, 0);
}

#endif
