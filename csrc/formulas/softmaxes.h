/* What the divergences of two softmaxes share. A first pass finds both softmaxes. A divergence then
 * has one function, name_share(pair, parameter), which is one class's part of it. Every share but
 * the total variation's is of second order in p - q, so an error in a softmax's sum hardly reaches
 * the value. */
#pragma once

#define OF_SOFTMAXES .engine = GL_ROWS, .inputs = {INPUT(p_logits), INPUT(q_logits)}
enum { SCALE }; /* of the logits: their first parameter */

typedef struct class_pair {
  real p, q;
  real log_ratio;  /* log(p / q), which is NaN where both logits are -inf */
  real difference; /* p - q, with all its digits where they nearly agree */
} class_pair;

typedef struct class_share {
  real value;
  real by_p, by_q; /* its derivatives by log p and by log q */
} class_share;

/* Where the saved numbers are. All but the offset come as two: p's, then q's. */
enum { LARGEST_LOGITS = 0, INVERSE_SUMS = 2, LOG_RATIO_OFFSET = 4, SLOPE_SUMS = 5 };

/* The first pass. */

FORMULA void softmaxes_peaks(const real *x, const row_state *row, real *peak) {
  for (int i = 0; i < 2; i++) peak[i] = x[i];
}

FORMULA void softmaxes_rebase(const row_state *row, const real *peak, real *sum) {
  for (int i = 0; i < 2; i++) sum[i] *= softmax_exp(row->peak[i] - peak[i], row->parameter[SCALE]);
}

FORMULA void softmaxes_accumulate(const real *x, place at, const row_state *row, real *sum) {
  for (int i = 0; i < 2; i++) sum[i] += softmax_exp(x[i] - row->peak[i], row->parameter[SCALE]);
}

FORMULA double softmaxes_term(const row_state *row, real *saved) {
  for (int i = 0; i < 2; i++) {
    saved[LARGEST_LOGITS + i] = row->peak[i];
    /* The sum is at least 1, so one Newton step does what a division with all its cases would. */
    const real estimate = reciprocal(row->sum[i]);
    saved[INVERSE_SUMS + i] = fma(estimate, fma(-row->sum[i], estimate, (real)1), estimate);
  }
  saved[LOG_RATIO_OFFSET] = log(row->sum[1] / row->sum[0]);
  return 0;
}

LOSS(softmaxes) = {
    .loss = {OF_SOFTMAXES, .peaks = 2, .sums = 2, .saved = 5},
    .row = {.peaks = softmaxes_peaks,
            .rebase = softmaxes_rebase,
            .accumulate = softmaxes_accumulate,
            .term = softmaxes_term},
};

/* The second pass sums the shares. The sums of the slopes carry the gradient back through the
 * softmaxes, and also take out what rounding left in their normalisation. */

FORMULA class_pair pair_of(const real *x, const row_state *row) {
  const real *saved = row->saved, scale = row->parameter[SCALE];
  const real first = x[0] - saved[LARGEST_LOGITS], second = x[1] - saved[LARGEST_LOGITS + 1];
  const real p = rounded_product(softmax_exp(first, scale), saved[INVERSE_SUMS]);
  const real q = rounded_product(softmax_exp(second, scale), saved[INVERSE_SUMS + 1]);
  const real log_ratio = (first - second) * scale + saved[LOG_RATIO_OFFSET];
  const real near = q * small_expm1(log_ratio);
  const class_pair pair = {p, q, log_ratio, fabs(log_ratio) < (real)0.25 ? near : p - q};
  return pair;
}

FORMULA double divergence_term(const row_state *row, real *saved) {
  for (int i = 0; i < SLOPE_SUMS; i++) saved[i] = row->saved[i];
  for (int i = 0; i < 2; i++) saved[SLOPE_SUMS + i] = row->sum[1 + i];
  return (double)row->sum[0];
}

/* For a divergence whose slopes, before the scale, are at most 1 in size. */
PLANNING double slope_of_scale(int input, const double *parameter) { return parameter[SCALE]; }

/* A class's derivative by one side's logarithm, and that side's probability. */
FORMULA void note_share(int input, class_pair pair, class_share share, real *notes) {
  notes[0] = input == 0 ? share.by_p : share.by_q;
  notes[1] = input == 0 ? pair.p : pair.q;
}

FORMULA real recall_share(int input, const real *notes, const row_state *row) {
  const real slope_sum = input == 0 ? row->saved[SLOPE_SUMS] : row->saved[SLOPE_SUMS + 1];
  return (notes[0] - notes[1] * slope_sum) * row->parameter[SCALE];
}

/* Defines the other steps from the share. */
#define FROM_SHARE(name)                                                                     \
  FORMULA void name##_accumulate(const real *x, place at, const row_state *row, real *sum) { \
    const class_share share = name##_share(pair_of(x, row), row->parameter);                 \
    sum[0] += share.value;                                                                   \
    sum[1] += share.by_p;                                                                    \
    sum[2] += share.by_q;                                                                    \
  }                                                                                          \
  FORMULA void name##_note(int input, const real *x, const row_state *row, real *notes) {    \
    const class_pair pair = pair_of(x, row);                                                 \
    note_share(input, pair, name##_share(pair, row->parameter), notes);                      \
  }                                                                                          \
  FORMULA real name##_derivative(int input, const real *x, place at, const row_state *row) { \
    real notes[2];                                                                           \
    name##_note(input, x, row, notes);                                                       \
    return recall_share(input, notes, row);                                                  \
  }

#define SECOND_PASS(name)                                                             \
  .first_pass = &softmaxes, .accumulate = name##_accumulate, .term = divergence_term, \
  .derivative = name##_derivative, .note = name##_note, .recall = recall_share
