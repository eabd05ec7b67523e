// The differentiable ops. Users' exported programs hold their schemas, which therefore never
// change.
#pragma once

#include "call.h"

namespace gpuloss {

// `expect_grad` and `inplace`. Neither changes what is computed, so a call is free to ignore them.
struct Hints {
  OptionalTensor expected;
  std::optional<double> host_expected;
  bool overwrites = false;  // the first input, with its gradient
};

// gpuloss::loss, or if it is `monitored`, gpuloss::monitored_loss. Returns the loss, then any
// statistics.
std::vector<at::Tensor> call_loss(const Call &call, const Hints &hints, bool monitored);

}  // namespace gpuloss
