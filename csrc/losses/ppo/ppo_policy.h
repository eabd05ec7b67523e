/* PPO's clipped surrogate, negated. The ratio stays from low to high, or for a negative advantage
 * from low to dual, which may be infinite. Gradients are torch's for the formula as it is usually
 * written, so a tie of two branches halves. */
#pragma once

#include "formulas/logarithms.h"

enum { LOW, HIGH, DUAL };

/* The loss is -advantage times this ratio. */
FORMULA real clipped_ratio(real ratio, real advantage, const real *parameter) {
  const real floor = advantage < 0 ? parameter[LOW] : 0;
  const real ceiling = advantage < 0 ? parameter[DUAL] : parameter[HIGH];
  return ratio > ceiling ? ceiling : at_least(ratio, floor);
}

FORMULA real ppo_policy_term(const real *x, const real *parameter) {
  return -x[2] * clipped_ratio(exp(x[0] - x[1]), x[2], parameter);
}

FORMULA real ppo_policy_derivative(int input, const real *x, const real *parameter) {
  const real ratio = exp(x[0] - x[1]), advantage = x[2];
  const real clipped = clipped_ratio(ratio, advantage, parameter);
  if (input == 2) {
    const real clamped = at_least(clipped, parameter[LOW]);
    return advantage == 0 ? (real)-0.5 * (ratio + clamped) : -clipped;
  }
  const bool ties = advantage < 0 && ratio == parameter[DUAL];
  /* At an open bound the clamped branch is flat, and ties with the other. */
  const bool halves =
      parameter[GL_OPEN_BOUNDS] != 0 && (ratio == parameter[LOW] || ratio == parameter[HIGH]);
  const real slope = (ties ? (real)-0.5 : -1) * (halves ? (real)0.5 : 1) * advantage * clipped;
  return by_prediction_or_target(input, ratio < clipped || ratio > clipped ? 0 : slope);
}

FORMULA void ppo_policy_statistics(const real *x, const real *parameter, real *statistic) {
  const real log_ratio = x[0] - x[1], ratio = exp(log_ratio);
  statistic[0] = ratio < parameter[LOW] || ratio > parameter[HIGH] ? 1 : 0;
  statistic[1] = exp_excess(log_ratio, ratio);
}

LOSS(ppo_policy) = {
    .loss = {.engine = GL_POINTWISE,
             .inputs = {INPUT(log_probs), INPUT(old_log_probs), INPUT(advantages)},
             .parameters = {UP_TO_ONE(low), FROM_ONE(high), PAST_ONE(dual)},
             .statistics = {"clip_fraction", "approx_kl"}},
    .element = {.term = ppo_policy_term,
                .derivative = ppo_policy_derivative,
                .statistics = ppo_policy_statistics},
};
