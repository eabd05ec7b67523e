// torch's matrix product, with a float32 result from halves wherever they are.
#pragma once

#include "call.h"

namespace gpuloss {

// result = left x right + addend, which is undefined, `result` itself or a row.
void multiply_into(at::Tensor result, const at::Tensor &left, const at::Tensor &right,
                   const at::Tensor &addend);

}  // namespace gpuloss
