/* The sigmoid focal loss whose target is 1 where a class is the element's column. The class after
 * the last column is the background. */
#pragma once

#include "losses/focal/sigmoid_focal.h"

enum { BACKGROUND = NEGATIVE_FACTOR + 1 };

FORMULA real indexed_sigmoid_focal_term(const real *x, const real *parameter) {
  const real dense[] = {x[0], x[1] == x[2] ? (real)1 : 0};
  return sigmoid_focal_term(dense, parameter);
}

FORMULA real indexed_sigmoid_focal_derivative(int input, const real *x, const real *parameter) {
  const real dense[] = {x[0], x[1] == x[2] ? (real)1 : 0};
  return input == 0 ? sigmoid_focal_derivative(0, dense, parameter) : 0;
}

FORMULA const char *unknown_class(const real *x, const real *parameter) {
  const bool is_known = (x[1] >= 0) & (x[1] <= parameter[BACKGROUND]);
  return is_known ? NULL : "a class index in targets is out of bounds";
}

/* The focus's share is gamma * surprise * probability at most, and that is below gamma. */
PLANNING double indexed_sigmoid_focal_steepest(int input, const double *parameter) {
  const double factor = fmax(fabs(parameter[POSITIVE_FACTOR]), fabs(parameter[NEGATIVE_FACTOR]));
  return factor * (1 + parameter[GAMMA]);
}

LOSS(indexed_sigmoid_focal) = {
    .loss = {.engine = GL_POINTWISE,
             .inputs = {INPUT(inputs), INPUT(targets), INPUT(columns)},
             .parameters = {OF_SIGMOID_FOCAL, FROM_ZERO(background)},
             .steepest = indexed_sigmoid_focal_steepest},
    .element = {.term = indexed_sigmoid_focal_term,
                .derivative = indexed_sigmoid_focal_derivative,
                .fault = unknown_class},
};
