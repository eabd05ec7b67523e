/* Losses on all pairs of an anchor, which is a row of the left matrix, and a row of the right one.
 * This is what a backend sees of them, and the steps that it provides. */
#ifndef GL_CORE_PRODUCTS_PAIRS_H
#define GL_CORE_PRODUCTS_PAIRS_H

#include "core/call/pair_inputs.h"
#include "core/plan/backend.h"
#include "core/products/matrix.h"

enum { GL_LEFT, GL_RIGHT };

/* What a reduced forward pass saves before the sides' sums. The unit undoes what float16 scaled
 * them by, so backward need not plan as forward did. */
enum { GL_TOTAL_COUNT, GL_TOTAL_KEPT, GL_TOTAL_BY_SCALE, GL_TOTAL_BY_BIAS, GL_TOTAL_UNIT };

/* A float16 strip holds its gradient, which is at most 2, times this. */
enum { GL_FLOAT16_GAIN = 1 << 14 };

/* One of the caller's tensors, of up to two axes. */
typedef struct gl_view {
  void *data;
  int64_t row_stride, column_stride;
  int32_t dtype;
} gl_view;

typedef struct gl_side {
  gl_view matrix, labels, gradient; /* the caller's; without labels, any targets */
  int64_t rows, padded_rows;

  /* The factor, which is the matrix after any normalising: `values`, or for a split product its
   * halves. Scores take float16 halves for their 22 bits. Gradients have no known range, and take
   * bfloat16 halves. */
  void *values;              /* [rows][depth], of the strip's dtype */
  bool borrowed;             /* `values` is the caller's matrix, and is only read */
  uint16_t *score_halves;    /* float16 [rows][high, low, high, high][depth] */
  uint16_t *gradient_halves; /* bfloat16 [high, low][rows][depth] */
  /* Rows of no known length are magnified to suit float16, each by its own power of two, so that
   * none costs another its digits. */
  float *units;        /* [rows]: what undoes that, or NULL */
  uint16_t *magnified; /* float16 [rows][depth]: the scores' factor, unless that is split */

  void *sums;         /* real [rows][depth]: the strips' gradients times the other factor */
  float *sum_factors; /* [rows]: what each row of `sums` still lacks, or NULL */
  bool in_place;      /* `sums` is the caller's gradient, and has no rows of padding */
  bool trained;       /* otherwise `sums` is NULL or stays 0 */

  /* One per row. */
  int64_t *keys;         /* equal where the labels are equal */
  uint16_t *tags;        /* see gl_tag_of */
  void *squared_lengths; /* real, after any normalising: then 1 unless short or not finite */
  double *normalizers;   /* only with partners */
} gl_side;

/* Of one anchor, or summed over all. The derivatives are by a logit's scale and bias. */
typedef struct gl_anchor_totals {
  double term, count, kept, by_scale, by_bias;
} gl_anchor_totals;

/* The second direction of a symmetric loss, in which each column ranks the anchors. */
typedef struct gl_columns {
  /* real [parts][peak, sum][columns], of the softmax over each column's negatives. A part takes
   * some rows of every strip. */
  void *partial_sums;
  int64_t parts;
  /* real [columns] */
  void *diagonal;  /* the positive's logit */
  void *logsumexp; /* over the whole column; infinite if it has no term */
  void *terms, *pulls;
} gl_columns;

/* An anchor's partners are the few columns whose share of its term comes from the two rows
 * themselves: near a partner, a rounded score has lost the distance, and its direction. */
typedef struct gl_partners {
  int32_t per_anchor;
  /* [strip's rows][per_anchor] */
  int32_t *columns; /* -1 if there is none */
  double *pulls;    /* the gradient by either row is this times its difference from the other */
} gl_partners;

typedef struct gl_margins {
  double additive;
  double cosine, sine, drop; /* of an angle, which lowers a cosine by `drop` where it passes pi */
  bool soft;
} gl_margins;

typedef struct gl_similarities {
  double alpha, beta, base, epsilon;
  bool mines;
} gl_similarities;

/* On Hopper the library's own product takes the scores, and runs the row function's arithmetic on
 * each of its tiles. pair_tiles.cu has the contents of the buffers. */
typedef struct gl_pair_tiles {
  int32_t block_pairs;    /* that the GPU holds, or 0 if the caller multiplies */
  int64_t summing_height; /* of the strips that a symmetric loss scores for its sums alone */
  void *anchors;          /* [rows][GL_TILED_ANCHOR_FLOATS] */
  void *shares;           /* [strip's rows][tiles][GL_TILE_SHARE_FLOATS] */
} gl_pair_tiles;

enum { GL_TILED_ANCHOR_FLOATS = 6, GL_TILE_SHARE_FLOATS = 3 };

typedef struct gl_pairs {
  gl_side sides[2]; /* equal if there is only one */
  int32_t side_count;
  int64_t depth, padded_depth;

  int32_t ranking, bins;
  bool centers, symmetric;
  bool normalizes;
  bool labelled;     /* labels name the positives */
  bool shard;        /* the term is the negatives' logsumexp, and a target of -1 is no column */
  bool drops_itself; /* anchor i is column i, and they are no pair */
  double scale, bias;
  gl_margins margins;
  gl_similarities similarities;
  gl_view scale_input, bias_input, scale_gradient, bias_gradient;

  gl_view mask, divisor, output; /* `output` is backward's upstream gradient */
  double host_divisor;
  int32_t reduction;
  bool backward, has_host_divisor;
  bool counts_terms; /* a mean is 0 if nothing counts */

  int32_t real_dtype, strip_dtype;
  bool splits_scores, splits_gradient, wants_gradient;
  bool small; /* launches cost more than arithmetic, so the backend multiplies by itself */

  int64_t height, piece;     /* the rows of a strip, and of the part of it that is scored at once */
  void *scores;              /* [piece][columns]; replaced by their gradient unless that is split */
  uint16_t *gradient_halves; /* bfloat16 [height][high, low][columns] */
  gl_columns columns;
  gl_partners partners;
  gl_pair_tiles tiles;
  gl_anchor_totals *anchor_totals;
  void *totals;       /* real [GL_TOTALS] */
  unsigned *arrivals; /* of a small strip's blocks, or the tickets of the library's own product */
} gl_pairs;

/* Otherwise its whole gradient is its partners'. */
GL_INLINE bool gl_multiplies_back(const gl_pairs *pairs) {
  return pairs->ranking != GL_HARDEST_PAIRS;
}

typedef struct gl_pair_steps {
  /* Writes the factors and what else a side holds per row, and zeroes the sums that need it. */
  gpuloss_status (*prepare)(const gl_pairs *pairs, const gl_context *context);
  /* Adds a strip to the columns' partial sums, or if `fresh` replaces them. */
  gpuloss_status (*sum_columns)(const gl_pairs *pairs, gl_rows rows, bool fresh,
                                const gl_context *context);
  gpuloss_status (*merge_columns)(const gl_pairs *pairs, const gl_context *context);
  /* The row function. It turns a strip into its anchors' totals and into its own gradient. If the
   * problem is small, it also closes the strip. */
  gpuloss_status (*rank)(const gl_pairs *pairs, gl_rows rows, const gl_context *context);
  /* Follows short rows, and after the last strip adds up the totals. */
  gpuloss_status (*close)(const gl_pairs *pairs, gl_rows rows, const gl_context *context);
  /* Adds the gradient of a strip's partners to one side's sums, in the order of the anchors. */
  gpuloss_status (*add_partners)(const gl_pairs *pairs, int side, gl_rows rows,
                                 const gl_context *context);
  /* Turns the sums and the totals into the caller's gradients. */
  gpuloss_status (*write_gradients)(const gl_pairs *pairs, const gl_context *context);

  /* NULL in a backend that leaves all products to the caller, in float32 or float64. */
  gpuloss_status (*multiply_small)(const gl_product *products, int count,
                                   const gl_context *context);
  bool (*multiplies_halves)(void);

  /* NULL without the library's own product. They take the place of a strip's scores and of `rank`.
   * A symmetric loss needs the first for all strips, and its merged columns, before the second. */
  gpuloss_status (*sum_tiles)(const gl_pairs *pairs, const gl_product *scores, gl_rows rows,
                              const gl_context *context);
  gpuloss_status (*rank_tiles)(const gl_pairs *pairs, const gl_product *scores, gl_rows rows,
                               const gl_context *context);
} gl_pair_steps;

#endif
