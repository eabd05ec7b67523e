/* The cross-entropy of a query's scores against its key. If `symmetric`, that key also ranks the
 * queries. */
#pragma once

LOSS(info_nce) = {
    .loss = {.engine = GL_PAIRS,
             .inputs = {MATRIX(queries), MATRIX(keys), TARGETS(target), SCALAR(scale)},
             .parameters = {ANY(scale), FLAG(symmetric)},
             .pairs = {.ranking = GL_SOFTMAX_OF_NEGATIVES}},
};
