/* How the library's own product is cut into tiles. A pair of blocks takes two of them at a time. */
#ifndef GL_CORE_PRODUCTS_TILES_H
#define GL_CORE_PRODUCTS_TILES_H

#include "core/products/head_steps.h"

#ifdef __cplusplus
extern "C" {
#endif

enum {
  GL_TILE_ROWS = 128,
  GL_PAIR = 2,
  GL_PAIR_ROWS = GL_PAIR * GL_TILE_ROWS,
  GL_STAGE_DEPTH = 64,
  GL_TURNS_WIDTH = 192, /* of the tiles whose epilogue runs beside the next one's product */
  GL_MOST_SPLITS = 64,
  GL_CACHED_BYTES = 20 << 20, /* of a factor that stays in the L2 cache */
  GL_PARTS_OFFSET = 256       /* in the scratch, after a gl_parts */
};

typedef struct gl_tiling {
  int32_t width;
  int32_t band;         /* pairs of tiles down the rows, before the next column */
  size_t scratch_bytes; /* for the splits that pay if every token is kept */
} gl_tiling;

gl_tiling gl_choose_tiling(gl_role role, int64_t rows, int64_t columns, int64_t depth, int pairs);

/* What a softmax keeps for each row and tile, and for each row. */
size_t gl_softmax_scratch_bytes(int64_t rows, int64_t columns, bool locates, bool smooths);

/* In steps of one stage, for `tiles` pairs of tiles that are each split along the depth. */
GL_INLINE int64_t gl_tiling_cost(int64_t tiles, int32_t steps, int32_t splits, int32_t pairs) {
  enum { PER_TILE = 3, PER_PART = 12 };
  const int64_t waves = (tiles * splits + pairs - 1) / pairs;
  const int32_t merging = splits > 1 ? splits : 0;
  return waves * ((steps + splits - 1) / splits + (splits > 1 ? PER_PART : PER_TILE)) + merging;
}

/* Few tiles leave multiprocessors idle. All are split alike, so that those which run together still
 * read the same part of the factors. */
GL_INLINE int32_t gl_best_splits(int64_t tiles, int32_t steps, int64_t most, int32_t pairs) {
  int32_t best = 1;
  int64_t least = gl_tiling_cost(tiles, steps, 1, pairs);
  for (int32_t splits = 2; splits <= most && splits <= steps && splits <= GL_MOST_SPLITS;
       splits++) {
    const int64_t cost = gl_tiling_cost(tiles, steps, splits, pairs);
    if (cost + cost / 32 < least) best = splits, least = cost;
  }
  return best;
}

#ifdef __cplusplus
}
#endif
#endif
