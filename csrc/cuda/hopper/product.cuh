/* A matrix product of halves on Hopper, which hands its float32 sums to an epilogue.
 *
 * Pairs of blocks stay on the GPU, and draw the tiles of the result one by one. A pair's two tiles
 * lie above each other, so each block copies half of their right factor, for both.
 *
 * In a block, one thread starts the copies into a ring of stages, each 64 deep. Two crews multiply
 * what has arrived, and free the stage when the tensor cores have read it. The crews either share
 * each tile, or take turns: one then runs its epilogue while the other multiplies the next tile.
 *
 * No block waits for one outside its pair, and every sum has a fixed order. */
#ifndef GL_CUDA_HOPPER_PRODUCT_CUH
#define GL_CUDA_HOPPER_PRODUCT_CUH

#include "cuda/device/sums.cuh"
#include "cuda/device/tensor_cores.cuh"
#include "cuda/hopper/schedule.cuh"

enum { CREWS = 2, PRODUCT_THREADS = (CREWS + 1) * CREW, WARP_ROWS = 16 };

template <class HalfType, gl_role PRODUCT, int TILE_WIDTH = GL_TURNS_WIDTH>
struct Tiling {
  using Half = HalfType;
  using Order = Schedule<PRODUCT, TILE_WIDTH>;
  static constexpr gl_role ROLE = PRODUCT;
  static constexpr int WIDTH = TILE_WIDTH;
  static constexpr bool TURNS = ROLE != GL_INPUT_GRADIENT;
  /* A factor's lines in memory run along the depth, or across it. */
  static constexpr bool A_ACROSS = ROLE == GL_WEIGHT_GRADIENT, B_ACROSS = ROLE != GL_SCORES;
  static constexpr int SLABS = TURNS ? 2 : 1; /* of 64 rows, in a crew's registers */
  static constexpr int B_BOXES = (WIDTH + BOX_WIDTH - 1) / BOX_WIDTH;
  static constexpr int STAGES = B_BOXES > 3 ? 4 : 5;
  static constexpr int A_BOX_LINES = A_ACROSS ? GL_STAGE_DEPTH : GL_TILE_ROWS;
  static constexpr int B_BOX_LINES = (B_ACROSS ? GL_STAGE_DEPTH : WIDTH) / GL_PAIR;
  static_assert(B_ACROSS || WIDTH % BOX_WIDTH == 0, "the copies fill a stage");
};

struct Box {
  char lines[64][BOX_LINE_BYTES];
};

/* Where a warp rearranges its results, to store whole lines. */
struct Tray {
  uint4 pieces[WARP_ROWS][BOX_LINE_BYTES / sizeof(uint4)];
};

template <class T>
struct Ring {
  struct Stage {
    Box a[GL_TILE_ROWS / 64], b[T::B_BOXES];
  } stages[T::STAGES];
  Tray trays[CREWS * CREW / WARP];
  uint64_t filled[T::STAGES], freed[T::STAGES];
  Tickets tickets;
};

struct Factors {
  CUtensorMap a, b;
};

/* What an epilogue gets with one warp's sums. */
struct Slab {
  int row, column; /* the first of each */
  int split;
  int index; /* among the warp's slabs */
  Tray &tray;
};

/* Such an epilogue then gets all of a warp's slabs once more. */
template <class Epilogue>
constexpr bool SUMS_COLUMNS = false;

#ifdef GL_HAS_WGMMA

template <int STAGES>
struct RingPlace {
  int stage = 0, parity = 0;

  __device__ __forceinline__ void advance() {
    if (++stage == STAGES) stage = 0, parity ^= 1;
  }

  __device__ __forceinline__ void skip(int steps) {
    parity ^= (stage + steps) / STAGES & 1;
    stage = (stage + steps) % STAGES;
  }
};

template <class T>
GL_INLINE void copy_stage(const Factors &factors, const Tile &tile, int depth,
                          typename Ring<T>::Stage &stage, const uint64_t *filled) {
  const int own_lines = rank_in_pair() * T::B_BOX_LINES;
  expect_bytes(filled, sizeof stage);
  if constexpr (T::A_ACROSS) {
    copy_box(factors.a, depth, tile.row, &stage.a[0], filled);
    copy_box(factors.a, depth, tile.row + BOX_WIDTH, &stage.a[1], filled);
  } else {
    copy_box(factors.a, tile.row, depth, stage.a, filled);
  }
  if constexpr (T::B_ACROSS) {
#pragma unroll
    for (int i = 0; i < T::B_BOXES; i++)
      copy_box_to_pair(factors.b, depth + own_lines, tile.column + i * BOX_WIDTH,
                       stage.b[i].lines[own_lines], filled);
  } else {
    copy_box_to_pair(factors.b, tile.column + own_lines, depth,
                     (char *)stage.b + own_lines * BOX_LINE_BYTES, filled);
  }
}

template <class T>
GL_INLINE void copy_tiles(const Factors &factors, const typename T::Order &schedule,
                          uint32_t *counter, Ring<T> &ring) {
  RingPlace<T::STAGES> place;
  for (unsigned turn = 0;; turn++) {
    const int index = ring.tickets.draw(turn, counter, schedule.tiles);
    if (index >= schedule.tiles) return;
    const Tile tile = schedule.tile(index);
    for (int step = 0; step < tile.steps; step++, place.advance()) {
      await_round(&ring.freed[place.stage], place.parity ^ 1);
      copy_stage<T>(factors, tile, (tile.first_step + step) * GL_STAGE_DEPTH,
                    ring.stages[place.stage], &ring.filled[place.stage]);
    }
  }
}

/* Both blocks write to a stage, so each hears from the warps of both. */
GL_INLINE void free_stage(const uint64_t *freed) {
  if (threadIdx.x % WARP < GL_PAIR) arrive_in(threadIdx.x % WARP, freed);
}

/* Returns with the last batch unfinished, and with its stage. */
template <class T>
GL_INLINE int multiply_tile(Ring<T> &ring, RingPlace<T::STAGES> &place, int steps, int first_slab,
                            float (&sums)[T::SLABS][T::WIDTH / 2]) {
  int earlier = 0;
#pragma unroll 1
  for (int step = 0; step < steps; step++, place.advance()) {
    const auto &stage = ring.stages[place.stage];
    const uint64_t a = factor_at<T::A_ACROSS>(&stage.a[first_slab]);
    const uint64_t b = factor_at<T::B_ACROSS>(stage.b);
    await_round(&ring.filled[place.stage], place.parity);
    open_batch();
#pragma unroll
    for (int k = 0; k < GL_STAGE_DEPTH / INSTRUCTION_DEPTH; k++) {
#pragma unroll
      for (int slab = 0; slab < T::SLABS; slab++)
        multiply_add<typename T::Half, T::A_ACROSS, T::B_ACROSS>(
            sums[slab], a + slab * (sizeof(Box) >> 4) + k * FACTOR_STEP<T::A_ACROSS>,
            b + k * FACTOR_STEP<T::B_ACROSS>);
    }
    close_batch();
    await_batches<1>();
    if (step > 0) free_stage(&ring.freed[earlier]);
    earlier = place.stage;
  }
  return earlier;
}

/* A crew that looked at the ring before its turn could mistake an older round for its own. */
GL_INLINE void await_turn(int crew) {
  asm volatile("bar.sync %0, %1;" ::"r"(1 + crew), "n"(CREWS * CREW) : "memory");
}
GL_INLINE void pass_turn(int crew) {
  asm volatile("bar.arrive %0, %1;" ::"r"(2 - crew), "n"(CREWS * CREW) : "memory");
}

template <class T, class Epilogue>
GL_INLINE void multiply_tiles(const typename T::Order &schedule, const Epilogue &epilogue,
                              Ring<T> &ring, int warp) {
  const int crew = warp / (CREW / WARP), first_slab = T::TURNS ? 0 : crew;
  RingPlace<T::STAGES> place;
  for (unsigned turn = 0;; turn++) {
    const int index = __shfl_sync(~0u, ring.tickets.read(turn), 0);
    const bool is_own = !T::TURNS || turn % CREWS == crew, waits = T::TURNS && is_own && turn > 0;
    if (index >= schedule.tiles) {
      if (waits) await_turn(crew); /* the other has passed it all the same */
      return;
    }
    const Tile tile = schedule.tile(index);
    if (!is_own) {
      place.skip(tile.steps);
      continue;
    }
    const int row = tile.row + first_slab * CREW_ROWS + warp % (CREW / WARP) * WARP_ROWS;
    const auto fetched = epilogue.fetch(row, tile.column);
    float sums[T::SLABS][T::WIDTH / 2] = {};
    for (auto &slab : sums) pin(slab);
    if (waits) await_turn(crew);
    const int last_stage = multiply_tile<T>(ring, place, tile.steps, first_slab, sums);
    if (T::TURNS) pass_turn(crew);
    await_batches<0>();
    free_stage(&ring.freed[last_stage]);
    for (auto &slab : sums) pin(slab);
#pragma unroll
    for (int slab = 0; slab < T::SLABS; slab++) {
      const Slab own = {row + slab * CREW_ROWS, tile.column, tile.split, slab, ring.trays[warp]};
      epilogue.template finish<T>(schedule, own, fetched, sums[slab]);
    }
    if constexpr (SUMS_COLUMNS<Epilogue>)
      epilogue.finish_columns({row, tile.column, tile.split, 0, ring.trays[warp]}, fetched, sums);
  }
}

#endif

#define ONE_BLOCK_EACH __launch_bounds__(PRODUCT_THREADS, 1)

/* An epilogue has three steps. One thread of the grid `announce`s the splits. Each warp can `fetch`
 * something for its rows and columns before a tile's product, and gets it back to `finish` each of
 * its slabs.
 */
template <class T, class Epilogue>
static __global__ void ONE_BLOCK_EACH hopper_product(const __grid_constant__ Factors factors,
                                                     const __grid_constant__ Extent extent,
                                                     const __grid_constant__ Epilogue epilogue) {
#ifdef GL_HAS_WGMMA
  extern __shared__ __align__(1024) char ring_bytes[];
  Ring<T> &ring = *(Ring<T> *)ring_bytes;
  const typename T::Order schedule(extent);
  if (blockIdx.x == 0 && threadIdx.x == 0) epilogue.announce(schedule.splits, schedule.part_step());
  if (own_pair() >= schedule.tiles) return;
  if (threadIdx.x < T::STAGES) {
    open_barrier(&ring.filled[threadIdx.x], 1);
    open_barrier(&ring.freed[threadIdx.x], GL_PAIR * CREWS / T::SLABS * CREW / WARP);
  }
  if (threadIdx.x < Tickets::SLOTS) open_barrier(&ring.tickets.posted[threadIdx.x], 1);
  sync_cluster();
  const int warp = __shfl_sync(~0u, threadIdx.x / WARP, 0); /* now known to be uniform */
  if (warp >= CREWS * CREW / WARP) {
    shrink_to<40>();
    if (threadIdx.x == CREWS * CREW) copy_tiles<T>(factors, schedule, extent.tickets, ring);
    sync_cluster(); /* the other block may still signal to this one */
  } else {
    grow_to<232>();
    multiply_tiles<T>(schedule, epilogue, ring, warp);
    sync_cluster();
  }
#endif
}

template <class T, class Epilogue>
static cudaError_t describe_launch(int pairs, const gl_context *context,
                                   cudaLaunchAttribute *cluster, cudaLaunchConfig_t *launch) {
  *cluster = {cudaLaunchAttributeClusterDimension};
  cluster->val.clusterDim = {GL_PAIR, 1, 1};
  *launch = {
      GL_PAIR * pairs, PRODUCT_THREADS, sizeof(Ring<T>), (cudaStream_t)context->stream, cluster, 1};
  return cudaFuncSetAttribute(hopper_product<T, Epilogue>,
                              cudaFuncAttributeMaxDynamicSharedMemorySize, sizeof(Ring<T>));
}

static gl_lines lines_of(const gl_matrix &matrix, bool are_columns) {
  return {matrix.data, matrix.sizes[are_columns], matrix.sizes[!are_columns],
          matrix.strides[are_columns]};
}

template <class T, class Epilogue>
static gpuloss_status launch_product(const gl_product &product, int band, size_t part_bytes,
                                     const Epilogue &epilogue, const gl_context *context) {
  Factors factors;
  GL_TRY(gl_map_boxes(lines_of(product.a, T::A_ACROSS), T::A_BOX_LINES, context, &factors.a));
  GL_TRY(gl_map_boxes(lines_of(product.b, !T::B_ACROSS), T::B_BOX_LINES, context, &factors.b));
  const Extent extent = {(int)product.a.sizes[0],
                         (int)product.b.sizes[1],
                         (int)product.a.sizes[1],
                         band,
                         product.kept,
                         product.tickets,
                         (int64_t)(part_bytes / sizeof(float))};
  cudaLaunchAttribute cluster;
  cudaLaunchConfig_t launch;
  GL_TRY(gl_check_cuda(describe_launch<T, Epilogue>(product.pairs, context, &cluster, &launch),
                       context));
  return gl_check_cuda(
      cudaLaunchKernelEx(&launch, hopper_product<T, Epilogue>, factors, extent, epilogue), context);
}

static gl_tiling tiling_of(const gl_product &product) {
  return gl_choose_tiling(product.role, product.a.sizes[0], product.b.sizes[1], product.a.sizes[1],
                          product.pairs);
}

#endif
