/* What a backend does for heads, beside running its other engines. */
#ifndef GL_CORE_PRODUCTS_HEAD_STEPS_H
#define GL_CORE_PRODUCTS_HEAD_STEPS_H

#include "core/base/elements.h"
#include "core/base/report.h"
#include "core/products/matrix.h"

/* Puts the tokens in the order that the strips take them. */
typedef struct gl_listing {
  gl_matrix kept;   /* a column of 0 and 1, or absent if all are */
  gl_matrix labels; /* a column, or absent */
  int64_t rows, ignore_index;
  bool compacts; /* the kept ones come first. Otherwise none moves, and all count */

  int64_t *order, *count;
  int64_t *classes;  /* in that order, with `ignore_index` for the dropped ones */
  uint8_t *mask;     /* likewise */
  uint32_t *tickets; /* for the library's own products, which need it cleared */
} gl_listing;

/* `earlier` of the tokens before this one are kept. Dropped ones fill the order from its end. */
GL_INLINE void gl_list_token(const gl_listing *listing, int64_t row, bool kept, int64_t earlier) {
  const gl_matrix *labels = &listing->labels;
  const int64_t place = !listing->compacts ? row
                        : kept             ? earlier
                                           : listing->rows - 1 - (row - earlier);
  listing->order[place] = kept ? row : ~row;
  listing->mask[place] = kept;
  if (labels->dtype == GPULOSS_ABSENT) return;
  listing->classes[place] =
      kept ? gl_load_class(labels->data, labels->dtype, row * labels->strides[0])
           : listing->ignore_index;
}

/* Of a strip's `rows`, how many its products must cover. The first strip has one at least, since
 * it starts the weight's gradient. */
GL_INLINE int64_t gl_rows_to_cover(gl_kept_tokens kept, int64_t rows) {
  const int64_t left = *kept.count - kept.first, least = kept.first == 0;
  return left > rows ? rows : left > least ? left : least < rows ? least : rows;
}

/* A product that the library's kernel has split along its depth leaves float32 parts. */
typedef struct gl_parts {
  int64_t count, step; /* a count of 0 means that the result is already in its place */
} gl_parts;

typedef enum gl_direction { GL_GATHER, GL_SCATTER, GL_IN_PLACE } gl_direction;

/* Copies a strip's rows, converted and times their factors. A dropped row becomes zeros, whatever
 * it held. A gather finds `from` by the map, and a scatter `to`. */
typedef struct gl_move {
  gl_matrix from, to;
  gl_direction direction;
  gl_row_map map;        /* without an order, no row is dropped */
  const gl_parts *parts; /* if given, `from` is the first of those, which are added up */
  bool accumulates;
} gl_move;

static inline int64_t gl_moved_rows(const gl_move *move) {
  return (move->direction == GL_SCATTER ? move->from : move->to).sizes[0];
}

typedef struct gl_moved_row {
  int64_t from, to; /* offsets */
  gl_parts parts;
  double factor;
  bool kept;
} gl_moved_row;

GL_INLINE gl_moved_row gl_open_moved_row(const gl_move *move, int64_t row) {
  const int64_t listed = move->map.order ? move->map.order[row] : row;
  const int64_t own = listed < 0 ? ~listed : listed;
  gl_moved_row opened = {(move->direction == GL_GATHER ? own : row) * move->from.strides[0],
                         (move->direction == GL_SCATTER ? own : row) * move->to.strides[0],
                         {1, 0},
                         1,
                         listed >= 0};
  if (move->parts) opened.parts = *move->parts;
  if (opened.kept && move->map.factors)
    opened.factor = gl_load(move->map.factors, move->map.factor_dtype, row);
  return opened;
}

GL_INLINE void gl_move_element(const gl_move *move, const gl_moved_row *row, int64_t column) {
  const gl_matrix *from = &move->from, *to = &move->to;
  const int64_t source = row->from + column * from->strides[1];
  const int64_t target = row->to + column * to->strides[1];
  double value = row->kept ? gl_load(from->data, from->dtype, source) : 0;
  for (int64_t part = 1; row->kept && part < row->parts.count; part++)
    value += gl_load(from->data, from->dtype, source + part * row->parts.step);
  value *= row->factor;
  if (move->accumulates) value += gl_load(to->data, to->dtype, target);
  gl_store(to->data, to->dtype, target, value);
}

/* The logits of a few classes for each token. Forward reads them into `picked`, and backward adds
 * that to the logits' gradient, in the order of the classes. Both have the caller's rows. */
typedef struct gl_picking {
  gl_matrix logits, ids, picked;
  const int64_t *order;
  bool backward;
} gl_picking;

#define GL_BAD_ID "a class index in ids is out of bounds"

typedef struct gl_pick {
  int64_t logit, picked; /* offsets */
  bool kept, is_bad;
} gl_pick;

GL_INLINE gl_pick gl_find_pick(const gl_picking *picking, int64_t row, int64_t index) {
  const gl_matrix *ids = &picking->ids, *picked = &picking->picked;
  const bool kept = picking->order[row] >= 0;
  const int64_t own = kept ? picking->order[row] : ~picking->order[row];
  const int64_t id =
      kept ? ((const int64_t *)ids->data)[own * ids->strides[0] + index * ids->strides[1]] : 0;
  const bool is_bad = kept && (id < 0 || id >= picking->logits.sizes[1]);
  const gl_pick pick = {row * picking->logits.strides[0] + (is_bad ? 0 : id),
                        own * picked->strides[0] + index * picked->strides[1], kept, is_bad};
  return pick;
}

GL_INLINE void gl_write_pick(const gl_picking *picking, gl_pick pick) {
  gl_store(picking->picked.data, picking->picked.dtype, pick.picked,
           pick.kept ? gl_load(picking->logits.data, picking->logits.dtype, pick.logit) : 0);
}

GL_INLINE void gl_add_to_pick(const gl_picking *picking, gl_pick pick, double upstream) {
  const gl_matrix *logits = &picking->logits;
  gl_store(logits->data, logits->dtype, pick.logit,
           gl_load(logits->data, logits->dtype, pick.logit) + upstream);
}

/* A strip's terms, for the epilogues in the library's own product. */
typedef struct gl_terms {
  const int64_t *order;
  float *losses;         /* or NULL */
  const float *upstream; /* if there are slopes */
  int32_t upstream_step;
  double unit; /* divides the losses, and the upstream gradients */
} gl_terms;

GL_INLINE double gl_upstream_of(const gl_terms *terms, int64_t row) {
  return (double)terms->upstream[row * terms->upstream_step] / terms->unit;
}

/* The scores of a strip, and the softmax of each row against its class, without a pass between. */
typedef struct gl_softmax {
  gl_product scores; /* `out` is optional, and gets the slopes */
  gl_terms terms;
  const int64_t *classes;
  gl_matrix class_weights;
  float scale, softcap, smoothing, z_loss;
  bool polishes; /* the results are read one by one, so each must be exact */

  float *statistics; /* optional: rows of the log-probability, entropy, logsumexp and argmax */
  int64_t statistics_stride;

  /* A row of slopes times its factor is the gradient of its loss by the scores, times `sign` and
   * its upstream gradient, over the `magnifier`. */
  float sign, magnifier;
  float *factors;
} gl_softmax;

/* Two heads' float32 scores, and KL(p || q) of their softmaxes with one pass after them. */
typedef struct gl_divergence {
  gl_product scores[2];
  gl_terms terms;
  gl_matrix slopes; /* optional: the second head's, with the scores' strides */
  float scale;
} gl_divergence;

typedef struct gl_head_steps {
  gpuloss_status (*list_tokens)(const gl_listing *listing, const gl_context *context);
  gpuloss_status (*move_rows)(const gl_move *move, const gl_context *context);
  gpuloss_status (*pick)(const gl_picking *picking, const gl_context *context);

  /* The library's own products, or NULL. The first finds how many pairs of their blocks the current
   * GPU holds, and leaves 0 if it cannot run them. */
  gpuloss_status (*count_pairs)(const gl_context *context, int32_t *pairs);
  gpuloss_status (*multiply)(const gl_product *product, const gl_context *context);
  gpuloss_status (*softmax)(const gl_softmax *softmax, const gl_context *context);
  gpuloss_status (*divergence)(const gl_divergence *divergence, const gl_context *context);
} gl_head_steps;

#endif
