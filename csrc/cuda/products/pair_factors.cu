/* From the caller's matrices to the factors and back. A warp takes a row, and a lane
 * eight adjacent elements at a time. On the way in it measures the row, then scales, converts and
 * pads it. On the way back it applies that step's derivative to the factor's gradient, and
 * multiplies by the upstream gradient. */
#include "cuda/device/eights.cuh"
#include "cuda/products/pairs.cuh"

enum { ROWS_PER_BLOCK = GL_BLOCK / WARP };

/* The right side's rows follow the left's. */
struct Place {
  int side;
  int64_t row;
};

GL_INLINE Place place_of_warp(const gl_pairs &pairs) {
  const int64_t row = (int64_t)blockIdx.x * ROWS_PER_BLOCK + threadIdx.x / WARP;
  const int64_t left_rows = pairs.sides[GL_LEFT].padded_rows;
  return row < left_rows ? Place{GL_LEFT, row} : Place{GL_RIGHT, row - left_rows};
}

static bool is_wide(const gl_pairs *pairs) { return pairs->real_dtype == GPULOSS_FLOAT64; }

static gpuloss_status launch_warps(void (*kernel)(gl_pairs), const gl_pairs *pairs,
                                   const gl_context *context) {
  static_assert(GL_PAIR_ALIGNMENT % ROWS_PER_BLOCK == 0, "every warp has a row");
  int64_t rows = 0;
  for (int side = 0; side < pairs->side_count; side++) rows += pairs->sides[side].padded_rows;
  void *arguments[] = {(void *)pairs};
  return gl_launch_kernel((const void *)kernel, blocks_for(rows, ROWS_PER_BLOCK), GL_BLOCK,
                          arguments, 0, context);
}

/* Whether a whole batch that starts at `index` moves in packets. */
GL_INLINE bool is_packed(const gl_view &view, int64_t index) {
  const bool is_half = view.dtype == GPULOSS_FLOAT16 || view.dtype == GPULOSS_BFLOAT16;
  return (is_half || view.dtype == GPULOSS_FLOAT32) && view.column_stride == 1 &&
         ((uintptr_t)view.data + index * (is_half ? 2 : 4)) % sizeof(uint4) == 0;
}

/* With zeros from `end` on. */
template <class real>
GL_INLINE void load_batch(const gl_view &view, int64_t row, int first, int end,
                          real (&values)[EIGHT]) {
  const int64_t index = gl_view_index(&view, row, first);
  float singles[EIGHT];
  if (first + EIGHT <= end && is_packed(view, index)) {
    load_eight(view.data, view.dtype, index, singles);
  } else if (view.dtype == GPULOSS_FLOAT32) {
    /* Testing the dtype for each would leave one load in flight. */
#pragma unroll
    for (int i = 0; i < EIGHT; i++)
      singles[i] = first + i < end ? ((const float *)view.data)[index + i * view.column_stride] : 0;
  } else {
#pragma unroll
    for (int i = 0; i < EIGHT; i++)
      values[i] = first + i < end ? (real)gl_load_view(&view, row, first + i) : 0;
    return;
  }
#pragma unroll
  for (int i = 0; i < EIGHT; i++) values[i] = singles[i];
}

template <class real>
GL_INLINE void store_batch(const gl_view &view, int64_t row, int first, int end,
                           const real (&values)[EIGHT]) {
  const int64_t index = gl_view_index(&view, row, first);
  if (first + EIGHT <= end && is_packed(view, index)) {
    float singles[EIGHT];
#pragma unroll
    for (int i = 0; i < EIGHT; i++) singles[i] = (float)values[i];
    return store_eight(view.data, view.dtype, index, singles);
  }
#pragma unroll
  for (int i = 0; i < EIGHT; i++) {
    if (first + i < end) gl_store_view(&view, row, first + i, values[i]);
  }
}

/* A warp loads, sums and stores in turn, and memory idles for most of that. So it asks the cache
 * for the start of a row that a later wave of blocks will take. */
GL_INLINE void prefetch_later_row(const gl_view &matrix, int64_t row, int64_t rows, int depth) {
  enum { ROWS_AHEAD = 3072, LINE_BYTES = 128 };
  const int bytes = gl_dtype_bytes(matrix.dtype), own = threadIdx.x % WARP * LINE_BYTES;
  if (row + ROWS_AHEAD >= rows || matrix.column_stride != 1 || own >= depth * bytes) return;
  const char *start = (const char *)matrix.data + (row + ROWS_AHEAD) * matrix.row_stride * bytes;
  asm volatile("prefetch.global.L2 [%0];" ::"l"(start + own));
}

/* A warp's row, with zeros from `depth` on. Its first batches stay in registers, so a usual row is
 * read once, and all at once. */
template <class real>
struct Row {
  static constexpr int HELD = sizeof(real) == sizeof(float) ? 2 : 1, STEP = WARP * EIGHT;
  const gl_view matrix;
  const int64_t row;
  const int depth;
  real held[HELD][EIGHT];

  __device__ Row(const gl_view &matrix, int64_t row, int depth)
      : matrix(matrix), row(row), depth(depth) {
#pragma unroll
    for (int batch = 0; batch < HELD; batch++)
      load_batch(matrix, row, first_of(batch), depth, held[batch]);
    if (first_of(HELD) >= depth) return;
    const int64_t next = gl_view_index(&matrix, row, first_of(HELD)) * gl_dtype_bytes(matrix.dtype);
    asm volatile("prefetch.global.L2 [%0];" ::"l"((const char *)matrix.data + next));
  }

  GL_INLINE int first_of(int batch) { return batch * STEP + threadIdx.x % WARP * EIGHT; }

  /* Calls visit(first column, each row's elements...) up to `end`. */
  template <class Visit, class... Rows>
  GL_INLINE void sweep(int end, Visit visit, const Rows &...rows) {
#pragma unroll
    for (int batch = 0; batch < HELD; batch++) {
      if (first_of(batch) < end) visit(first_of(batch), rows.held[batch]...);
    }
    for (int first = first_of(HELD); first < end; first += STEP)
      visit(first, rows.load(first).at...);
  }

  struct Batch {
    real at[EIGHT];
  };

  __device__ __forceinline__ Batch load(int first) const {
    Batch batch;
    load_batch(matrix, row, first, depth, batch.at);
    return batch;
  }

  /* Of its finite elements, in size. */
  __device__ __forceinline__ real largest() const {
    real most = 0;
    const auto compare = [&](int, const auto &values) {
      for (const real value : values) most = isinf(value) ? most : fmax(most, fabs(value));
    };
    sweep(depth, compare, *this);
    combine_lanes<LARGEST, 1>(&most, WARP_LOG2);
    return most;
  }

  __device__ __forceinline__ double length() const {
    const double scale = sizeof(real) == sizeof(double) ? gl_length_scale(largest()) : 1;
    double sum = 0;
    const auto add = [&](int, const auto &values) {
      for (const double value : values) sum += (value * scale) * (value * scale);
    };
    sweep(depth, add, *this);
    combine_lanes<ADD, 1>(&sum, WARP_LOG2);
    return gl_length(sum, scale);
  }
};

template <class Half, class real>
GL_INLINE void split(const real (&values)[EIGHT], float factor, float *high, float *low) {
#pragma unroll
  for (int i = 0; i < EIGHT; i++) {
    high[i] = (float)(Half)((float)values[i] * factor);
    low[i] = (float)values[i] * factor - high[i];
  }
}

template <class real>
GL_INLINE void store_factors(const gl_pairs &pairs, const gl_side &side, int64_t row, int first,
                             const real (&values)[EIGHT], float magnifier) {
  const int depth = (int)pairs.padded_depth;
  const int64_t index = row * depth + first;
  const real zeros[EIGHT] = {};
  if (gl_zeroes_sums(&pairs, &side, row))
    store_batch({side.sums, depth, 1, pairs.real_dtype}, row, first, depth, zeros);
  if (side.values && !side.borrowed)
    store_batch({side.values, depth, 1, pairs.strip_dtype}, row, first, depth, values);
  float high[EIGHT], low[EIGHT];
  if (side.magnified || side.score_halves) split<__half>(values, magnifier, high, low);
  if (side.magnified) store_eight(side.magnified, GPULOSS_FLOAT16, index, high);
  if (side.score_halves) {
#pragma unroll
    for (int part = 0; part < 4; part++)
      store_eight(side.score_halves, GPULOSS_FLOAT16, (4 * row + part) * depth + first,
                  part == 1 ? low : high);
  }
  if (side.gradient_halves) {
    split<__nv_bfloat16>(values, 1, high, low);
    store_eight(side.gradient_halves, GPULOSS_BFLOAT16, index, high);
    store_eight(side.gradient_halves, GPULOSS_BFLOAT16, side.padded_rows * depth + index, low);
  }
}

template <class real>
static __global__ void __launch_bounds__(GL_BLOCK, 4)
    prepare_factors(const __grid_constant__ gl_pairs pairs) {
  const Place place = place_of_warp(pairs);
  const gl_side &side = pairs.sides[place.side];
  const bool is_used = !gl_row_is_unused(&pairs, place.side, place.row);
  const bool is_read = !side.borrowed || side.magnified || gl_measures_rows(&pairs);
  const Row<real> row(side.matrix, place.row, is_used && is_read ? (int)pairs.depth : 0);
  prefetch_later_row(side.matrix, place.row, side.rows, row.depth);
  const double length = gl_measures_rows(&pairs) ? row.length() : is_used;
  const real normalizer = (real)gl_normalizer(&pairs, place.side, place.row, length);
  const float magnifier = (float)(side.units ? gl_magnifier(&pairs, (float)row.largest())
                                             : gl_unit_row_magnifier(&pairs));
  const auto store = [&](int first, const auto &values) {
    real factors[EIGHT];
#pragma unroll
    for (int i = 0; i < EIGHT; i++) factors[i] = normalizer == 0 ? 0 : values[i] * normalizer;
    store_factors(pairs, side, place.row, first, factors, magnifier);
  };
  row.sweep(is_read ? (int)pairs.padded_depth : 0, store, row);
  if (threadIdx.x % WARP != 0) return;
  if (side.units) side.units[place.row] = 1 / magnifier;
  if (blockIdx.x == 0 && threadIdx.x == 0) *pairs.arrivals = 0;
  if (!gl_row_mask_fits(&pairs, place.side, place.row)) reject(GL_BAD_MASK);
  if (!gl_record_row(&pairs, place.side, place.row, length))
    reject("an index in target is out of bounds for the keys or classes");
}

gpuloss_status gl_cuda_prepare(const gl_pairs *pairs, const gl_context *context) {
  return launch_warps(is_wide(pairs) ? prepare_factors<double> : prepare_factors<float>, pairs,
                      context);
}

template <class real>
static __global__ void __launch_bounds__(GL_BLOCK, 3)
    write_gradients(const __grid_constant__ gl_pairs pairs) {
  if (blockIdx.x == 0 && threadIdx.x == 0) gl_store_number_gradients(&pairs);
  const Place place = place_of_warp(pairs);
  const gl_side &side = pairs.sides[place.side];
  if (!side.trained || place.row >= side.rows) return;
  const int depth = (int)pairs.depth;
  const bool is_measured = pairs.normalizes && !gl_row_is_unused(&pairs, place.side, place.row);
  const Row<real> row(side.matrix, place.row, is_measured ? depth : 0);
  const Row<real> sums({side.sums, pairs.padded_depth, 1, pairs.real_dtype}, place.row, depth);
  prefetch_later_row(row.matrix, place.row, side.rows, row.depth);
  prefetch_later_row(sums.matrix, place.row, side.rows, depth);
  const real outer = (real)gl_sum_multiplier(&pairs, 1), factor = gl_sum_factor(&side, place.row);
  const double length = is_measured ? row.length() : 0;
  const real normalizer = (real)gl_normalizer(&pairs, place.side, place.row, length);
  real along = 0;
  const auto add = [&](int, const auto &values, const auto &own) {
#pragma unroll
    for (int i = 0; i < EIGHT; i++) along += values[i] * normalizer * own[i];
  };
  if (gl_is_projected(&pairs, length)) {
    row.sweep(depth, add, row, sums);
    combine_lanes<ADD, 1>(&along, WARP_LOG2);
  }
  const auto store = [&](int first, const auto &values, const auto &own) {
    real gradient[EIGHT];
#pragma unroll
    for (int i = 0; i < EIGHT; i++) {
      const real across = own[i] - along * (values[i] * normalizer);
      gradient[i] = outer == 0 || normalizer == 0 ? 0 : across * factor * outer * normalizer;
    }
    store_batch(side.gradient, place.row, first, depth, gradient);
  };
  row.sweep(depth, store, row, sums);
}

gpuloss_status gl_cuda_write_gradients(const gl_pairs *pairs, const gl_context *context) {
  return launch_warps(is_wide(pairs) ? write_gradients<double> : write_gradients<float>, pairs,
                      context);
}
