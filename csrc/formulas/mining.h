/* Multi-similarity, and the choice of the hardest pairs. Include prelude.h, and define `real`,
 * first. */

/* An anchor's positives, or its negatives. Their share of the term is
 * log(1 + sum(exp(sharpness (similarity - base)))) / |sharpness|. A positive's similarity, and the
 * base with it, has its sign turned, so that the larger is the harder for both kinds. */
typedef struct pair_kind {
  real sharpness, base;
  real least;  /* a pair is chosen if it is harder than this */
  real peak;   /* the hardest that is chosen, or the base if that is more */
  real weight; /* of a pair's exponential in the gradient */
} pair_kind;

/* Each `hardest` is -inf if there is no such pair. */
FORMULA pair_kind open_kind(double sharpness, double base, int mines, double epsilon, real hardest,
                            real other_hardest) {
  const real least = mines ? -other_hardest - (real)epsilon : -(real)INFINITY;
  const real peak = hardest > least ? fmax(hardest, (real)base) : (real)base;
  const pair_kind kind = {(real)sharpness, (real)base, least, peak, 0};
  return kind;
}

/* NaN is chosen, so that it shows. */
FORMULA real kind_exponential(const pair_kind *kind, real hardness) {
  return hardness <= kind->least ? 0 : softmax_exp(hardness - kind->peak, kind->sharpness);
}

/* Takes the sum of the exponentials. Returns the share of the term, and completes the kind. */
FORMULA double close_kind(pair_kind *kind, double sum, double upstream) {
  const double height = (double)kind->peak - (double)kind->base,
               sharpness = (double)kind->sharpness;
  const double of_base = exp(-height * sharpness);
  kind->weight = (real)(upstream / (of_base + sum));
  return height + log1p(height == 0 ? sum : (sum - 1) + of_base) / sharpness;
}

/* The hardest pair so far. */
typedef struct candidate {
  real hardness, runner_up;
  int column; /* -1 if there is none */
} candidate;

FORMULA candidate no_candidate(void) {
  const candidate none = {-(real)INFINITY, -(real)INFINITY, -1};
  return none;
}

/* A tie goes to the lowest column, and NaN is the hardest of all, so that it shows. */
FORMULA void offer(candidate *best, real hardness, int column) {
  if (hardness < best->runner_up) return;
  if (isnan(hardness)) hardness = (real)INFINITY;
  best->runner_up = fmin(hardness, best->hardness);
  if (hardness < best->hardness) return;
  if (hardness > best->hardness || (unsigned)column < (unsigned)best->column) {
    best->hardness = hardness;
    best->column = column;
  }
}
