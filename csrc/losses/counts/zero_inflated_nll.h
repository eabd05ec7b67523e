/* The negative binomial, where a count is an extra zero with probability sigmoid(zero_logits). */
#pragma once

#include "losses/counts/negative_binomial_nll.h"

/* 1 - exp(-loss), the chance that the negative binomial gives more than zero. */
FORMULA real chance_of_more(real loss) {
  const real small = -small_expm1(-loss), large = 1 - softmax_exp(loss, (real)-1);
  return loss < (real)0.25 ? small : large;
}

/* sigmoid(logit) and sigmoid(-logit), each times `total`. */
typedef struct chances {
  real yes, no, odds, total;
} chances;

FORMULA chances chances_of(real logit) {
  const real odds = softmax_exp(fabs(logit), (real)-1);
  const chances of = {logit > 0 ? 1 : odds, logit > 0 ? odds : 1, odds, 1 + odds};
  return of;
}

/* That a zero is an extra one. Without extra zeros it is not, however unlikely. */
FORMULA chances posterior_of(real logit, real loss) {
  const bool never = !REAL_IS_FLOAT && logit == -(real)INFINITY && loss > 0;
  return chances_of(never ? logit : logit + loss);
}

FORMULA real zero_inflated_nll_term(const real *x, const real *parameter) {
  const binomial_parts the = binomial_parts_of(x);
  const real logit = x[3], loss = loss_of_zero(x, the);
  const chances extra = chances_of(logit);
  /* A zero costs softplus(logit) - softplus(logit + loss) + loss, which cancels if it is small. */
  const bool zero = the.count == 0, likely = zero & ((logit > 0) | (loss < (real)0.69));
  const real more = rounded_product(chance_of_more(loss), extra.no);
  const real against_zero = more * reciprocal(extra.total - more);
  const real of_zero = fmin(-logit, loss) - normal_log(posterior_of(logit, loss).total);
  const real of_count = loss + loss_of_count(x, the) + fmax(logit, (real)0);
  return unit_log1p(likely ? against_zero : extra.odds) + (likely ? 0 : zero ? of_zero : of_count);
}

/* Without a branch on the count, so that the term and the derivatives can share their work. */
FORMULA real zero_inflated_nll_derivative(int input, const real *x, const real *parameter) {
  const bool zero = x[1] == 0;
  const real loss = loss_of_zero(x, binomial_parts_of(x));
  const chances extra = chances_of(x[3]), posterior = posterior_of(x[3], loss);
  const real inverse = reciprocal(posterior.total);
  if (input == 3) {
    const real more = rounded_product(chance_of_more(loss), extra.no);
    const real of_zero = -more * (posterior.yes * inverse);
    return (zero ? of_zero : extra.yes) * reciprocal(extra.total);
  }
  const real slope = negative_binomial_nll_derivative(input, x, parameter);
  if (input == 1) return zero ? 0 : slope;
  const real drawn = posterior.no * inverse, weight = zero ? drawn : 1;
  return REAL_IS_FLOAT ? weight * slope : product(weight, slope);
}

LOSS(zero_inflated_nll) = {
    .loss = {.engine = GL_POINTWISE,
             .inputs = {INPUT(log_mean), INPUT(target), INPUT(log_inverse_dispersion),
                        INPUT(zero_logits)},
             .is_long = true,
             .apart = 1,
             .sums_gradients = true},
    .element = {.term = zero_inflated_nll_term,
                .derivative = zero_inflated_nll_derivative,
                .fault = negative_count},
};
