/* The sigmoid focal loss of a target that is 0 or 1. */
#pragma once

#include "formulas/focusing.h"

#define OF_SIGMOID_FOCAL FROM_ZERO(gamma), ANY(positive), ANY(negative)
enum { GAMMA, POSITIVE_FACTOR, NEGATIVE_FACTOR };

#define GL_UNKNOWN_CLASS "a class index in targets is out of bounds"

typedef struct hard_parts {
  real loss, hit, miss;
  real focus; /* times the target's factor */
} hard_parts;

FORMULA hard_parts hard_parts_of(real logit, bool is_positive, const real *parameter) {
  const real against = is_positive ? -logit : logit;
  const real odds = exp(-fabs(against)), likelier = reciprocal(1 + odds), other = odds * likelier;
  const real miss = against > 0 ? likelier : other;
  const real factor = is_positive ? parameter[POSITIVE_FACTOR] : parameter[NEGATIVE_FACTOR];
  const hard_parts parts = {fmax(against, (real)0) + unit_log1p(odds),
                            against > 0 ? other : likelier, miss,
                            factor * focus_on(miss, parameter[GAMMA])};
  return parts;
}

FORMULA real hard_focal_term(real logit, bool is_positive, const real *parameter) {
  const hard_parts parts = hard_parts_of(logit, is_positive, parameter);
  return product(parts.focus, parts.loss);
}

FORMULA real hard_focal_slope(real logit, bool is_positive, const real *parameter) {
  const hard_parts parts = hard_parts_of(logit, is_positive, parameter);
  const real slope = parts.focus * (parts.miss + parameter[GAMMA] * product(parts.hit, parts.loss));
  return is_positive ? -slope : slope;
}
