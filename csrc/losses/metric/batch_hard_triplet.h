/* The triplet of an anchor, its farthest positive and its nearest negative. Its gradient jumps with
 * that choice, so its products never take a half type. */
#pragma once

LOSS(batch_hard_triplet) = {
    .loss = {.engine = GL_PAIRS,
             .inputs = {MATRIX(embeddings), ROW_LABELS(labels), GALLERY(ref_emb),
                        GALLERY_LABELS(ref_labels)},
             .parameters = {FINITE(margin), FLAG(normalize), FLAG(soft), FLAG(own)},
             .pairs = {.ranking = GL_HARDEST_PAIRS, .needs_exact_scores = true}},
};
