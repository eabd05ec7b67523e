/* A smooth maximum of how far an anchor's positives lie below `base`, plus one of how far its
 * negatives lie above. If it `mines`, a pair must come within `epsilon` of the other kind's. */
#pragma once

LOSS(multi_similarity) = {
    .loss = {.engine = GL_PAIRS,
             .inputs = {MATRIX(embeddings), ROW_LABELS(labels), GALLERY(ref_emb),
                        GALLERY_LABELS(ref_labels)},
             .parameters = {FACTOR(alpha), FACTOR(beta), FINITE(base), FINITE(epsilon), FLAG(mines),
                            FLAG(own)},
             .pairs = {.ranking = GL_SOFTMAX_OF_EACH_KIND, .normalizes = true}},
};
