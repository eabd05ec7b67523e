// The strides that torch's own ops give a pointwise loss's terms.
#pragma once

#include "call.h"

namespace gpuloss {

// In `nesting`, a digit is an input, and brackets are an op on what they enclose. A capital C is a
// contiguous tensor of the first input's shape. `sizes` are the inputs' broadcast ones.
at::SymDimVector term_strides(std::string_view nesting, at::TensorList inputs,
                              c10::SymIntArrayRef sizes);

}  // namespace gpuloss
