// When a kernel may change a tensor behind the dispatcher's back. Nothing that traces or wraps
// tensors would see that.
#pragma once

#include "call.h"

namespace gpuloss {

// A dispatch mode or a transform sees this thread's ops.
bool is_watched();

// Each is undefined, or has its values in its memory, on a device that the core knows.
bool are_plain(at::TensorList tensors);

// Whether an op on these tensors would go straight to its kernel.
inline bool are_ordinary(at::TensorList tensors) { return !is_watched() && are_plain(tensors); }
// Such hooks are there to free memory, and they turn off autograd's check for changed tensors.
bool hooks_saved_tensors();
bool may_overwrite(const at::Tensor &tensor, at::TensorList others);

}  // namespace gpuloss
