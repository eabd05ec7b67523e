/* A strip's softmax against its classes, in three launches, of which none reads a logit.
 *
 * First, a block finds each row's base, from one dot product. Then the product runs, with
 * exponentials.cuh as its epilogue. Last, a block merges each row's tiles into its results, puts
 * the class's slope in its place, and finds the row's factor.
 *
 * That block rescales the row's slopes instead where a factor cannot do it all: in float16, with
 * smoothing, and for a class that lies far below another. */
#include "cuda/device/eights.cuh"
#include "cuda/hopper/exponentials.cuh"
#include "cuda/hopper/products.cuh"

/* As exponents to base 2. bfloat16 has the range of float32, but so must the factor and the input
 * together. */
enum { BFLOAT16_HEADROOM = 32, FLOAT16_HEADROOM = 14 };

struct Rows {
  gl_softmax softmax;
  Exponentials tiles;
};

/* The block's row against one class, with every sum rounded to nearest. */
GL_INLINE float exact_score(const Rows &rows, int column) {
  const gl_matrix &a = rows.softmax.scores.a, &b = rows.softmax.scores.b;
  float score = 0, left[EIGHT], right[EIGHT];
  for (int64_t at = threadIdx.x * EIGHT; at < a.sizes[1]; at += GL_BLOCK * EIGHT) {
    load_eight(a.data, a.dtype, blockIdx.x * a.strides[0] + at, left);
    load_eight(b.data, b.dtype, column * b.strides[1] + at, right);
#pragma unroll
    for (int i = 0; i < EIGHT; i++) score += left[i] * right[i];
  }
  combine_block<ADD, 1>(&score);
  if (rows.tiles.bias) score += rows.tiles.bias[column];
  return rows.tiles.rate != 0 ? tanhf(score * rows.tiles.rate) : score;
}

static __global__ __launch_bounds__(GL_BLOCK) void open_softmax(const __grid_constant__ Rows rows) {
  RowStart start = {INFINITY, -1};
  if (rows.softmax.terms.order[blockIdx.x] >= 0) {
    start = {-FLT_MAX, (int)rows.softmax.classes[blockIdx.x]};
    if (rows.softmax.scores.a.dtype == GPULOSS_BFLOAT16) {
      /* Lowered by more than the product can differ, or a huge row would underflow. */
      const float score = exact_score(rows, start.label);
      start.base = fmaxf(score - fabsf(score) * 0x1p-12f, -FLT_MAX);
    }
  }
  if (threadIdx.x == 0) rows.tiles.starts[blockIdx.x] = start;
}

/* A row's tiles, merged. Exponentials are relative to `top`. */
struct Merged {
  RowStart start;
  float picked, rival, top; /* the class's score, the largest other one, and the larger of these */
  int rival_column;
  float own, others, total, log_total;
  float moment, mean;
};

GL_INLINE float exponent_of(const Exponentials &tiles, float score, float top) {
  return (score - top) * tiles.unit;
}

GL_INLINE Merged merge_tiles(const Exponentials &tiles) {
  const int64_t first = (int64_t)blockIdx.x * tiles.tiles;
  Merged row = {tiles.starts[blockIdx.x], tiles.picked[blockIdx.x], -INFINITY};
  for (int tile = threadIdx.x; tile < tiles.tiles; tile += GL_BLOCK)
    row.rival = fmaxf(row.rival, tiles.sums[first + tile].peak);
  combine_block<LARGEST, 1>(&row.rival);
  row.top = fmaxf(row.rival, row.picked);
  float totals[3] = {}, minus_tile = -FLT_MAX;
  for (int tile = threadIdx.x; tile < tiles.tiles; tile += GL_BLOCK) {
    const TileSum own = tiles.sums[first + tile];
    const float exponent = exponent_of(tiles, tiles.base_of(row.start.base, own.peak), row.top);
    const float share = tiles.power_of_two(exponent);
    totals[0] += own.sum * share;
    if (tiles.details) {
      const float moment = tiles.details[first + tile].moment;
      totals[1] += (moment + own.sum * fmaxf(exponent, tiles.LOWEST)) * share;
      if (own.peak == row.rival) minus_tile = fmaxf(minus_tile, -(float)tile);
    }
    if (tiles.means) totals[2] += tiles.means[first + tile];
  }
  combine_block<ADD, 3>(totals);
  if (tiles.details) {
    combine_block<LARGEST, 1>(&minus_tile);
    row.rival_column = tiles.details[first + (int)-minus_tile].column;
  }
  const float exponent = exponent_of(tiles, row.picked, row.top);
  row.own = tiles.power_of_two(exponent), row.others = totals[0], row.mean = totals[2];
  row.total = row.own + row.others, row.log_total = log1pf(row.own - 1 + row.others);
  row.moment = totals[1] + row.own * fmaxf(exponent, tiles.LOWEST);
  return row;
}

/* Tensor cores round their sums toward zero, which takes 2e-4 from a score of 20 over a depth of
 * 4096. This finds what they took from the class's score, and from the rival's, which stands for
 * all the others that matter. */
GL_INLINE float2 lost_of(const Rows &rows, const Merged &row) {
  const bool has_rival = isfinite(row.rival);
  const float own = exact_score(rows, row.start.label) - row.picked;
  const float rival = has_rival ? exact_score(rows, row.rival_column) - row.rival : 0;
  const float most = 0.125f / rows.tiles.unit; /* past this, the softmax itself would change */
  return fabsf(own) < most && fabsf(rival) < most ? make_float2(own, rival) : float2{};
}

/* What multiplies a score to give a logit. */
GL_INLINE float logit_unit(const gl_softmax &softmax) {
  return softmax.softcap != 0 ? softmax.softcap : softmax.scale;
}

GL_INLINE float class_weight(const gl_softmax &softmax, const Merged &row) {
  const gl_matrix &weights = softmax.class_weights;
  return (float)gl_load(weights.data, weights.dtype, row.start.label * weights.strides[0]);
}

GL_INLINE float logsumexp_of(const gl_softmax &softmax, const Merged &row) {
  return row.top * logit_unit(softmax) + row.log_total;
}

GL_INLINE void write_results(const gl_softmax &softmax, const Merged &row, float2 lost) {
  const float unit = logit_unit(softmax), rest = row.others / row.total;
  const float log_prob = (row.picked - row.top + rest * (lost.x - lost.y)) * unit - row.log_total;
  const float logsumexp = logsumexp_of(softmax, row) + (lost.x + rest * (lost.y - lost.x)) * unit;
  if (softmax.terms.losses) {
    const double mass = (1 - softmax.smoothing) * class_weight(softmax, row);
    double loss = mass == 0 && !isnan(log_prob) ? 0 : -mass * log_prob;
    if (softmax.smoothing != 0)
      loss += softmax.smoothing * ((row.top - row.mean) * unit + row.log_total);
    if (softmax.z_loss != 0) loss += (double)softmax.z_loss * logsumexp * logsumexp;
    softmax.terms.losses[blockIdx.x] = (float)(loss / softmax.terms.unit);
  }
  if (!softmax.statistics) return;
  const float picked = fminf(row.picked, INFINITY);
  const bool wins =
      picked > row.rival || (picked == row.rival && row.start.label < row.rival_column);
  const float statistics[] = {log_prob, row.log_total - LOG_2 * row.moment / row.total, logsumexp,
                              (float)(wins ? row.start.label : row.rival_column)};
  for (int i = 0; i < GL_CLASS_STATISTICS; i++)
    softmax.statistics[i * softmax.statistics_stride + blockIdx.x] = statistics[i];
}

/* A slope is `of_share` times its exponential, minus `spread`. The class's is `own`. */
struct Slopes {
  double of_share, spread, own;
};

GL_INLINE Slopes slopes_of(const Rows &rows, const Merged &row) {
  const gl_softmax &softmax = rows.softmax;
  const double pull = gl_upstream_of(&softmax.terms, blockIdx.x) * softmax.sign * softmax.scale;
  const double mass = (1 - softmax.smoothing) * class_weight(softmax, row) + softmax.smoothing;
  const double z_mass = softmax.z_loss == 0 ? 0 : 2.0 * softmax.z_loss * logsumexp_of(softmax, row);
  const double spread = softmax.smoothing * rows.tiles.inverse_width;
  const double bend = softmax.softcap != 0 ? 1 - row.picked * row.picked : 1;
  const double own =
      (z_mass * row.own - mass * row.others) / row.total + softmax.smoothing - spread;
  return {pull * (mass + z_mass) / row.total, pull * spread, pull * own * bend};
}

GL_INLINE void rescale_row(const Rows &rows, const Merged &row, Slopes slopes) {
  const Exponentials &tiles = rows.tiles;
  const gl_matrix &out = rows.softmax.scores.out;
  const float of_share = (float)slopes.of_share, spread = (float)slopes.spread;
  const TileSum *sums = tiles.sums + (int64_t)blockIdx.x * tiles.tiles;
#pragma unroll 4
  for (int column = threadIdx.x * EIGHT; column < out.sizes[1]; column += GL_BLOCK * EIGHT) {
    const float base = tiles.base_of(row.start.base, __ldg(&sums[column / GL_TURNS_WIDTH].peak));
    const float share = tiles.power_of_two(exponent_of(tiles, base, row.top));
    float values[EIGHT];
    load_eight(out.data, out.dtype, blockIdx.x * out.strides[0] + column, values);
#pragma unroll
    for (int i = 0; i < EIGHT; i++)
      values[i] =
          column + i == row.start.label ? (float)slopes.own : values[i] * share * of_share - spread;
    store_eight(out.data, out.dtype, blockIdx.x * out.strides[0] + column, values);
  }
}

/* The class's slope is the largest, so the row's factor makes up for its rounding. */
GL_INLINE double rounding_of(double slope) {
  const bool is_normal = fabs(slope) > 0x1p-120 && fabs(slope) < 0x1p120;
  return is_normal ? slope / gl_round(slope, GPULOSS_BFLOAT16) : 1;
}

GL_INLINE void close_slopes(const Rows &rows, const Merged &row) {
  const gl_softmax &softmax = rows.softmax;
  const Exponentials &tiles = rows.tiles;
  const gl_matrix &out = softmax.scores.out;
  const Slopes slopes = slopes_of(rows, row);
  double factor = slopes.of_share * tiles.power_of_two(exponent_of(tiles, row.start.base, row.top));
  const double own = slopes.own / factor;
  const bool shares_base = tiles.base_of(row.start.base, row.rival) == row.start.base;
  if (out.dtype == GPULOSS_FLOAT16 || softmax.smoothing != 0 || !shares_base ||
      !(fabs(own) < 0x1p60 && fabs(factor) > 0x1p-90 && fabs(factor) < 0x1p60)) {
    factor = out.dtype == GPULOSS_FLOAT16 ? 1 : rounding_of(slopes.own);
    rescale_row(rows, row, {slopes.of_share / factor, slopes.spread / factor, slopes.own / factor});
  } else if (threadIdx.x == 0) {
    gl_store(out.data, out.dtype, blockIdx.x * out.strides[0] + row.start.label, own);
    factor *= rounding_of(own);
  }
  if (threadIdx.x == 0) softmax.factors[blockIdx.x] = (float)(factor / softmax.magnifier);
}

static __global__ __launch_bounds__(GL_BLOCK) void close_softmax(const
                                                                 __grid_constant__ Rows rows) {
  const gl_softmax &softmax = rows.softmax;
  if (softmax.terms.order[blockIdx.x] < 0) {
    if (threadIdx.x == 0 && softmax.terms.losses) softmax.terms.losses[blockIdx.x] = 0;
    if (threadIdx.x == 0 && softmax.factors) softmax.factors[blockIdx.x] = 0;
    return;
  }
  const Merged row = merge_tiles(rows.tiles);
  const float2 lost = softmax.polishes ? lost_of(rows, row) : float2{};
  if (threadIdx.x == 0) write_results(softmax, row, lost);
  if (rows.tiles.slopes) close_slopes(rows, row);
}

static Exponentials lay_out(const gl_softmax &softmax) {
  const gl_product &scores = softmax.scores;
  const int rows = (int)scores.a.sizes[0], columns = (int)scores.b.sizes[1];
  const int tiles = tiles_across(scores);
  const float unit = (softmax.softcap != 0 ? softmax.softcap : softmax.scale) * LOG2_E;
  const int headroom = scores.a.dtype == GPULOSS_FLOAT16 ? FLOAT16_HEADROOM : BFLOAT16_HEADROOM;
  const int64_t cells = (int64_t)rows * tiles;
  const bool locates = softmax.polishes || softmax.statistics;
  RowStart *starts = (RowStart *)scores.scratch;
  TileSum *sums = (TileSum *)(starts + rows);
  TileDetail *details = (TileDetail *)(sums + cells);
  float *picked = (float *)(details + (locates ? cells : 0));
  return {scores.out.data,
          scores.out.strides[0],
          rows,
          tiles,
          (const float *)scores.bias.data,
          softmax.softcap != 0 ? softmax.scale / softmax.softcap : 0,
          unit,
          (float)headroom / unit,
          starts,
          picked,
          sums,
          locates ? details : nullptr,
          softmax.smoothing != 0 ? picked + rows : nullptr,
          1 / (float)columns};
}

gpuloss_status gl_hopper_softmax(const gl_softmax *softmax, const gl_context *context) {
  const gl_product &scores = softmax->scores;
  const Rows rows = {*softmax, lay_out(*softmax)};
  void *arguments[] = {(void *)&rows};
  GL_TRY(gl_launch_kernel((const void *)open_softmax, rows.tiles.rows, GL_BLOCK, arguments, 0,
                          context));
  GL_TRY(launch_scores(scores, rows.tiles, context));
  return gl_launch_kernel((const void *)close_softmax, rows.tiles.rows, GL_BLOCK, arguments, 0,
                          context);
}
