/* The order of a product's tiles. It is found on the device, which alone knows the kept tokens. */
#ifndef GL_CUDA_HOPPER_SCHEDULE_CUH
#define GL_CUDA_HOPPER_SCHEDULE_CUH

#include "core/products/tiles.h"
#include "cuda/device/tensor_cores.cuh"

struct Extent {
  int rows, columns, depth;
  int band;
  gl_kept_tokens kept;
  uint32_t *tickets;
  int64_t part_floats; /* that the scratch holds */
};

GL_INLINE int own_pair() { return blockIdx.x / GL_PAIR; }
GL_INLINE int pair_count() { return gridDim.x / GL_PAIR; }
GL_INLINE int rank_in_pair() { return blockIdx.x % GL_PAIR; }

/* One block's. */
struct Tile {
  int row, column;
  int split, first_step, steps;
};

/* Pairs draw their tiles from one counter. So tiles that share a factor start together, however the
 * pairs' speeds differ, and a pair that starts late delays no tile. The first block's copying
 * thread draws, and posts each ticket in both blocks. It is never more than a ring's length ahead.
 */
struct Tickets {
  enum { SLOTS = 16 };
  uint64_t posted[SLOTS];
  uint32_t indices[SLOTS];

#ifdef GL_HAS_WGMMA
  __device__ __forceinline__ int read(unsigned turn) const {
    await_round(&posted[turn % SLOTS], turn / SLOTS % 2);
    return (int)indices[turn % SLOTS];
  }

  /* Each pair ends with a ticket past the tiles, and the last of those resets the counter. */
  __device__ __forceinline__ int draw(unsigned turn, uint32_t *counter, int tiles) const {
    expect_bytes(&posted[turn % SLOTS], sizeof(uint32_t));
    if (rank_in_pair() == 0) {
      const uint32_t index = atomicInc(counter, tiles + min(tiles, pair_count()) - 1);
      for (int block = 0; block < GL_PAIR; block++)
        send_to(block, &indices[turn % SLOTS], index, &posted[turn % SLOTS]);
    }
    return read(turn);
  }
#endif
};

template <gl_role ROLE, int WIDTH>
struct Schedule {
  int rows, columns, steps; /* as far as tokens are kept */
  int down, across, band, splits;
  int tiles; /* for pairs */

  __device__ __forceinline__ explicit Schedule(const Extent &extent) {
    constexpr bool SUMS_TOKENS = ROLE == GL_WEIGHT_GRADIENT;
    const int all = SUMS_TOKENS ? extent.depth : extent.rows;
    const int tokens = extent.kept.count ? (int)gl_rows_to_cover(extent.kept, all) : all;
    rows = SUMS_TOKENS ? extent.rows : tokens, columns = extent.columns, band = extent.band;
    steps = ((SUMS_TOKENS ? tokens : extent.depth) + GL_STAGE_DEPTH - 1) / GL_STAGE_DEPTH;
    down = (rows + GL_PAIR_ROWS - 1) / GL_PAIR_ROWS, across = (columns + WIDTH - 1) / WIDTH;
    tiles = tokens > 0 ? down * across : 0, splits = 1;
    if (ROLE != GL_SCORES && tiles > 0 && extent.part_floats >= 2 * part_step())
      splits = gl_best_splits(tiles, steps, extent.part_floats / part_step(), pair_count());
    tiles *= splits;
  }

  __device__ __forceinline__ int64_t part_step() const { return (int64_t)rows * columns; }

  /* Down a band, then across it, then band after band, and last of all split after split. */
  __device__ __forceinline__ Tile tile(unsigned index) const {
    const unsigned split = ROLE == GL_SCORES ? 0 : index / (down * across);
    const unsigned place = index - split * down * across;
    const unsigned top = place / (band * across) * band, within = place - top * across;
    const unsigned height = min(band, down - (int)top);
    const int first = split * steps / splits;
    return {(int)(top + within % height) * GL_PAIR_ROWS + rank_in_pair() * GL_TILE_ROWS,
            (int)(within / height) * WIDTH, (int)split, first,
            (int)((split + 1) * steps / splits) - first};
  }
};

#endif
