// `expect_grad` and `inplace`. Neither changes a result, so a call is free to ignore them.
#pragma once

#include <array>

#include "ops.h"

namespace gpuloss {

struct Hints {
  OptionalTensor expected;
  std::optional<double> host_expected;
  bool overwrites = false;  // the first input, with its gradient

  bool expects() const { return expected || host_expected; }
};

// By input, in the inputs' broadcast shape unless the core sums them. Those that are not wanted are
// undefined.
using Gradients = std::array<at::Tensor, GPULOSS_MAX_INPUTS>;

// Returns the loss, then the statistics if it is `monitored`.
std::vector<at::Tensor> call_loss_with_hints(GPULOSS_PARAMETERS, const Hints &hints,
                                             bool monitored);

// The forward op, which also fills `gradients` for each input whose bit is set in `wanted`.
std::vector<at::Tensor> forward_expecting(GPULOSS_PARAMETERS, const Hints &hints, int64_t wanted,
                                          bool monitored, Gradients &gradients);
// The backward op, into those of `gradients` that are defined, which forward may have `written`.
std::vector<at::Tensor> backward_into(GPULOSS_PARAMETERS, const at::Tensor &upstream,
                                      const OptionalTensor &saved, int64_t wanted,
                                      Gradients gradients, bool written);

// Whether an op on these tensors would go straight to its kernel.
bool are_ordinary(at::TensorList tensors);
// Such hooks are there to free memory, and they turn off autograd's check for changed tensors.
bool hooks_saved_tensors();
bool may_overwrite(const at::Tensor &tensor, at::TensorList others);

}  // namespace gpuloss
