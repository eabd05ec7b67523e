/* The negative binomial, where a count is an extra zero with probability sigmoid(zero_logits). */
#pragma once

#include "losses/counts/negative_binomial_nll.h"

/* 1 - exp(-loss), the chance that the negative binomial gives more than zero. */
FORMULA real chance_of_more(real loss) {
  const real small = -small_expm1(-loss), large = 1 - softmax_exp(loss, (real)-1);
  return loss < (real)0.25 ? small : large;
}

FORMULA real sigmoid(real logit) {
  const real odds = softmax_exp(fabs(logit), (real)-1);
  return (logit > 0 ? 1 : odds) * reciprocal(1 + odds);
}

/* The log odds that a zero is an extra one. Without extra zeros it is not, however unlikely. */
FORMULA real posterior_logit(real logit, real loss) {
  return logit == -(real)INFINITY && loss > 0 ? logit : logit + loss;
}

FORMULA real zero_inflated_nll_term(const real *x, const real *parameter) {
  const real logit = x[3], loss = negative_binomial_nll_term(x, parameter);
  const real odds = softmax_exp(fabs(logit), (real)-1);
  /* A zero costs softplus(logit) - softplus(logit + loss) + loss, which cancels if it is small. */
  const bool zero = x[1] == 0, likely = zero && loss < (real)0.25;
  const real more = -small_expm1(-loss) * (logit > 0 ? odds : 1);
  const real first = likely ? more * reciprocal(1 + odds - more) : odds;
  const real second = softmax_exp(fabs(posterior_logit(logit, loss)), (real)-1);
  const real bounded = logit > -loss ? at_least(-logit, 0) : loss;
  const real rest = zero ? bounded - unit_log1p(second) : loss + at_least(logit, 0);
  return unit_log1p(first) + (likely ? 0 : rest);
}

/* Without a branch on the count, so that the derivatives by several inputs can share their work. */
FORMULA real zero_inflated_nll_derivative(int input, const real *x, const real *parameter) {
  const bool zero = x[1] == 0;
  const real loss = loss_of_zero(x, binomial_parts_of(x));
  const real posterior = posterior_logit(x[3], loss), own_logit = zero ? -x[3] : x[3];
  if (input == 3) {
    const real share = sigmoid(posterior) * chance_of_more(loss);
    return sigmoid(own_logit) * (zero ? -share : 1);
  }
  const real slope = negative_binomial_nll_derivative(input, x, parameter);
  if (input == 1) return zero ? 0 : slope;
  const real drawn = sigmoid(-posterior), weight = zero ? drawn : 1;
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
