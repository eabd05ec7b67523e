#include "heads.h"

#include <algorithm>

namespace gpuloss {

HeadsCall::HeadsCall(const Call &call) : call_(call) {
  const at::IntArrayRef biased = call.heads.biased;
  const size_t factors = biased.size() + std::count(biased.begin(), biased.end(), 1);
  TORCH_CHECK_VALUE(biased.size() <= 2 && call.tensors.size() >= factors + biased.size() &&
                        call.tensors.size() <= factors + GPULOSS_MAX_INPUTS,
                    call.tensors.size(), " tensors do not suit ", biased.size(), " heads");
  size_t weight = input_count_ = call.tensors.size() - factors;
  for (size_t input = 0; input < biased.size(); input++) {
    Head head = {weight, biased[input] == 1, call.tensors[input].scalar_type()};
    for (; weight <= head.weight + head.biased; weight++)
      head.dtype = c10::promoteTypes(head.dtype, call.tensors[weight].scalar_type());
    if (head.dtype != at::kDouble) head.dtype = call.heads.autocast.value_or(head.dtype);
    heads_.push_back(head);
  }
}

at::Tensor HeadsCall::empty_output() const {
  const at::Tensor &lead = call_.tensors[0];
  at::SymDimVector sizes;
  if (call_.reduction == GPULOSS_NONE) {
    if (const int64_t outputs = loss_info(call_.name).outputs; outputs > 1)
      sizes.push_back(outputs);
    sizes.push_back(lead.sym_size(0));
  }
  return lead.new_empty_symint(sizes, call_.dtype);
}

Gradients HeadsCall::empty_gradients(int64_t wanted, bool unscaled) const {
  std::array<std::optional<at::ScalarType>, std::tuple_size_v<Gradients>> products;
  bool needs_range = false;
  for (size_t input = 0; input < heads_.size(); input++) {
    const Head &head = heads_[input];
    products[input] = products[head.weight] = products[head.weight + head.biased] = head.dtype;
    needs_range |= unscaled && head.dtype == at::kHalf;
  }
  const at::SymDimVector logits = {call_.tensors[0].sym_size(0),
                                   call_.tensors[heads_[0].weight].sym_size(0)};
  Gradients gradients;
  for (size_t i = 0; i < call_.tensors.size(); i++) {
    if (!has_bit(wanted, i)) continue;
    const at::Tensor &tensor = call_.tensors[i];
    at::ScalarType dtype = products[i].value_or(tensor.scalar_type());
    const bool is_summed_later = !products[i] && tensor.dim() != 2;
    if (c10::isReducedFloatingType(dtype) &&
        (needs_range || is_summed_later || tensor.scalar_type() == at::kFloat))
      dtype = at::kFloat;
    gradients[i] = tensor.new_empty_symint(products[i] ? tensor.sym_sizes() : logits, dtype);
  }
  return gradients;
}

void HeadsCall::describe(CoreCall &core, const Gradients &gradients) {
  for (const Head &head : heads_) {
    gpuloss_head &own = described_.emplace_back(gpuloss_head{sizeof own, dtype_of(head.dtype)});
    own.weight = core.read(call_.tensors[head.weight]);
    own.weight_gradient = written(gradients[head.weight]);
    if (head.dtype == at::kBFloat16)
      core.widens_bfloat16 = python_hooks().widens_bfloat16(call_.tensors[0].device());
    if (!head.biased) continue;
    own.bias = core.read(call_.tensors[head.weight + 1]);
    own.bias_gradient = written(gradients[head.weight + 1]);
  }
  for (size_t i = 0; i < input_count_; i++) {
    core.add_input(core.read(call_.tensors[i]));
    core.write_gradient(i, gradients[i]);
  }
  core.call.heads = described_.data();
  core.call.head_count = static_cast<int32_t>(described_.size());
  core.call.strip_rows = call_.heads.strip_rows;
  if (call_.mask) core.call.mask = as_mask(core.read(*call_.mask), call_.mask->scalar_type());
}

}  // namespace gpuloss
