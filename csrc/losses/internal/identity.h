/* Not a loss. With it the pointwise engine converts, sums and scales numbers that were computed
 * elsewhere, so masks, divisors and dtypes are handled in one place. */
#pragma once

FORMULA real identity_term(const real *x, const real *parameter) { return x[0]; }

FORMULA real identity_derivative(int input, const real *x, const real *parameter) { return x[0]; }

LOSS(identity) = {
    .loss = {.engine = GL_POINTWISE,
             .inputs = {INPUT(numbers)},
             .is_identity = true,
             .is_internal = true},
    .element = {.term = identity_term, .derivative = identity_derivative},
};
