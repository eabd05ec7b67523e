// The passes of the C core over a call, below autograd. They allocate what they return.
#pragma once

#include "call.h"

namespace gpuloss {

// What a forward pass is to find beside the loss.
struct Request {
  int64_t wanted = 0;  // a bit for each tensor that needs a gradient
  bool monitored = false;
  // It writes those gradients, for a guess of the upstream gradient. Otherwise it saves what a
  // backward pass over the inputs needs: with heads, the first output's slopes.
  bool steps = false;
  OptionalTensor expected;
  std::optional<double> host_expected;
  int64_t site = 0;  // which tells the guess instead; see sites.h
};

struct Found {
  at::Tensor loss, saved;
  c10::SmallVector<at::Tensor, GPULOSS_MAX_STATISTICS> statistics;
  Gradients gradients;  // of a step. Unreduced, they have the inputs' broadcast shape
  at::Tensor guess;     // the upstream gradient that they are for, unless that is 1
};

// From a gradient for each bit of `wanted`.
Gradients by_tensor(std::vector<at::Tensor> list, int64_t wanted);

// These go through the dispatcher, so that tracers see them.
Found forward_pass(const Call &call, const Request &request);
Gradients backward_pass(const Call &call, const at::Tensor &upstream, const at::Tensor &saved,
                        int64_t wanted);

// The same backward pass, which writes the first gradient over the first input.
Gradients backward_pass_in_place(const Call &call, const at::Tensor &upstream,
                                 const at::Tensor &saved, int64_t wanted);

// For a loss with several outputs: fills `output`, has `exchange` fill `upstream` for some rows at
// a time, and returns the gradients for that.
using Exchange = std::function<void(int64_t first, int64_t rows)>;
Gradients step_with_exchange(const Call &call, int64_t wanted, const at::Tensor &output,
                             const at::Tensor &upstream, const Exchange &exchange);

}  // namespace gpuloss
