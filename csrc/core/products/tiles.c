#include "core/products/tiles.h"

#include "core/plan/launch.h"

enum {
  MOST_PART_BYTES = 36 << 20,
  SQUARE_BAND = 8 /* the tiles that run together then form about a square */
};

/* An input's gradient is deep and has few tiles, so their width must fit the hidden size and the
 * GPU. The other products are shallow, and their epilogue must be hidden. */
static const struct {
  gl_role role;
  int32_t width, time; /* of a step, on an H100 */
} TILES[] = {
    {GL_SCORES, GL_TURNS_WIDTH, 78},
    {GL_INPUT_GRADIENT, 256, 100},
    {GL_INPUT_GRADIENT, 224, 91},
    {GL_INPUT_GRADIENT, 192, 78},
    {GL_WEIGHT_GRADIENT, GL_TURNS_WIDTH, 78},
};

gl_tiling gl_choose_tiling(gl_role role, int64_t rows, int64_t columns, int64_t depth, int pairs) {
  const bool keeps_right = role == GL_WEIGHT_GRADIENT && 2 * depth * columns <= GL_CACHED_BYTES;
  const int64_t part_bytes = rows * columns * (int64_t)sizeof(float);
  const int32_t steps = (int32_t)divide_up(depth, GL_STAGE_DEPTH);
  gl_tiling best = {.band = keeps_right ? 1 : SQUARE_BAND};
  int64_t least = INT64_MAX;
  for (size_t i = 0; i < sizeof TILES / sizeof *TILES; i++) {
    if (TILES[i].role != role) continue;
    const int64_t tiles = divide_up(rows, GL_PAIR_ROWS) * divide_up(columns, TILES[i].width);
    const int64_t most = role == GL_SCORES ? 1 : MOST_PART_BYTES / part_bytes;
    const int32_t splits = gl_best_splits(tiles, steps, most, pairs);
    const int64_t time = gl_tiling_cost(tiles, steps, splits, pairs) * TILES[i].time;
    if (time >= least) continue;
    least = time;
    best.width = TILES[i].width;
    best.scratch_bytes = (size_t)(GL_PARTS_OFFSET + (splits > 1 ? splits * part_bytes : 0));
  }
  return best;
}

size_t gl_softmax_scratch_bytes(int64_t rows, int64_t columns, bool locates, bool smooths) {
  const int64_t per_tile = 2 + 2 * locates + smooths, per_row = 4;
  return (size_t)(rows * (divide_up(columns, GL_TURNS_WIDTH) * per_tile + per_row)) * sizeof(float);
}
