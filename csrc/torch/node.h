// Forward has written the gradients, for a guess of the upstream gradient, so backward only scales
// them. It then reads no input, and a program may change those as torch's losses allow.
//
// The inputs are still kept, but read only where they are needed: for a second derivative, for
// `inplace`, and where the upstream gradient does not factor out.
#pragma once

#include "passes.h"

namespace gpuloss {

struct Record {
  const Call *call;  // null if the loss cannot be computed again
  Found found;
  std::optional<int64_t> class_axis;  // of unreduced terms' gradients
  bool overwrites = false;            // backward may put the first gradient in its input
  int64_t site = 0;                   // that told the guess
  bool has_sequences = false;         // the terms are a lattice loss's
};

// Returns the loss, whose grad_fn leads to `tensors`.
at::Tensor record(at::TensorList tensors, const Record &pass);

// For several outputs, of which forward has found only the first's gradients or slopes. Returns
// them all, and a copy of the first. Those serve while nothing but that copy gets a gradient.
std::vector<at::Tensor> record_with_first(at::TensorList tensors, const Record &pass);

}  // namespace gpuloss
