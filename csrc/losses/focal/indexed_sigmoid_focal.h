/* The sigmoid focal loss whose target is 1 where a class is the element's column. A class that is
 * no column is the background, but a negative one is bad data. */
#pragma once

#include "losses/focal/sigmoid_focal.h"

FORMULA real indexed_sigmoid_focal_term(const real *x, const real *parameter) {
  const real dense[] = {x[0], x[1] == x[2] ? (real)1 : 0};
  return sigmoid_focal_term(dense, parameter);
}

FORMULA real indexed_sigmoid_focal_derivative(int input, const real *x, const real *parameter) {
  const real dense[] = {x[0], x[1] == x[2] ? (real)1 : 0};
  return input == 0 ? sigmoid_focal_derivative(0, dense, parameter) : 0;
}

FORMULA const char *unknown_class(const real *x) {
  return x[1] >= 0 ? NULL : "a class index in targets is out of bounds";
}

LOSS(indexed_sigmoid_focal) = {
    .loss = {.engine = GL_POINTWISE,
             .inputs = {INPUT(inputs), INPUT(targets), INPUT(columns)},
             .parameters = {OF_SIGMOID_FOCAL}},
    .element = {.term = indexed_sigmoid_focal_term,
                .derivative = indexed_sigmoid_focal_derivative,
                .fault = unknown_class},
};
