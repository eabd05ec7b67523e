#pragma once

#include "ops.h"

namespace gpuloss {

// The strides of a pointwise loss's terms in torch, which a program's later `view` may rely on.
// `sizes` are those of the broadcast inputs.
at::SymDimVector term_strides(std::string_view name, at::TensorList inputs,
                              at::ArrayRef<double> parameters, c10::SymIntArrayRef sizes);

}  // namespace gpuloss
