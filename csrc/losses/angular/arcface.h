/* The cross-entropy of scaled cosines, whose own class is turned away by `margin`. */
#pragma once

LOSS(arcface) = {
    .loss = {.engine = GL_PAIRS,
             .inputs = {MATRIX(embeddings), MATRIX(weight), OWN_CLASS(labels)},
             .parameters = {ANGLE(margin), FACTOR(scale), FLAG(narrows), FLAG(shard)},
             .pairs = {.ranking = GL_SOFTMAX_WITH_MARGIN, .normalizes = true, .turns = true}},
};
