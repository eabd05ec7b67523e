/* The sigmoid focal loss whose target is 1 where a class is the element's column. A class that is
 * no column is the background, but a negative one is bad data. */
#pragma once

#include "formulas/hard_focal.h"

FORMULA real indexed_sigmoid_focal_term(const real *x, const real *parameter) {
  return hard_focal_term(x[0], x[1] == x[2], parameter);
}

FORMULA real indexed_sigmoid_focal_derivative(int input, const real *x, const real *parameter) {
  return input == 0 ? hard_focal_slope(x[0], x[1] == x[2], parameter) : 0;
}

FORMULA const char *unknown_class(const real *x) { return x[1] >= 0 ? NULL : GL_UNKNOWN_CLASS; }

LOSS(indexed_sigmoid_focal) = {
    .loss = {.engine = GL_POINTWISE,
             .inputs = {INPUT(inputs), INPUT(targets), INPUT(columns)},
             .parameters = {OF_SIGMOID_FOCAL}},
    .element = {.term = indexed_sigmoid_focal_term,
                .derivative = indexed_sigmoid_focal_derivative,
                .fault = unknown_class},
};
