/* From the caller's matrices to the factors and back. A warp takes a row. On the way in it measures
 * the row, then scales, converts and pads it. On the way back it applies that step's derivative to
 * the factor's gradient, and multiplies by the upstream gradient. */
#include "cuda/products/pairs.cuh"

enum { ROWS_PER_BLOCK = GL_BLOCK / WARP, ELEMENTS_IN_FLIGHT = 8 };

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

static gpuloss_status launch_warps(void (*kernel)(gl_pairs), const gl_pairs *pairs,
                                   const gl_context *context) {
  static_assert(GL_PAIR_ALIGNMENT % ROWS_PER_BLOCK == 0, "every warp has a row");
  int64_t rows = 0;
  for (int side = 0; side < pairs->side_count; side++) rows += pairs->sides[side].padded_rows;
  void *arguments[] = {(void *)pairs};
  return gl_launch_kernel((const void *)kernel, blocks_for(rows, ROWS_PER_BLOCK), GL_BLOCK,
                          arguments, 0, context);
}

template <class Element>
GL_INLINE void load_as(const gl_view &view, int64_t row, int first, int end,
                       double (&values)[ELEMENTS_IN_FLIGHT]) {
  Element loaded[ELEMENTS_IN_FLIGHT] = {};
#pragma unroll
  for (int i = 0; i < ELEMENTS_IN_FLIGHT; i++) {
    if (first + i * WARP < end)
      loaded[i] = ((const Element *)view.data)[gl_view_index(&view, row, first + i * WARP)];
  }
#pragma unroll
  for (int i = 0; i < ELEMENTS_IN_FLIGHT; i++) values[i] = gl_load(loaded, view.dtype, i);
}

/* Loads every 32nd element from `first` on, and zeros from `end` on. Testing the dtype for each
 * would leave only one load in flight. */
GL_INLINE void load_elements(gl_view view, int64_t row, int first, int end,
                             double (&values)[ELEMENTS_IN_FLIGHT]) {
  if (view.dtype == GPULOSS_FLOAT32) {
    load_as<float>(view, row, first, end, values);
  } else if (view.dtype == GPULOSS_BFLOAT16) {
    load_as<uint16_t>(view, row, first, end, values);
  } else {
#pragma unroll
    for (int i = 0; i < ELEMENTS_IN_FLIGHT; i++)
      values[i] = first + i * WARP < end ? gl_load_view(&view, row, first + i * WARP) : 0;
  }
}

#define FOR_EACH_BATCH(first, end) \
  for (int first = threadIdx.x % WARP; first < (end); first += ELEMENTS_IN_FLIGHT * WARP)

/* The largest of a row's finite elements, in size. */
GL_INLINE double largest_of(const gl_pairs &pairs, Place place) {
  double largest = 0, values[ELEMENTS_IN_FLIGHT];
  FOR_EACH_BATCH(first, pairs.depth) {
    load_elements(pairs.sides[place.side].matrix, place.row, first, (int)pairs.depth, values);
    for (const double value : values) largest = isinf(value) ? largest : fmax(largest, fabs(value));
  }
  combine_lanes<LARGEST, 1>(&largest, WARP_LOG2);
  return largest;
}

GL_INLINE double length_of(const gl_pairs &pairs, Place place) {
  if (gl_row_is_unused(&pairs, place.side, place.row)) return 0;
  if (!pairs.labelled) return 1;
  const gl_view &matrix = pairs.sides[place.side].matrix;
  const double scale =
      gl_length_scale(matrix.dtype == GPULOSS_FLOAT64 ? largest_of(pairs, place) : 0);
  double sum = 0, values[ELEMENTS_IN_FLIGHT];
  FOR_EACH_BATCH(first, pairs.depth) {
    load_elements(matrix, place.row, first, (int)pairs.depth, values);
    for (const double value : values) sum += (value * scale) * (value * scale);
  }
  combine_lanes<ADD, 1>(&sum, WARP_LOG2);
  return gl_length(sum, scale);
}

static __global__ void prepare_factors(const __grid_constant__ gl_pairs pairs) {
  const Place place = place_of_warp(pairs);
  const gl_side &side = pairs.sides[place.side];
  const double length = length_of(pairs, place), normalizer = gl_normalizer(length);
  double magnifier = gl_unit_row_magnifier(&pairs);
  if (side.units) {
    magnifier = gl_magnifier(&pairs, normalizer == 0 ? 0 : (float)largest_of(pairs, place));
    if (threadIdx.x % WARP == 0) side.units[place.row] = (float)(1 / magnifier);
  }
  if (threadIdx.x % WARP == 0 && !gl_row_mask_fits(&pairs, place.side, place.row))
    reject(GL_BAD_MASK);
  if (blockIdx.x == 0 && threadIdx.x == 0) *pairs.arrivals = 0;
  if (threadIdx.x % WARP == 0 && !gl_record_row(&pairs, place.side, place.row, length))
    reject("an index in target is out of bounds for the keys");
  const int end = normalizer == 0 || (side.borrowed && !side.magnified) ? 0 : (int)pairs.depth;
  FOR_EACH_BATCH(first, pairs.padded_depth) {
    double values[ELEMENTS_IN_FLIGHT];
    load_elements(side.matrix, place.row, first, end, values);
#pragma unroll
    for (int i = 0; i < ELEMENTS_IN_FLIGHT; i++) {
      if (first + i * WARP >= pairs.padded_depth) break;
      gl_store_factor(&pairs, &side, place.row, first + i * WARP, values[i] * normalizer,
                      magnifier);
    }
  }
}

gpuloss_status gl_cuda_prepare(const gl_pairs *pairs, const gl_context *context) {
  return launch_warps(prepare_factors, pairs, context);
}

static __global__ void write_gradients(const __grid_constant__ gl_pairs pairs) {
  if (blockIdx.x == 0 && threadIdx.x == 0) gl_store_number_gradients(&pairs);
  const Place place = place_of_warp(pairs);
  const gl_side &side = pairs.sides[place.side];
  if (!side.trained || place.row >= side.rows) return;
  const double length = length_of(pairs, place), normalizer = gl_normalizer(length);
  const double multiplier = gl_sum_multiplier(&pairs, normalizer);
  const gl_view all_sums = {side.sums, pairs.padded_depth, 1, pairs.real_dtype};
  const int depth = (int)pairs.depth, projected = gl_is_projected(&pairs, length) ? depth : 0;
  double along = 0, values[ELEMENTS_IN_FLIGHT], sums[ELEMENTS_IN_FLIGHT];
  FOR_EACH_BATCH(first, projected) {
    load_elements(side.matrix, place.row, first, depth, values);
    load_elements(all_sums, place.row, first, depth, sums);
#pragma unroll
    for (int i = 0; i < ELEMENTS_IN_FLIGHT; i++) along += values[i] * normalizer * sums[i];
  }
  combine_lanes<ADD, 1>(&along, WARP_LOG2);
  FOR_EACH_BATCH(first, depth) {
    load_elements(side.matrix, place.row, first, projected, values);
    load_elements(all_sums, place.row, first, depth, sums);
#pragma unroll
    for (int i = 0; i < ELEMENTS_IN_FLIGHT; i++) {
      if (first + i * WARP >= depth) break;
      gl_store_gradient(&side, place.row, first + i * WARP,
                        sums[i] - along * (values[i] * normalizer), multiplier);
    }
  }
}

gpuloss_status gl_cuda_write_gradients(const gl_pairs *pairs, const gl_context *context) {
  return launch_warps(write_gradients, pairs, context);
}
