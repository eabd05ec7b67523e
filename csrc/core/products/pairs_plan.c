/* How a loss on pairs multiplies, how tall its strips are, and where its buffers lie. */
#include "core/plan/launch.h"
#include "core/products/pairs_driver.h"
#include "core/products/tiles.h"

enum {
  HOST_STRIP_ROWS = 256,
  ROW_STEP = 128, /* whole tiles of a product */
  /* With fewer rows, adding to the right side's sums takes longer than the product. */
  USUAL_STRIP_ROWS = 1024,
  /* Tensor cores truncate as they add, so the error of a split product grows with its depth. */
  TALLEST_SPLIT_STRIP = 4096,
  TALLEST_STRIP_WITH_PARTNERS = 4096, /* each looks through its strip's for the same column */
  STRIP_BYTES = 256 << 20,
  PIECE_BYTES = 64 << 20,
  /* Without tiles, a symmetric loss scores all strips but one twice. */
  SYMMETRIC_STRIP_BYTES = 512 << 20,
  /* Summing columns, a thread takes a packet of them in some rows. This many fill a large GPU. */
  PARTIAL_COLUMN_SUMS = 3 << 18,
  MOST_COLUMN_PARTS = 64,
  FEWEST_ROWS_PER_PART = 16,
  STRIPS_PER_SUM = 4, /* one strip's buffer holds the columns' sums of so many */
  LONGEST_SMALL_SIDE = 1024
};

/* In multiply-adds. Up to the first, a call of the caller's product costs more than the arithmetic.
 * From the second, tensor cores save more than the split's extra calls cost. */
static const double largest_small_product = 1 << 26, smallest_split_product = 1 << 30;
/* A smaller product has too few of the library's own wide tiles to fill a GPU. */
static const double smallest_tiled_product = 1 << 29;

static double multiply_adds(const gl_pairs *pairs) {
  return (double)pairs->sides[GL_LEFT].padded_rows * (double)pairs->sides[GL_RIGHT].padded_rows *
         (double)pairs->padded_depth;
}

static bool may_keep_dtype(const gl_job *job, const gl_pairs *pairs) {
  const gl_pair_traits traits = job->loss->declared->pairs;
  const int dtype = pairs->sides[GL_LEFT].matrix.dtype;
  const bool agrees =
      pairs->sides[GL_RIGHT].matrix.dtype == dtype || gl_parameter_named(job, "narrows", 0) != 0;
  const bool chooses = traits.needs_exact_scores || pairs->similarities.mines;
  if (!(job->call->flags & GPULOSS_HALF_PRODUCTS) || chooses || !agrees) return false;
  /* float16 needs a known range, which an upstream gradient per anchor does not have. */
  const bool bounded = pairs->reduction != GPULOSS_NONE && !traits.has_unbounded_slopes;
  return dtype == GPULOSS_BFLOAT16 || (dtype == GPULOSS_FLOAT16 && bounded);
}

static void choose_dtypes(const gl_job *job, gl_pairs *pairs) {
  const gl_pair_steps *steps = job->backend->pairs;
  if (job->wide || !steps->multiply_small) return;
  const int64_t rows = pairs->sides[GL_LEFT].padded_rows,
                columns = pairs->sides[GL_RIGHT].padded_rows, depth = pairs->padded_depth;
  const double work = multiply_adds(pairs);
  pairs->small =
      work <= largest_small_product && larger(larger(rows, columns), depth) <= LONGEST_SMALL_SIDE;
  if (work <= largest_small_product || !steps->multiplies_halves()) return;
  if (may_keep_dtype(job, pairs)) {
    pairs->strip_dtype = pairs->sides[GL_LEFT].matrix.dtype;
    return;
  }
  pairs->splits_scores =
      job->call->flags & GPULOSS_SPLIT_PRODUCTS && work >= smallest_split_product;
  /* Where rows share a large component, it cancels in the gradient, but the split's error in it
   * does not. Normalising projects that error out, and half inputs have a larger one anyway. */
  const bool halves = gl_dtype_bytes(pairs->sides[GL_LEFT].matrix.dtype) == 2 &&
                      gl_dtype_bytes(pairs->sides[GL_RIGHT].matrix.dtype) == 2;
  pairs->splits_gradient =
      pairs->splits_scores && gl_multiplies_back(pairs) && (pairs->normalizes || halves);
}

gpuloss_status gl_choose_pair_products(const gl_job *job, gl_pairs *pairs) {
  choose_dtypes(job, pairs);
  const bool suits_tiles = !pairs->labelled && gl_dtype_bytes(pairs->strip_dtype) == 2 &&
                           multiply_adds(pairs) >= smallest_tiled_product;
  if (!suits_tiles || !job->backend->pairs->rank_tiles) return GPULOSS_OK;
  const gl_context context = gl_context_of(job);
  return job->backend->heads->count_pairs(&context, &pairs->tiles.block_pairs);
}

/* Of the fewest parts of at most `most` rows, in whole steps. */
static int64_t even_part(int64_t rows, int64_t most, int64_t step) {
  return smaller(rows, gl_round_up(divide_up(rows, divide_up(rows, most / step * step)), step));
}

void gl_plan_pair_strips(const gl_job *job, gl_pairs *pairs) {
  const int64_t rows = pairs->sides[GL_LEFT].padded_rows,
                columns = pairs->sides[GL_RIGHT].padded_rows;
  pairs->columns.parts = 1;
  pairs->height = pairs->piece = smaller(rows, HOST_STRIP_ROWS);
  if (job->call->device == GPULOSS_HOST) return;

  /* A split gradient has its own buffer, so its scores can come and go in pieces. */
  const bool in_pieces = pairs->splits_gradient && pairs->labelled;
  const int64_t score_bytes =
      pairs->splits_gradient && !in_pieces ? 8 : gl_dtype_bytes(pairs->strip_dtype);
  const bool previews = pairs->symmetric && pairs->tiles.block_pairs == 0;
  int64_t height = (previews ? SYMMETRIC_STRIP_BYTES : STRIP_BYTES) / score_bytes / columns;
  /* Past that budget a strip stays in proportion to the right matrix. */
  height = larger(height, smaller(USUAL_STRIP_ROWS, 2 * pairs->padded_depth));
  if (pairs->splits_gradient) height = smaller(height, TALLEST_SPLIT_STRIP);
  if (pairs->partners.per_anchor > 0) height = smaller(height, TALLEST_STRIP_WITH_PARTNERS);
  const int64_t step = height < ROW_STEP ? GL_PAIR_ALIGNMENT : ROW_STEP;
  height = even_part(rows, height, step);
  pairs->columns.parts = smaller(smaller(larger(PARTIAL_COLUMN_SUMS / rows, 1), MOST_COLUMN_PARTS),
                                 divide_up(height, FEWEST_ROWS_PER_PART));
  pairs->tiles.summing_height = pairs->symmetric ? smaller(rows, STRIPS_PER_SUM * height) : height;
  const int64_t most = larger(PIECE_BYTES / score_bytes / columns, USUAL_STRIP_ROWS);
  pairs->height = height;
  pairs->piece = in_pieces ? even_part(height, most, step) : height;
}

void gl_lay_out_saved(const gl_job *job, gl_pairs *pairs) {
  const int64_t real_bytes = gl_dtype_bytes(pairs->real_dtype);
  gl_side *left = &pairs->sides[GL_LEFT], *right = &pairs->sides[GL_RIGHT];
  pairs->totals = job->call->saved;
  left->sums = (char *)pairs->totals + GL_TOTALS * real_bytes;
  if (pairs->side_count == 1) {
    right->sums = left->sums;
  } else if (right->trained) {
    right->sums = (char *)left->sums + left->padded_rows * pairs->padded_depth * real_bytes;
  }
}

static bool is_dense(const gl_pairs *pairs, const gl_view *matrix) {
  return pairs->depth == pairs->padded_depth && matrix->row_stride == pairs->depth &&
         matrix->column_stride == 1 && (uintptr_t)matrix->data % 16 == 0;
}

/* Whether a copy would be the same. A mask may zero rows of the left side. */
static bool is_its_own_factor(const gl_pairs *pairs, int index) {
  const gl_side *side = &pairs->sides[index];
  const gl_view *matrix = &side->matrix;
  const bool masked = index == GL_LEFT && pairs->mask.dtype != GPULOSS_ABSENT;
  if (pairs->normalizes || masked || pairs->splits_scores) return false;
  return matrix->dtype == pairs->strip_dtype && side->rows == side->padded_rows &&
         is_dense(pairs, matrix);
}

/* The backend's own small products need the padding. */
static bool can_sum_in_place(const gl_pairs *pairs, const gl_side *side) {
  const gl_view *gradient = &side->gradient;
  return !pairs->small && side->rows > 0 && gradient->dtype == pairs->real_dtype &&
         is_dense(pairs, gradient);
}

static void lay_out_side(gl_pairs *pairs, int index, bool with_sums, gl_arena *arena) {
  gl_side *side = &pairs->sides[index];
  const size_t real_bytes = (size_t)gl_dtype_bytes(pairs->real_dtype);
  const int64_t rows = side->padded_rows, elements = rows * pairs->padded_depth;
  const bool multiplies_back = pairs->sides[!index].trained && gl_multiplies_back(pairs);
  if (pairs->splits_scores) side->score_halves = gl_take(arena, 4 * elements, sizeof(uint16_t));
  const bool stores_float16 =
      pairs->strip_dtype == GPULOSS_FLOAT16 && pairs->tiles.block_pairs == 0;
  if (!pairs->normalizes && (pairs->splits_scores || stores_float16)) {
    side->units = gl_take(arena, rows, sizeof(float));
    if (!pairs->splits_scores) side->magnified = gl_take(arena, elements, sizeof(uint16_t));
  }
  side->borrowed = is_its_own_factor(pairs, index);
  if (side->borrowed) {
    side->values = side->matrix.data;
  } else if (multiplies_back && pairs->splits_gradient) {
    side->gradient_halves = gl_take(arena, 2 * elements, sizeof(uint16_t));
  } else if (multiplies_back || !pairs->splits_scores) {
    side->values = gl_take(arena, elements, (size_t)gl_dtype_bytes(pairs->strip_dtype));
  }
  if (side->trained && with_sums) {
    side->in_place = can_sum_in_place(pairs, side);
    side->sums = side->in_place ? side->gradient.data : gl_take(arena, elements, real_bytes);
  }
  side->keys = gl_take(arena, rows, sizeof(int64_t));
  side->tags = gl_take(arena, rows, sizeof(uint16_t));
  side->squared_lengths = gl_take(arena, rows, real_bytes);
  if (pairs->partners.per_anchor > 0) side->normalizers = gl_take(arena, rows, sizeof(double));
}

size_t gl_lay_out_workspace(gl_pairs *pairs, bool with_sums, void *workspace) {
  const int64_t height = pairs->height;
  const size_t real_bytes = (size_t)gl_dtype_bytes(pairs->real_dtype);
  gl_side *left = &pairs->sides[GL_LEFT], *right = &pairs->sides[GL_RIGHT];
  const int64_t columns = right->padded_rows;
  gl_arena arena = {workspace, 0};
  for (int side = 0; side < pairs->side_count; side++) lay_out_side(pairs, side, with_sums, &arena);
  if (pairs->side_count == 1) *right = *left;
  pairs->scores =
      gl_take(&arena, pairs->piece * columns, (size_t)gl_dtype_bytes(pairs->strip_dtype));
  if (pairs->splits_gradient && pairs->wants_gradient)
    pairs->gradient_halves = gl_take(&arena, 2 * height * columns, sizeof(uint16_t));
  if (pairs->symmetric) {
    gl_columns *own = &pairs->columns;
    own->partial_sums = gl_take(&arena, 2 * own->parts * columns, real_bytes);
    own->diagonal = gl_take(&arena, columns, real_bytes);
    own->logsumexp = gl_take(&arena, columns, real_bytes);
    own->terms = gl_take(&arena, columns, real_bytes);
    own->pulls = gl_take(&arena, columns, real_bytes);
  }
  if (pairs->tiles.block_pairs > 0) {
    const int64_t shares = pairs->tiles.summing_height * divide_up(columns, GL_TURNS_WIDTH);
    pairs->tiles.anchors =
        gl_take(&arena, left->padded_rows * GL_TILED_ANCHOR_FLOATS, sizeof(float));
    if (with_sums && pairs->normalizes && pairs->strip_dtype == GPULOSS_BFLOAT16)
      left->sum_factors = gl_take(&arena, left->padded_rows, sizeof(float));
    pairs->tiles.shares = gl_take(&arena, shares * GL_TILE_SHARE_FLOATS, sizeof(float));
  }
  gl_partners *partners = &pairs->partners;
  partners->columns = gl_take(&arena, height * partners->per_anchor, sizeof(int32_t));
  partners->pulls = gl_take(&arena, height * partners->per_anchor, sizeof(double));
  pairs->anchor_totals = gl_take(&arena, left->rows, sizeof(gl_anchor_totals));
  pairs->totals = gl_take(&arena, GL_TOTALS, real_bytes);
  pairs->arrivals = gl_take(&arena, 1, sizeof(unsigned));
  return arena.used;
}
