/* A value function's squared error. */
#pragma once

PLANNING const char *value_as_mse(const double *parameter, bool weighted) { return "mse"; }

LOSS(value) = {
    .loss = {.engine = GL_POINTWISE,
             .inputs = {INPUT(values), INPUT(returns)},
             .choose = value_as_mse},
};
