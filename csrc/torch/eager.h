// When a kernel may change a tensor behind the dispatcher's back. Nothing that traces or wraps
// tensors would see that.
#pragma once

#include "call.h"

namespace gpuloss {

// Whether an op on these tensors would go straight to its kernel.
bool are_ordinary(at::TensorList tensors);
// Such hooks are there to free memory, and they turn off autograd's check for changed tensors.
bool hooks_saved_tensors();
bool may_overwrite(const at::Tensor &tensor, at::TensorList others);

}  // namespace gpuloss
