// A call whose first inputs go through linear layers.
#pragma once

#include "core_call.h"

namespace gpuloss {

class HeadsCall {
 public:
  explicit HeadsCall(const Call &call);

  at::Tensor empty_output() const;
  // Those of other inputs than the heads' have the logits' shape. If they still await their scale,
  // float16 is too narrow.
  Gradients empty_gradients(int64_t wanted, bool unscaled) const;
  // Fills in all but the output and the expected gradient.
  void describe(CoreCall &core, const Gradients &gradients);

 private:
  struct Head {
    size_t weight;  // its place among the tensors; any bias follows it
    bool biased;
    at::ScalarType dtype;  // of the products
  };

  const Call &call_;
  size_t input_count_;
  c10::SmallVector<Head, 2> heads_;
  c10::SmallVector<gpuloss_head, 2> described_;
};

}  // namespace gpuloss
