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
  at::Tensor empty_statistics() const;
  // For as many tokens' slopes as the device's budget allows.
  at::Tensor empty_saved() const;

  // Of an unreduced loss: whether forward can find the slopes of its first output, and whether that
  // output's upstream gradient then factors out of all `wanted` gradients, or the slopes must wait.
  bool can_step(int64_t wanted) const;
  bool can_save(int64_t wanted) const;

  // Fills in all but the expected gradient. In backward, `output` is its upstream gradient.
  void describe(CoreCall &core, const gpuloss_tensor &output, const Gradients &gradients,
                const at::Tensor &statistics = {});

 private:
  struct Head {
    size_t weight;  // its place among the tensors; any bias follows it
    bool biased;
    at::ScalarType dtype;  // of the products
  };

  bool can_defer(int64_t wanted) const;
  void describe_picks(CoreCall &core);
  at::ScalarType real() const;

  const Call &call_;
  const gpuloss_loss_info &info_;
  size_t input_count_;
  at::Tensor ids_;
  std::array<int64_t, 2> output_sizes_, picked_sizes_, picked_strides_;
  c10::SmallVector<Head, 2> heads_;
  c10::SmallVector<gpuloss_head, 2> described_;
};

}  // namespace gpuloss
