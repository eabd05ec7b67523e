/* The logistic loss of a logit, given how much of its target is no and how much is yes. */
#pragma once

/* -no log sigmoid(-logit) - yes log sigmoid(logit), as a sum that cannot cancel. */
FORMULA real logistic_loss(real logit, real no, real yes) {
  const real wrong = logit > 0 ? no : yes;
  return fma(no + yes, unit_log1p(exp(-fabs(logit))), wrong * (wrong == 0 ? 0 : fabs(logit)));
}

FORMULA real logistic_slope(real logit, real no, real yes) {
  const real odds = exp(-fabs(logit));
  return (logit > 0 ? no - yes * odds : no * odds - yes) * reciprocal(1 + odds);
}
