/* The row functions of pairs, as plain loops. */
#include "formulas/prelude.h"
#include "host/products/pairs.h"

typedef double real;
#include "formulas/contrastive.h"
#include "formulas/histograms.h"
#include "formulas/mining.h"

enum { MAX_ENTRIES = 2 * (GPULOSS_MAX_BINS + 2) };

typedef struct score_row {
  const gl_pairs *pairs;
  gl_anchor anchor;
  int64_t place, start; /* in the strip: of the row, and of its scores */
  int columns;          /* with the padding */
  double by_score, by_bias;
} score_row;

static score_row open_row(const gl_pairs *pairs, gl_rows rows, int64_t row) {
  const int64_t columns = pairs->sides[GL_RIGHT].padded_rows;
  return (score_row){
      pairs, gl_open_anchor(pairs, rows.first + row), row, row * columns, (int)columns, 0, 0};
}

static inline double score_at(const score_row *row, int column) {
  return gl_load(row->pairs->scores, row->pairs->strip_dtype, row->start + column);
}

/* Rounded, so that a column's peak is stored exactly. */
static inline double logit_at(const score_row *row, int column) {
  return gl_round(score_at(row, column) * row->anchor.scale + row->anchor.bias,
                  row->pairs->real_dtype);
}

static inline gl_relation relation_at(const score_row *row, int column) {
  return gl_relate(row->pairs, &row->anchor, column, row->pairs->sides[GL_RIGHT].keys[column]);
}

/* The row has a gradient for the pair, which may be 0, or `paired` is false. */
static inline void write_gradient(score_row *row, int column, bool paired, double gradient) {
  if (paired) {
    row->by_score += gradient * score_at(row, column);
    row->by_bias += gradient;
  }
  gl_store(row->pairs->scores, row->pairs->strip_dtype, row->start + column, paired ? gradient : 0);
}

static inline int locate_pair(const score_row *row, int column, double *upper) {
  const gl_pairs *pairs = row->pairs;
  const double distance = gl_squared_length(pairs, GL_LEFT, row->anchor.index) +
                          gl_squared_length(pairs, GL_RIGHT, column) - 2 * score_at(row, column);
  return histogram_locate(distance, relation_at(row, column) == GL_POSITIVE, pairs->bins,
                          pairs->centers, upper);
}

static double histogram_row(score_row *row, double *count) {
  const gl_pairs *pairs = row->pairs;
  const int bins = pairs->bins, centers = pairs->centers;
  double table[MAX_ENTRIES], upper, area = 0;
  memset(table, 0, sizeof(double) * 2 * (size_t)(bins + 2));
  for (int column = 0; row->anchor.kept && column < row->columns; column++) {
    if (relation_at(row, column) == GL_NO_PAIR) continue;
    const int entry = locate_pair(row, column, &upper);
    table[entry] += 1 - upper;
    table[entry + 2] += upper;
  }
  const histogram_range cells = {table, centers, bins + 1, centers};
  const histogram_sums none = {0, 0};
  const double mass = histogram_weights(cells).positives + histogram_eps(centers);
  histogram_ascend(cells, none, &area);
  histogram_descend(cells, none, none, centers ? area / mass : 0);
  const double scale = histogram_slope_scale(area, mass, bins, row->anchor.upstream);
  for (int column = 0; pairs->wants_gradient && column < row->columns; column++) {
    const bool paired = row->anchor.kept && relation_at(row, column) != GL_NO_PAIR;
    const int entry = locate_pair(row, column, &upper);
    write_gradient(row, column, paired, histogram_slope(table, entry, bins, centers, scale));
  }
  *count = row->anchor.kept && histogram_counts(area, mass);
  return row->anchor.kept ? histogram_term(area, mass) : 0;
}

static double sigmoid_row(score_row *row, double *count) {
  double term = 0, slope = 0;
  for (int column = 0; column < row->columns; column++) {
    const gl_relation relation = relation_at(row, column);
    const bool paired = row->anchor.kept && relation != GL_NO_PAIR;
    if (paired) term += sigmoid_share(logit_at(row, column), relation == GL_POSITIVE, &slope);
    if (row->pairs->wants_gradient)
      write_gradient(row, column, paired, slope * row->anchor.upstream);
  }
  *count = row->anchor.kept;
  return term;
}

/* Returns the term of a softmax whose one positive is a partner. */
static double term_with_margin(const score_row *row, anchor_softmax *softmax, double *count) {
  const gl_pairs *pairs = row->pairs;
  const gl_anchor *anchor = &row->anchor;
  if (pairs->shard) return negatives_term(softmax, anchor->upstream, count);
  double by_cosine, slope;
  const gl_chords chords = gl_sum_chords(pairs, anchor->index, anchor->special, 0, 1);
  const double logit = pairs->scale * gl_cosine_with_margin(pairs, anchor->index, anchor->special,
                                                            chords, &by_cosine);
  const double share = positive_share(softmax, logit, &slope);
  gl_record_partner(pairs, row->place, anchor->special, anchor->upstream * slope * by_cosine);
  return softmax_term(softmax, 1, share, slope, true, anchor->upstream, count);
}

static double softmax_term_of(const score_row *row, anchor_softmax *softmax, double *count) {
  const gl_relation last_rival = softmax->holds_positives ? GL_POSITIVE : GL_NEGATIVE;
  for (int column = 0; column < row->columns; column++) {
    if (relation_at(row, column) <= last_rival)
      softmax->peak = fmax(softmax->peak, logit_at(row, column));
  }
  for (int column = 0; column < row->columns; column++) {
    if (relation_at(row, column) <= last_rival)
      softmax->sum += exp(logit_at(row, column) - softmax->peak);
  }
  softmax->log_sum = log(softmax->sum);
  if (row->pairs->ranking == GL_SOFTMAX_WITH_MARGIN) return term_with_margin(row, softmax, count);
  double positives = 0, shares = 0, slopes = 0, slope;
  for (int column = 0; column < row->columns; column++) {
    if (relation_at(row, column) != GL_POSITIVE) continue;
    positives++;
    shares += positive_share(softmax, logit_at(row, column), &slope);
    slopes += slope;
  }
  return softmax_term(softmax, positives, shares, slopes,
                      positives < (double)gl_pairs_per_anchor(row->pairs), row->anchor.upstream,
                      count);
}

static double column_gradient(const score_row *row, int column, bool positive) {
  const gl_pairs *pairs = row->pairs;
  if (positive) return -gl_load(pairs->columns.pulls, pairs->real_dtype, column);
  return exp(logit_at(row, column) - gl_load(pairs->columns.logsumexp, pairs->real_dtype, column));
}

static double softmax_row(score_row *row, double *count) {
  const gl_pairs *pairs = row->pairs;
  anchor_softmax softmax = {.holds_positives = pairs->ranking == GL_SOFTMAX_OF_ALL,
                            .peak = -REAL_MAX};
  const bool kept = row->anchor.kept;
  const bool ranked = pairs->symmetric && row->anchor.index < pairs->sides[GL_LEFT].rows;
  const bool has_partner = pairs->ranking == GL_SOFTMAX_WITH_MARGIN;
  if (has_partner) gl_record_partner(pairs, row->place, -1, 0);
  const double term = kept ? softmax_term_of(row, &softmax, count) : 0;
  for (int column = 0; pairs->wants_gradient && column < row->columns; column++) {
    const gl_relation relation = relation_at(row, column);
    const bool positive = relation == GL_POSITIVE;
    const bool paired = (kept || ranked) && relation != GL_NO_PAIR && !(positive && has_partner);
    double gradient = paired && ranked ? column_gradient(row, column, positive) : 0;
    if (paired && kept) {
      const double logit = logit_at(row, column);
      gradient +=
          positive ? positive_gradient(&softmax, logit) : negative_gradient(&softmax, logit);
    }
    write_gradient(row, column, paired, gradient);
  }
  return term;
}

static inline double hardness_at(const score_row *row, int column, gl_relation relation) {
  return relation == GL_POSITIVE ? -logit_at(row, column) : logit_at(row, column);
}

/* The arrays are by relation. */
static double similarity_row(score_row *row, double *count) {
  const gl_similarities *given = &row->pairs->similarities;
  const int ranked = row->anchor.kept ? row->columns : 0;
  double hardest[] = {-(double)INFINITY, -(double)INFINITY}, sums[] = {0, 0};
  for (int column = 0; column < ranked; column++) {
    const gl_relation own = relation_at(row, column);
    if (own != GL_NO_PAIR) hardest[own] = fmax(hardest[own], hardness_at(row, column, own));
  }
  pair_kind kinds[] = {open_kind(given->beta, given->base, given->mines, given->epsilon,
                                 hardest[GL_NEGATIVE], hardest[GL_POSITIVE]),
                       open_kind(given->alpha, -given->base, given->mines, given->epsilon,
                                 hardest[GL_POSITIVE], hardest[GL_NEGATIVE])};
  for (int column = 0; column < ranked; column++) {
    const gl_relation own = relation_at(row, column);
    if (own != GL_NO_PAIR)
      sums[own] += kind_exponential(&kinds[own], hardness_at(row, column, own));
  }
  const double term = close_kind(&kinds[GL_NEGATIVE], sums[GL_NEGATIVE], row->anchor.upstream) +
                      close_kind(&kinds[GL_POSITIVE], sums[GL_POSITIVE], -row->anchor.upstream);
  for (int column = 0; row->pairs->wants_gradient && column < row->columns; column++) {
    const gl_relation own = relation_at(row, column);
    const pair_kind *kind = &kinds[own == GL_POSITIVE];
    write_gradient(row, column, row->anchor.kept && own != GL_NO_PAIR,
                   kind->weight * kind_exponential(kind, hardness_at(row, column, own)));
  }
  *count = row->anchor.kept;
  return term;
}

static double hardness_by_product(const score_row *row, int column, int kind) {
  const double length = gl_squared_length(row->pairs, GL_RIGHT, column);
  return gl_hardness(kind, length - 2 * logit_at(row, column));
}

static int32_t hardest_column(const score_row *row, int kind) {
  const gl_pairs *pairs = row->pairs;
  candidate rough = no_candidate(), exact = no_candidate();
  for (int column = 0; row->anchor.kept && column < row->columns; column++) {
    if (gl_is_of_kind(relation_at(row, column), kind))
      offer(&rough, hardness_by_product(row, column, kind), column);
  }
  const double least = rough.hardness - gl_products_doubt(pairs, row->anchor.index, rough.column);
  if (!(isfinite(least) && rough.runner_up >= least)) return rough.column;
  for (int column = 0; column < row->columns; column++) {
    if (!gl_is_of_kind(relation_at(row, column), kind) ||
        hardness_by_product(row, column, kind) < least)
      continue;
    const double apart = gl_sum_chords(pairs, row->anchor.index, column, 0, 1).apart;
    offer(&exact, gl_hardness(kind, gl_settled(pairs, apart)), column);
  }
  return exact.column;
}

static double hardest_row(const score_row *row, double *count) {
  const gl_pairs *pairs = row->pairs;
  const int32_t columns[] = {hardest_column(row, GL_FARTHEST_POSITIVE),
                             hardest_column(row, GL_NEAREST_NEGATIVE)};
  double squares[] = {0, 0};
  for (int i = 0; i < 2; i++) {
    if (columns[i] >= 0)
      squares[i] = gl_sum_chords(pairs, row->anchor.index, columns[i], 0, 1).apart;
  }
  return gl_hardest_triplet(pairs, &row->anchor, row->place, columns, squares, count);
}

static double term_of(score_row *row, double *count) {
  switch (row->pairs->ranking) {
    case GL_HISTOGRAMS:
      return histogram_row(row, count);
    case GL_SIGMOIDS:
      return sigmoid_row(row, count);
    case GL_SOFTMAX_OF_EACH_KIND:
      return similarity_row(row, count);
    case GL_HARDEST_PAIRS:
      return hardest_row(row, count);
    default:
      return softmax_row(row, count);
  }
}

gpuloss_status gl_host_rank(const gl_pairs *pairs, gl_rows rows, const gl_context *context) {
  (void)context;
  for (int64_t index = 0; index < rows.count; index++) {
    score_row row = open_row(pairs, rows, index);
    double count = 0;
    const double term = term_of(&row, &count);
    gl_record_anchor(pairs, &row.anchor, term, count, row.by_score, row.by_bias);
  }
  return GPULOSS_OK;
}

/* The host has one part. */
gpuloss_status gl_host_sum_columns(const gl_pairs *pairs, gl_rows rows, bool fresh,
                                   const gl_context *context) {
  (void)context;
  const int dtype = pairs->real_dtype;
  const int64_t columns = pairs->sides[GL_RIGHT].padded_rows, anchors = pairs->sides[GL_LEFT].rows;
  void *partial_sums = pairs->columns.partial_sums;
  const double lowest = dtype == GPULOSS_FLOAT64 ? -DBL_MAX : (double)-FLT_MAX;
  score_row row = open_row(pairs, rows, 0);
  for (int column = 0; column < anchors; column++) {
    double peak = fresh ? lowest : gl_load(partial_sums, dtype, column);
    double sum = fresh ? 0 : gl_load(partial_sums, dtype, columns + column);
    for (int64_t index = 0; index < rows.count && rows.first + index < anchors; index++) {
      row.start = index * columns;
      if (rows.first + index == column) {
        gl_store(pairs->columns.diagonal, dtype, column, logit_at(&row, column));
      } else {
        merge_softmax(&peak, &sum, logit_at(&row, column), 1);
      }
    }
    gl_store(partial_sums, dtype, column, peak);
    gl_store(partial_sums, dtype, columns + column, sum);
  }
  return GPULOSS_OK;
}

gpuloss_status gl_host_merge_columns(const gl_pairs *pairs, const gl_context *context) {
  (void)context;
  const gl_columns *own = &pairs->columns;
  const int dtype = pairs->real_dtype;
  const int64_t columns = pairs->sides[GL_RIGHT].padded_rows;
  for (int64_t column = 0; column < columns; column++) {
    double term = 0, logsumexp = (double)INFINITY, pull = 0;
    if (gl_anchor_is_kept(pairs, column)) {
      term = column_term(gl_load(own->partial_sums, dtype, column),
                         gl_load(own->partial_sums, dtype, columns + column),
                         gl_load(own->diagonal, dtype, column), &logsumexp, &pull);
    }
    gl_store_column(pairs, column, term, logsumexp, pull);
  }
  return GPULOSS_OK;
}
