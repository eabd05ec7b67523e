/* The sum over an anchor's positives of the cross-entropy of each against the negatives. */
#pragma once

LOSS(nt_xent) = {
    .loss = {.engine = GL_PAIRS,
             .inputs = {MATRIX(embeddings), ROW_LABELS(labels), GALLERY(ref_emb),
                        GALLERY_LABELS(ref_labels), SCALAR(scale)},
             .parameters = {ANY(scale), FLAG(own)},
             .pairs = {.ranking = GL_SOFTMAX_OF_NEGATIVES,
                       .normalizes = true,
                       .has_unbounded_slopes = true}},
};
