#include "host/overlaps/overlaps.h"

#include <string.h>

#include "core/overlaps/ratios.h"
#include "formulas/prelude.h"
#include "host/base/engines.h"

typedef double real;
#include "formulas/overlaps.h"

enum { CLASSES = GPULOSS_MAX_OVERLAP_CLASSES };

typedef struct pixel {
  int64_t image, index;
  bool kept[CLASSES];
  double x[CLASSES], p[CLASSES], y[CLASSES];
  double largest, log_sum; /* of a softmax */
} pixel;

static char *start_of(const gl_overlaps *overlaps, const gl_map *map, const pixel *at) {
  return map->data + at->image * map->image_stride + gl_pixel_offset(overlaps, map, at->index);
}

static void read_classes(const gl_overlaps *overlaps, const gl_map *map, const pixel *at,
                         double *values) {
  const char *start = start_of(overlaps, map, at);
  for (int c = 0; c < map->classes; c++)
    values[c] = gl_load(start + c * map->class_stride, map->dtype, 0);
}

static gpuloss_status read_target(const gl_overlaps *overlaps, pixel *at, gpuloss_report *report) {
  const gl_map *target = &overlaps->maps[GL_TARGET], *mask = &overlaps->maps[GL_MASK];
  double keeps = 1;
  if (mask->dtype != GPULOSS_ABSENT) read_classes(overlaps, mask, at, &keeps);
  if (!gl_fits_a_mask(keeps, mask->dtype)) return gl_fail(report, GPULOSS_BAD_DATA, GL_BAD_MASK);
  bool kept = keeps != 0;
  const double ignored = (double)overlaps->ignore_index;
  if (overlaps->kind.dense) {
    read_classes(overlaps, target, at, at->y);
    for (int c = 0; overlaps->kind.activation == GL_SOFTMAX && c < overlaps->classes; c++)
      kept &= at->y[c] != ignored;
  } else {
    const int64_t label = gl_class_in(start_of(overlaps, target, at), target->dtype);
    kept &= label != overlaps->ignore_index;
    if (kept && (label < 0 || label >= overlaps->classes))
      return gl_reject_class(overlaps->classes, label, report);
    for (int c = 0; c < overlaps->classes; c++) at->y[c] = c == label;
  }
  for (int c = 0; c < overlaps->classes; c++)
    at->kept[c] = kept && !(overlaps->kind.dense && at->y[c] == ignored);
  return GPULOSS_OK;
}

static void activate(const gl_overlaps *overlaps, pixel *at) {
  const int classes = overlaps->classes;
  read_classes(overlaps, &overlaps->maps[GL_INPUT], at, at->x);
  if (overlaps->kind.activation != GL_SOFTMAX) {
    for (int c = 0; c < classes; c++)
      at->p[c] = overlaps->kind.activation == GL_SIGMOID ? sigmoid_of(at->x[c], odds_of(at->x[c]))
                                                         : at->x[c];
    return;
  }
  double sum = 0;
  at->largest = -HUGE_VAL;
  for (int c = 0; c < classes; c++) at->largest = fmax(at->largest, at->x[c]);
  for (int c = 0; c < classes; c++) sum += at->p[c] = exp(at->x[c] - at->largest);
  for (int c = 0; c < classes; c++) at->p[c] /= sum;
  at->log_sum = log(sum);
}

static void add_pixel(const gl_overlaps *overlaps, const pixel *at, gl_sum (*sums)[GL_CLASS_SUMS]) {
  gl_sum *further = sums[overlaps->classes];
  for (int c = 0; c < overlaps->classes; c++) {
    if (!at->kept[c]) continue;
    const double x = at->x[c], p = at->p[c], y = at->y[c];
    gl_add(&sums[c][GL_INTERSECTION], overlaps->kind.takes_lesser ? fmin(p, y) : p * y);
    gl_add(&sums[c][GL_PREDICTED], overlaps->kind.squared ? p * p : p);
    gl_add(&sums[c][GL_ACTUAL], overlaps->kind.squared ? y * y : y);
    gl_add(&further[GL_EXCESS], excess_of(y));
    if (!overlaps->adds_surprise) continue;
    const double weight = gl_class_weight(overlaps, c);
    if (overlaps->kind.activation == GL_SIGMOID) {
      gl_add(&further[GL_SURPRISE], weight * binary_surprise(x, odds_of(x), y));
      gl_add(&further[GL_SURPRISE_COUNT], 1);
    } else {
      gl_add(&further[GL_SURPRISE],
             unless_zero(weight * y, at->largest - x) + weight * y * at->log_sum);
      gl_add(&further[GL_SURPRISE_COUNT], overlaps->kind.dense ? c == 0 : weight * y);
    }
  }
}

static gpuloss_status add_up(gl_overlaps *overlaps, gl_plan *totals, const gl_context *context) {
  double total[GL_OVERLAP_TOTALS] = {0};
  pixel at = {0};
  for (int64_t group = 0; group < overlaps->groups; group++) {
    gl_sum sums[CLASSES + 1][GL_CLASS_SUMS];
    memset(sums, 0, (size_t)(overlaps->classes + 1) * sizeof *sums);
    for (; at.image < (group + 1) * (overlaps->images / overlaps->groups); at.image++) {
      for (at.index = 0; at.index < overlaps->pixels; at.index++) {
        GL_TRY(read_target(overlaps, &at, context->report));
        activate(overlaps, &at);
        add_pixel(overlaps, &at, sums);
      }
    }
    for (int c = 0; c <= overlaps->classes; c++) {
      const double own[] = {gl_total(sums[c][0]), gl_total(sums[c][1]), gl_total(sums[c][2])};
      gl_finish_class(overlaps, totals, group, c, own, total);
    }
  }
  if (totals->reduction != GPULOSS_NONE) gl_finish_overlaps(overlaps, totals, total);
  return GPULOSS_OK;
}

/* The objective's derivatives by a group's sums, and by each class's unweighted surprise. */
typedef struct group_slopes {
  double by_sum[CLASSES][GL_CLASS_SUMS], by_surprise[CLASSES];
} group_slopes;

/* By p or by y, whichever is `own` and has the sum `sum`. */
static double slope_by(const gl_overlaps *overlaps, const double *slopes, int sum, double own,
                       double other) {
  const double share = overlaps->kind.takes_lesser ? lesser_slope(own, other) : other;
  return unless_zero(slopes[GL_INTERSECTION], share) +
         unless_zero(slopes[sum], overlaps->kind.squared ? 2 * own : 1);
}

static void write_class(const gl_map *map, char *start, const pixel *at, int c, double value) {
  gl_store(start + c * map->class_stride, map->dtype, 0, at->kept[c] ? value : 0);
}

static void write_input_gradient(const gl_overlaps *overlaps, const group_slopes *slopes,
                                 const pixel *at) {
  const gl_map *map = &overlaps->maps[GL_BY_INPUT];
  char *start = start_of(overlaps, map, at);
  double by_p[CLASSES], shift = 0;
  for (int c = 0; c < overlaps->classes; c++) {
    by_p[c] = slope_by(overlaps, slopes->by_sum[c], GL_PREDICTED, at->p[c], at->y[c]);
    shift += at->p[c] * by_p[c] - slopes->by_surprise[c] * at->y[c];
  }
  for (int c = 0; c < overlaps->classes; c++) {
    const double pull = slopes->by_surprise[c], q = complement_of(at->x[c], at->p[c]);
    double slope = by_p[c];
    if (overlaps->kind.activation == GL_SOFTMAX)
      slope = at->p[c] * (slope - shift) - pull * at->y[c];
    if (overlaps->kind.activation == GL_SIGMOID)
      slope = unless_zero(slope, at->p[c] * q) +
              (overlaps->adds_surprise ? pull * binary_surprise_slope(at->p[c], q, at->y[c]) : 0);
    write_class(map, start, at, c, slope);
  }
}

static void write_target_gradient(const gl_overlaps *overlaps, const group_slopes *slopes,
                                  const pixel *at) {
  const gl_map *map = &overlaps->maps[GL_BY_TARGET];
  char *start = start_of(overlaps, map, at);
  for (int c = 0; c < overlaps->classes; c++) {
    const double surprise =
        overlaps->kind.activation == GL_SOFTMAX ? at->largest - at->x[c] + at->log_sum : -at->x[c];
    write_class(map, start, at, c,
                slope_by(overlaps, slopes->by_sum[c], GL_ACTUAL, at->y[c], at->p[c]) +
                    unless_zero(slopes->by_surprise[c], surprise));
  }
}

static gpuloss_status write_gradients(gl_overlaps *overlaps, gl_plan *totals,
                                      const gl_context *context) {
  group_slopes slopes = {0};
  pixel at = {0};
  for (; at.image < overlaps->images; at.image++) {
    const int64_t group = overlaps->groups == 1 ? 0 : at.image;
    for (int c = 0; c < overlaps->classes; c++) {
      for (int sum = 0; sum < GL_CLASS_SUMS; sum++)
        slopes.by_sum[c][sum] = gl_slope_by_sum(overlaps, totals, sum, group, c);
      slopes.by_surprise[c] =
          unless_zero(gl_slope_by_surprise(overlaps, totals, group), gl_class_weight(overlaps, c));
    }
    for (at.index = 0; at.index < overlaps->pixels; at.index++) {
      GL_TRY(read_target(overlaps, &at, context->report));
      activate(overlaps, &at);
      if (overlaps->maps[GL_BY_INPUT].dtype != GPULOSS_ABSENT)
        write_input_gradient(overlaps, &slopes, &at);
      if (overlaps->maps[GL_BY_TARGET].dtype != GPULOSS_ABSENT)
        write_target_gradient(overlaps, &slopes, &at);
    }
  }
  return GPULOSS_OK;
}

const gl_overlap_steps gl_host_overlap_steps = {add_up, write_gradients};
