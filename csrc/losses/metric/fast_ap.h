/* 1 - an anchor's average precision, from soft histograms of its distances. Its gradient jumps at
 * each bin, so its products never take a half type. */
#pragma once

LOSS(fast_ap) = {
    .loss = {.engine = GL_PAIRS,
             .inputs = {MATRIX(embeddings), ROW_LABELS(labels), GALLERY(ref_emb),
                        GALLERY_LABELS(ref_labels)},
             .parameters = {NATURAL(num_bins), FLAG(centers), FLAG(own)},
             .pairs = {.ranking = GL_HISTOGRAMS, .normalizes = true, .needs_exact_scores = true}},
};
