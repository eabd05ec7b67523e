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

  void *sums;   /* real [rows][depth]: the strips' gradients times the other factor */
  bool trained; /* otherwise `sums` is NULL or stays 0 */

  /* One per row. */
  int64_t *keys;         /* equal where the labels are equal */
  uint16_t *tags;        /* see gl_tag_of */
  void *squared_lengths; /* real, after normalising: 1 unless the row is short or not finite */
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

typedef struct gl_pairs {
  gl_side sides[2]; /* equal if there is only one */
  int32_t side_count;
  int64_t depth, padded_depth;

  int32_t ranking, bins;
  bool centers, symmetric;
  bool labelled;     /* its rows are normalised, and labels name the positives */
  bool drops_itself; /* anchor i is column i, and they are no pair */
  double scale, bias;
  gl_view scale_input, bias_input, scale_gradient, bias_gradient;

  gl_view mask, divisor, output; /* `output` is backward's upstream gradient */
  double host_divisor;
  int32_t reduction;
  bool backward, has_host_divisor;
  bool counts_terms; /* a mean is 0 if nothing counts */

  int32_t real_dtype, strip_dtype;
  bool splits_scores, splits_gradient, wants_gradient;
  bool small; /* launches cost more than arithmetic, so the backend multiplies by itself */

  void *scores;              /* [rows][columns]; replaced by their gradient unless that is split */
  uint16_t *gradient_halves; /* bfloat16 [high, low][rows][columns] */
  gl_columns columns;
  gl_anchor_totals *anchor_totals;
  void *totals;       /* real [GL_TOTALS] */
  unsigned *arrivals; /* of a small strip's blocks */
} gl_pairs;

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
  /* Turns the sums and the totals into the caller's gradients. */
  gpuloss_status (*write_gradients)(const gl_pairs *pairs, const gl_context *context);

  /* NULL in a backend that leaves all products to the caller, in float32 or float64. */
  gpuloss_status (*multiply_small)(const gl_product *products, int count,
                                   const gl_context *context);
  bool (*multiplies_halves)(void);
} gl_pair_steps;

#endif
