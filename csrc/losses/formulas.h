/* Every pointwise and rowwise formula. Include core/plan.h and prelude.h, and define `real`, first.
 *
 * A pointwise loss defines, for one element `x` of its inputs:
 *   name_term(x, parameter)               the loss
 *   name_derivative(input, x, parameter)  its derivative by x[input]
 * So does a loss over a list of classes, with x[0] an unlisted class and x[1] a listed one. Its
 * parameter is 1 / width, its derivatives are opposite, and they are 0 where x[0] is -inf.
 * A monitored loss also defines:
 *   name_statistics(x, parameter, statistic)  writes what is averaged over the kept elements
 *
 * Other rowwise losses define the following. `at_label` is true for the element of the row's class.
 *   name_accumulate(x, at_label, row, sum)    adds one element to the sums
 *   name_term(row, saved)                     the row's loss, as a double; writes `saved`
 *   name_derivative(input, x, at_label, row)  its derivative by that element of x[input]
 *
 * Sums that could overflow are taken relative to peaks, which grow as the row is read:
 *   name_peaks(x, row, peak)     what this element would raise each peak to
 *   name_rebase(row, peak, sum)  makes sums relative to `peak` instead of row->peak, linearly
 *
 * With several outputs, the term returns the first and puts the others after the saved numbers,
 * and the derivative is that of their sum, each times its row->upstream.
 *
 * Any divergence of two softmaxes but KL defines one function, which softmaxes.h describes.
 */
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

#define WITHOUT_PEAKS(name)                                                     \
  FORMULA void name##_peaks(const real *x, const row_state *row, real *peak) {} \
  FORMULA void name##_rebase(const row_state *row, const real *peak, real *sum) {}

#include "losses/common.h"
#include "losses/logarithms.h"
#include "losses/softmaxes.h"

#include "losses/binary.h"
#include "losses/classes.h"
#include "losses/counts.h"
#include "losses/divergences.h"
#include "losses/embeddings.h"
#include "losses/kl_divergence.h"
#include "losses/margins.h"
#include "losses/negative_binomial.h"
#include "losses/precomputed.h"
#include "losses/regression.h"
#include "losses/shards.h"
#include "losses/tokens.h"

#include "losses/ppo.h" /* after regression.h */
