/* The sum of a query's logistic losses, where the key at its own index is the positive. */
#pragma once

LOSS(siglip) = {
    .loss = {.engine = GL_PAIRS,
             .inputs = {MATRIX(queries), MATRIX(keys), SCALAR(scale), SCALAR(bias)},
             .parameters = {ANY(scale), ANY(bias)},
             .pairs = {.ranking = GL_SIGMOIDS}},
};
