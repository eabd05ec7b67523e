/* The products whose epilogue only stores: float32 logits, and the gradients of the input and the
 * weight. A product that is split along its depth stores float32 parts, which a second kernel adds
 * up in their order. */
#include "cuda/hopper/products.cuh"
#include "cuda/hopper/slabs.cuh"

struct Store {
  gl_matrix out;
  bool accumulates;
  const float *bias;
  gl_row_map placed;
  gl_parts *parts; /* NULL if it cannot be split */

  __host__ __device__ float *first_part() const {
    return (float *)((char *)parts + GL_PARTS_OFFSET);
  }

#ifdef GL_HAS_WGMMA
  __device__ __forceinline__ void announce(int splits, int64_t step) const {
    if (parts) *parts = {splits > 1 ? splits : 0, step};
  }

  GL_INLINE int fetch(int, int) { return 0; }

  template <class T>
  __device__ __forceinline__ void finish(const typename T::Order &order, const Slab &slab, int,
                                         float (&sums)[T::WIDTH / 2]) const {
    using Half = typename T::Half;
    if (T::ROLE != GL_SCORES && order.splits > 1) {
      float *part = first_part() + slab.split * order.part_step();
      const Lines<float, T::WIDTH> lines(slab, part, order.columns, order.rows, order.columns);
      return store_floats(slab, lines, false, sums);
    }
    if (T::ROLE == GL_SCORES && bias) add_bias(slab, bias, order.columns, sums);
    if (T::ROLE == GL_INPUT_GRADIENT && placed.factors) multiply_rows(slab, order.rows, sums);
    if (T::ROLE == GL_SCORES || out.dtype == GPULOSS_FLOAT32)
      return store_floats(slab, lines_of<T, float>(order, slab), accumulates, sums);
    const auto lines = lines_of<T, Half>(order, slab);
    if constexpr (T::ROLE == GL_WEIGHT_GRADIENT) {
      if (accumulates) return add_and_store(slab, lines, sums);
    }
    store_halves<Half>(slab, lines, sums);
  }

  template <class T, class Element>
  __device__ __forceinline__ auto lines_of(const typename T::Order &order, const Slab &slab) const {
    const Lines<Element, T::WIDTH> lines(slab, out.data, out.strides[0], order.rows, order.columns);
    if constexpr (T::ROLE == GL_INPUT_GRADIENT) {
      return PlacedLines<Element, T::WIDTH>(lines, slab, placed.order);
    } else {
      return lines;
    }
  }

  template <int COUNT>
  __device__ __forceinline__ void multiply_rows(const Slab &slab, int rows,
                                                float (&sums)[COUNT]) const {
    float factors[2];
    for (int h = 0; h < 2; h++)
      factors[h] = own_row(slab, h) < rows ? ((const float *)placed.factors)[own_row(slab, h)] : 0;
#pragma unroll
    for (int i = 0; i < COUNT; i++) sums[i] *= factors[row_of_sum(i)];
  }

  /* The cache could add halves too, but would round twice. As many loads start together as there
   * are registers for. */
  template <class Half, int WIDTH>
  __device__ __forceinline__ void add_and_store(const Slab &slab, const Lines<Half, WIDTH> &lines,
                                                float (&sums)[WIDTH / 2]) const {
    constexpr int BOXES = Lines<Half, WIDTH>::BOXES;
    uint4 old[BOXES][LANE_ROWS];
#pragma unroll
    for (int box = 0; box < BOXES; box++) {
#pragma unroll
      for (int later = box; later < BOXES; later++) {
        if (box == (slab.index > 0 ? 0 : min(later, 1))) load_halves(lines, later, old[later]);
      }
      add_halves<Half>(slab, old[box], box, sums);
      to_pieces<Half>(slab, box, sums, old[box]);
      store_pieces(lines, box, old[box]);
    }
  }
#endif
};

template <class Half>
static gpuloss_status launch_store(const gl_product &product, size_t part_bytes, const Store &store,
                                   const gl_context *context) {
  const gl_tiling tiling = tiling_of(product);
  const auto launch =
      product.role == GL_SCORES            ? launch_product<Tiling<Half, GL_SCORES>, Store>
      : product.role == GL_WEIGHT_GRADIENT ? launch_product<Tiling<Half, GL_WEIGHT_GRADIENT>, Store>
      : tiling.width == 192 ? launch_product<Tiling<Half, GL_INPUT_GRADIENT, 192>, Store>
      : tiling.width == 224 ? launch_product<Tiling<Half, GL_INPUT_GRADIENT, 224>, Store>
                            : launch_product<Tiling<Half, GL_INPUT_GRADIENT, 256>, Store>;
  return launch(product, tiling.band, part_bytes, store, context);
}

gpuloss_status gl_hopper_multiply(const gl_product *product, const gl_context *context) {
  const bool may_split =
      product->role == GL_INPUT_GRADIENT ||
      (product->role == GL_WEIGHT_GRADIENT && tiling_of(*product).scratch_bytes > GL_PARTS_OFFSET);
  const bool adds_bias = !product->accumulates && product->bias.dtype != GPULOSS_ABSENT;
  const Store store = {product->out, product->accumulates,
                       adds_bias ? (const float *)product->bias.data : nullptr, product->placed,
                       may_split ? (gl_parts *)product->scratch : nullptr};
  const size_t part_bytes = may_split ? product->scratch_bytes - GL_PARTS_OFFSET : 0;
  const auto launch =
      product->a.dtype == GPULOSS_FLOAT16 ? launch_store<__half> : launch_store<__nv_bfloat16>;
  GL_TRY(launch(*product, part_bytes, store, context));
  if (!may_split) return GPULOSS_OK;
  /* It also gives the dropped tokens their zeros. */
  const int64_t rows = product->a.sizes[0], columns = product->b.sizes[1];
  const gl_move merge = {{store.first_part(), {rows, columns}, {columns, 1}, GPULOSS_FLOAT32},
                         product->out,
                         GL_SCATTER,
                         product->placed,
                         store.parts,
                         product->accumulates};
  return gl_cuda_move_rows(&merge, context);
}

gpuloss_status gl_hopper_count_pairs(const gl_context *context, int32_t *pairs) {
  static std::atomic<int> known[GL_MAX_GPUS];
  gl_gpu gpu;
  GL_TRY(gl_current_gpu(context, &gpu));
  *pairs = known[gpu.index];
  if (*pairs > 0 || gpu.major_version != 9 || !GL_TOOLKIT_HAS_CLUSTERS) return GPULOSS_OK;
  using Any = Tiling<__nv_bfloat16, GL_SCORES>;
  cudaLaunchAttribute cluster;
  cudaLaunchConfig_t launch;
  GL_TRY(gl_check_cuda(describe_launch<Any, Store>(1, context, &cluster, &launch), context));
  GL_TRY(gl_check_cuda(cudaOccupancyMaxActiveClusters(pairs, hopper_product<Any, Store>, &launch),
                       context));
  known[gpu.index] = *pairs;
  return GPULOSS_OK;
}
