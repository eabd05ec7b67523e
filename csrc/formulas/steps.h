/* The steps of a formula, and the declaration that ends each file of csrc/losses. Include
 * descriptor.h and prelude.h, and define `real`, first.
 *
 * `x` is one element of each input, in the descriptor's order and without a label. */

typedef struct element_steps {
  /* For a loss over a list, x[0] is an unlisted class and x[1] a listed one. Its parameter is
   * 1 / width, its derivatives are opposite, and they are 0 where x[0] is -inf. */
  real (*term)(const real *x, const real *parameter);
  real (*derivative)(int input, const real *x, const real *parameter);
  /* Optional: returns what is wrong with an element, or NULL. */
  const char *(*fault)(const real *x);
  /* Optional: writes what is averaged over the kept elements. */
  void (*statistics)(const real *x, const real *parameter, real *statistic);
} element_steps;

/* Where an element is in its row. */
typedef struct place {
  int64_t column;
  bool is_label; /* the column is the row's class */
} place;

typedef struct row_state {
  real parameter[GL_MAX_PARAMETERS];
  real inverse_width;
  real label;                               /* GL_NUMBER */
  real picked, weight;                      /* the first input and the weight at the row's class */
  real peak[GL_MAX_SUMS], sum[GL_MAX_SUMS]; /* in forward; a peak is at least -REAL_MAX */
  double wide_sum[GL_MAX_SUMS];             /* for a term that cancels */
  real saved[GL_MAX_SAVED];                 /* in backward, and after a first pass */
  real upstream[GL_MAX_OUTPUTS];
} row_state;

struct declaration;

typedef struct row_steps {
  /* Optional: a formula that runs over the row first, and whose saved numbers this one sees. It
   * may take only the first inputs. */
  const struct declaration *first_pass;
  /* Optional: returns what is wrong with a kept row's GL_NUMBER, or NULL. */
  const char *(*fault)(real label, int64_t width);
  /* Optional: what the other steps see in place of x[0], and the term in place of `picked`. The
   * second finds its derivative from its result, and the engine applies the chain rule. */
  real (*transform)(real logit, place at, const row_state *row);
  real (*transform_slope)(real seen, place at, const row_state *row);

  /* Sums that could overflow are taken relative to peaks, which grow as the row is read. The first
   * of these tells what an element would raise each peak to. The second makes the sums relative to
   * `peak` instead of row->peak, linearly. */
  void (*peaks)(const real *x, const row_state *row, real *peak);
  void (*rebase)(const row_state *row, const real *peak, real *sum);
  /* Adds one element to the sums. */
  void (*accumulate)(const real *x, place at, const row_state *row, real *sum);
  /* Returns the row's loss, and writes what the derivative needs. Further outputs follow that. */
  double (*term)(const row_state *row, real *saved);
  /* By that element of x[input]. With several outputs, it is that of their sum, each times its
   * row->upstream. */
  real (*derivative)(int input, const real *x, place at, const row_state *row);
  /* Optional, for a derivative that would repeat the work of `accumulate`. The first runs beside
   * that, and writes a number for each input. From those the second gives the derivative. */
  void (*note)(int input, const real *x, const row_state *row, real *notes);
  real (*recall)(int input, const real *notes, const row_state *row);
  /* Optional: multiplies all the row's derivatives, for a mean over weights of extreme size. */
  void (*scale_slopes)(row_state *row, real factor);
} row_steps;

typedef struct declaration {
  gl_loss loss;
  element_steps element;
  row_steps row;
} declaration;

#include "formulas/common.h"
