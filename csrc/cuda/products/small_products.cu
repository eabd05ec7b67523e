/* float32 products that are so small that a library's call would take longer than they do. A block
 * owns a square of the result. It multiplies slabs of both factors in shared memory, while the next
 * slabs are on their way into registers. */
#include <algorithm>

#include "cuda/products/pairs.cuh"

enum { EDGE = 32, DEPTH = 64, SIDE = 16, LOADS = EDGE * DEPTH / GL_BLOCK, MOST_PRODUCTS = 2 };
static_assert(SIDE * SIDE == GL_BLOCK && EDGE == 2 * SIDE, "a thread has two by two results");

struct Products {
  gl_product at[MOST_PRODUCTS];
  int count;
};

/* EDGE rows of a, or columns of b, by DEPTH of the summed axis. */
struct Slab {
  const float *data;
  int size, depth, stride, depth_stride;
  float held[LOADS];

  /* Adjacent threads take adjacent elements in memory. */
  __device__ __forceinline__ int2 place(int i) const {
    const int index = i * GL_BLOCK + threadIdx.x;
    return depth_stride == 1 ? make_int2(index / DEPTH, index % DEPTH)
                             : make_int2(index % EDGE, index / EDGE);
  }

  __device__ __forceinline__ void load(int start) {
#pragma unroll
    for (int i = 0; i < LOADS; i++) {
      const int2 at = place(i);
      const bool inside = at.x < size && start + at.y < depth;
      held[i] = inside ? data[at.x * stride + (start + at.y) * depth_stride] : 0;
    }
  }

  __device__ __forceinline__ void share(float (*tile)[EDGE + 2]) const {
#pragma unroll
    for (int i = 0; i < LOADS; i++) tile[place(i).y][place(i).x] = held[i];
  }
};

GL_INLINE Slab slab_of(const gl_matrix &matrix, int axis, int first) {
  const int stride = (int)matrix.strides[axis];
  return {(const float *)matrix.data + first * stride, (int)matrix.sizes[axis] - first,
          (int)matrix.sizes[!axis], stride, (int)matrix.strides[!axis]};
}

/* Products that add to one matrix do so in order, since each element has the same thread. */
static __global__ void __launch_bounds__(GL_BLOCK, 2)
    multiply_small(const __grid_constant__ Products products) {
  __shared__ __align__(8) float a_tile[DEPTH][EDGE + 2], b_tile[DEPTH][EDGE + 2];
  const int top = blockIdx.x * EDGE, left = blockIdx.y * EDGE;
  const int y = threadIdx.x / SIDE * 2, x = threadIdx.x % SIDE * 2;
  for (int index = 0; index < products.count; index++) {
    const gl_product &product = products.at[index];
    Slab a = slab_of(product.a, 0, top), b = slab_of(product.b, 1, left);
    if (a.size <= 0 || b.size <= 0) continue;
    float totals[2][2] = {};
    a.load(0);
    b.load(0);
    for (int start = 0; start < a.depth; start += DEPTH) {
      __syncthreads(); /* the last tiles are read before they are replaced */
      a.share(a_tile);
      b.share(b_tile);
      __syncthreads(); /* and the new ones are complete */
      a.load(start + DEPTH);
      b.load(start + DEPTH);
      float sums[2][2] = {};
#pragma unroll 16
      for (int k = 0; k < DEPTH; k++) {
        const float2 down = *(const float2 *)&a_tile[k][y], across = *(const float2 *)&b_tile[k][x];
        for (int i = 0; i < 4; i++)
          sums[i / 2][i % 2] += (i / 2 ? down.y : down.x) * (i % 2 ? across.y : across.x);
      }
      for (int i = 0; i < 4; i++) totals[i / 2][i % 2] += sums[i / 2][i % 2];
    }
    for (int i = 0; i < 4; i++) {
      const int row = y + i / 2, column = x + i % 2;
      if (row >= a.size || column >= b.size) continue;
      float *out = (float *)product.out.data + (top + row) * product.out.strides[0] + left + column;
      *out = totals[i / 2][i % 2] + (product.accumulates ? *out : 0);
    }
  }
}

gpuloss_status gl_cuda_multiply_small(const gl_product *products, int count,
                                      const gl_context *context) {
  Products all = {{}, count};
  dim3 blocks(1, 1);
  for (int i = 0; i < count; i++) {
    all.at[i] = products[i];
    blocks.x = std::max(blocks.x, blocks_for(products[i].out.sizes[0], EDGE));
    blocks.y = std::max(blocks.y, blocks_for(products[i].out.sizes[1], EDGE));
  }
  void *arguments[] = {&all};
  return gl_launch_kernel((const void *)multiply_small, blocks, GL_BLOCK, arguments, 0, context);
}
