/* Minus the mean log-probability of an anchor's positives, in a softmax over all its pairs. */
#pragma once

LOSS(supcon) = {
    .loss = {.engine = GL_PAIRS,
             .inputs = {MATRIX(embeddings), ROW_LABELS(labels), GALLERY(ref_emb),
                        GALLERY_LABELS(ref_labels), SCALAR(scale)},
             .parameters = {ANY(scale), FLAG(own)},
             .pairs = {.ranking = GL_SOFTMAX_OF_ALL, .normalizes = true}},
};
