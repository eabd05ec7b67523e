/* The cross-entropy of scaled cosines, whose own class's is lowered by `margin`. */
#pragma once

LOSS(cosface) = {
    .loss = {.engine = GL_PAIRS,
             .inputs = {MATRIX(embeddings), MATRIX(weight), OWN_CLASS(labels)},
             .parameters = {FINITE(margin), FACTOR(scale), FLAG(narrows), FLAG(shard)},
             .pairs = {.ranking = GL_SOFTMAX_WITH_MARGIN, .normalizes = true}},
};
