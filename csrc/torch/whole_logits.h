// A head's logits, where they are so few that the host's time decides.
#pragma once

#include "call.h"

namespace gpuloss {

// linear(input, weight, bias) of matrices in `dtype`, but at least in float32, for a loss whose
// gradient is 0 in the rows that it drops. Such a row's input may hold anything. Empty under a
// transform, a tracer or hooks on saved tensors.
OptionalTensor whole_logits(const at::Tensor &input, const at::Tensor &weight,
                            const OptionalTensor &bias, at::ScalarType dtype);

}  // namespace gpuloss
