/* target (log(target) - input), where the input is a log-probability and the target may be one. */
#pragma once

enum { LOG_TARGET };

FORMULA real kl_div_term(const real *x, const real *parameter) {
  const bool log_target = parameter[LOG_TARGET] != 0;
  const real p = log_target ? exp(x[1]) : x[1], log_p = log_target ? x[1] : log(x[1]);
  const real term = p * (log_p - x[0]);
  return ((log_p == -(real)INFINITY) & !isnan(x[0])) ? 0 : term;
}

/* By a target of zero it is NaN, as in torch. */
FORMULA real kl_div_derivative(int input, const real *x, const real *parameter) {
  if (parameter[LOG_TARGET] != 0) return exp(x[1]) * (input == 0 ? -1 : x[1] - x[0] + 1);
  return input == 0 ? -x[1] : x[1] == 0 ? (real)NAN : log(x[1]) - x[0] + 1;
}

LOSS(kl_div) = {
    .loss = {.engine = GL_POINTWISE,
             .inputs = {INPUT(input), INPUT(target)},
             .parameters = {FLAG(log_target)},
             .switches = 1},
    .element = {.term = kl_div_term, .derivative = kl_div_derivative},
};
