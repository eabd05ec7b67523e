/* How an epilogue finds and stores the sums of its warp. tensor_cores.cuh has their layout. */
#ifndef GL_CUDA_HOPPER_SLABS_CUH
#define GL_CUDA_HOPPER_SLABS_CUH

#include "cuda/device/tile.cuh"
#include "cuda/hopper/product.cuh"

#ifdef GL_HAS_WGMMA

enum { QUAD = 4 }; /* the lanes that share a row */

GL_INLINE int own_row(const Slab &slab, int h) {
  return slab.row + threadIdx.x % WARP / QUAD + 8 * h;
}
GL_INLINE int own_column(const Slab &slab) { return slab.column + threadIdx.x % QUAD * 2; }

/* Of sums[i]: its row, and how far its column lies from the lane's first. */
GL_INLINE constexpr int row_of_sum(int i) { return i / 2 % 2; }
GL_INLINE constexpr int offset_of_sum(int i) { return i / 4 * 8 + i % 2; }

template <class Half>
GL_INLINE uint32_t pack_pair(float low, float high) {
  uint32_t word;
  if constexpr (std::is_same_v<Half, __half>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  }
  return word;
}

template <class Half>
GL_INLINE float unpack(uint32_t word, int e) {
  if constexpr (std::is_same_v<Half, __half>) return GL_HALF_TO_DOUBLE((uint16_t)(word >> 16 * e));
  return gl_bfloat16_in(word, e);
}

/* Sums pass through the tray, a box of 128 bytes a row at a time, so that a warp moves whole lines.
 * In memory a lane has the same 16-byte piece of four rows. */
enum { PIECES = 8, LANE_ROWS = WARP_ROWS * PIECES / WARP };

GL_INLINE int own_piece() { return threadIdx.x % PIECES; }
GL_INLINE int line_of_lane(int k) { return threadIdx.x % WARP / PIECES + LANE_ROWS * k; }

/* A slab's rows in memory. Its columns are rounded up to whole pieces. */
template <class Element, int WIDTH>
struct Lines {
  static constexpr int BOX = BOX_LINE_BYTES / sizeof(Element), BOXES = (WIDTH + BOX - 1) / BOX;
  Element *first; /* this lane's piece of its first row and box */
  int64_t stride;
  int rows, columns; /* from that piece on */

  __device__ __forceinline__ Lines(const Slab &slab, void *data, int64_t row_stride, int all_rows,
                                   int all_columns) {
    const int row = opaque(slab.row) + line_of_lane(0), offset = own_piece() * BOX / PIECES;
    first = (Element *)data + row * row_stride + slab.column + offset;
    stride = row_stride, rows = all_rows - row;
    columns = min(all_columns - slab.column, WIDTH) - offset;
  }

  __device__ __forceinline__ bool has(int k, int box) const {
    return (LANE_ROWS * k < rows) & (box * BOX < columns);
  }
  __device__ __forceinline__ uint4 *at(int k, int box) const {
    return (uint4 *)(first + LANE_ROWS * k * stride + box * BOX);
  }
};

/* The same for rows that go where `order` says, or nowhere if they are dropped. */
template <class Element, int WIDTH>
struct PlacedLines : Lines<Element, WIDTH> {
  int64_t shifts[LANE_ROWS];
  bool kept[LANE_ROWS];

  __device__ __forceinline__ PlacedLines(const Lines<Element, WIDTH> &lines, const Slab &slab,
                                         const int64_t *order)
      : Lines<Element, WIDTH>(lines) {
#pragma unroll
    for (int k = 0; k < LANE_ROWS; k++) {
      const int row = slab.row + line_of_lane(k);
      const int64_t own = LANE_ROWS * k < lines.rows ? order[row] : -1;
      kept[k] = own >= 0, shifts[k] = (own - row) * lines.stride * (int)sizeof(Element);
    }
  }

  __device__ __forceinline__ bool has(int k, int box) const {
    return kept[k] & Lines<Element, WIDTH>::has(k, box);
  }
  __device__ __forceinline__ uint4 *at(int k, int box) const {
    return (uint4 *)((char *)Lines<Element, WIDTH>::at(k, box) + shifts[k]);
  }
};

/* Where a lane finds its piece of halves, and where it names a row of an 8 x 8 matrix of them. */
GL_INLINE uint4 &half_piece(const Slab &slab, int k) {
  return slab.tray.pieces[line_of_lane(k)][own_piece() ^ line_of_lane(k) % 8];
}
GL_INLINE uint32_t matrix_row(const Slab &slab, int sixteen) {
  const int lane = threadIdx.x % WARP;
  return shared_address(&slab.tray.pieces[lane % WARP_ROWS][(2 * sixteen + lane / 16) ^ lane % 8]);
}

/* Rounds a box's sums, and returns this lane's pieces of them. */
template <class Half, int COUNT>
GL_INLINE void to_pieces(const Slab &slab, int box, const float (&sums)[COUNT],
                         uint4 (&pieces)[LANE_ROWS]) {
#pragma unroll
  for (int sixteen = 0; sixteen < 4 && 32 * box + 8 * sixteen < COUNT; sixteen++) {
    const float *own = sums + 32 * box + 8 * sixteen;
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                     matrix_row(slab, sixteen)),
                 "r"(pack_pair<Half>(own[0], own[1])), "r"(pack_pair<Half>(own[2], own[3])),
                 "r"(pack_pair<Half>(own[4], own[5])), "r"(pack_pair<Half>(own[6], own[7]))
                 : "memory");
  }
  __syncwarp();
#pragma unroll
  for (int k = 0; k < LANE_ROWS; k++) pieces[k] = half_piece(slab, k);
  __syncwarp();
}

/* Without a branch, which would make each store wait for its own piece in turn. */
GL_INLINE void store_if(bool is_wanted, uint4 *place, uint4 piece) {
  asm volatile(
      "{ .reg .pred wanted; setp.ne.b32 wanted, %0, 0;\n"
      "@wanted st.global.cs.v4.b32 [%1], {%2, %3, %4, %5}; }" ::"r"((int)is_wanted),
      "l"(place), "r"(piece.x), "r"(piece.y), "r"(piece.z), "r"(piece.w)
      : "memory");
}

template <class Target>
GL_INLINE void store_pieces(const Target &lines, int box, const uint4 (&pieces)[LANE_ROWS]) {
#pragma unroll
  for (int k = 0; k < LANE_ROWS; k++) store_if(lines.has(k, box), lines.at(k, box), pieces[k]);
}

/* All boxes pass the tray before the first is stored, so that the warp waits for it once. */
template <class Half, class Target, int COUNT>
GL_INLINE void store_halves(const Slab &slab, const Target &lines, const float (&sums)[COUNT]) {
  uint4 pieces[Target::BOXES][LANE_ROWS];
#pragma unroll
  for (int box = 0; box < Target::BOXES; box++) to_pieces<Half>(slab, box, sums, pieces[box]);
#pragma unroll
  for (int box = 0; box < Target::BOXES; box++) store_pieces(lines, box, pieces[box]);
}

template <class Half, int WIDTH>
GL_INLINE void load_halves(const Lines<Half, WIDTH> &lines, int box, uint4 (&pieces)[LANE_ROWS]) {
#pragma unroll
  for (int k = 0; k < LANE_ROWS; k++)
    pieces[k] = lines.has(k, box) ? __ldcs(lines.at(k, box)) : uint4{};
}

/* Adds what load_halves gave to the box's sums. */
template <class Half, int COUNT>
GL_INLINE void add_halves(const Slab &slab, const uint4 (&pieces)[LANE_ROWS], int box,
                          float (&sums)[COUNT]) {
#pragma unroll
  for (int k = 0; k < LANE_ROWS; k++) half_piece(slab, k) = pieces[k];
  __syncwarp();
#pragma unroll
  for (int sixteen = 0; sixteen < 4; sixteen++) {
    uint32_t words[4];
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(matrix_row(slab, sixteen))
                 : "memory");
#pragma unroll
    for (int i = 0; i < 8; i++)
      sums[32 * box + 8 * sixteen + i] += unpack<Half>(words[i / 2], i % 2);
  }
  __syncwarp();
}

/* If it `adds`, the cache does that. Each element gets one addend a launch, so bits repeat. */
template <class Target, int COUNT>
GL_INLINE void store_floats(const Slab &slab, const Target &lines, bool adds,
                            const float (&sums)[COUNT]) {
  const int lane = threadIdx.x % WARP;
  const auto piece_at = [&](int row, int piece) {
    return &slab.tray.pieces[row][piece ^ row % 4 * 2];
  };
#pragma unroll
  for (int box = 0; box < lines.BOXES; box++) {
#pragma unroll
    for (int i = 0; i < 16; i += 2) {
      uint4 *piece = piece_at(lane / QUAD + 8 * row_of_sum(i), i / 4 * 2 + lane % QUAD / 2);
      ((float2 *)piece)[lane % 2] = make_float2(sums[16 * box + i], sums[16 * box + i + 1]);
    }
    __syncwarp();
    uint4 pieces[LANE_ROWS];
#pragma unroll
    for (int k = 0; k < LANE_ROWS; k++) pieces[k] = *piece_at(line_of_lane(k), own_piece());
    __syncwarp();
    if (!adds) store_pieces(lines, box, pieces);
#pragma unroll
    for (int k = 0; k < LANE_ROWS; k++) {
      float4 addend;
      memcpy(&addend, &pieces[k], sizeof addend);
      if (adds && lines.has(k, box)) atomicAdd((float4 *)lines.at(k, box), addend);
    }
  }
}

template <int COUNT>
GL_INLINE void add_bias(const Slab &slab, const float *bias, int columns, float (&sums)[COUNT]) {
  const int left = columns - own_column(slab);
  bias += own_column(slab);
#pragma unroll
  for (int i = 0; i < COUNT; i++) {
    if (row_of_sum(i) > 0) continue;
    const float addend = offset_of_sum(i) < left ? __ldg(bias + offset_of_sum(i)) : 0;
    sums[i] += addend, sums[i + 2] += addend;
  }
}

#endif
#endif
