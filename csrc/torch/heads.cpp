#include "heads.h"

#include <algorithm>

namespace gpuloss {

HeadsCall::HeadsCall(const Call &call) : call_(call), info_(loss_info(call.name)) {
  const at::IntArrayRef biased = call.heads.biased;
  if (!call.tensors.empty() && !call.tensors.back().is_floating_point()) ids_ = call.tensors.back();
  const size_t others =
      biased.size() + std::count(biased.begin(), biased.end(), 1) + ids_.defined();
  TORCH_CHECK_VALUE(biased.size() <= 2 && call.tensors.size() >= others + biased.size() &&
                        call.tensors.size() <= others + GPULOSS_MAX_INPUTS - ids_.defined(),
                    call.tensors.size(), " tensors do not suit ", biased.size(), " heads");
  TORCH_CHECK_VALUE(!ids_.defined() || (ids_.dim() == 2 && info_.outputs > 1),
                    "ids need 2 axes, and a loss with several outputs");
  const auto own = static_cast<size_t>(info_.parameter_count);
  TORCH_CHECK_VALUE(
      call.parameters.size() == own || call.parameters.size() == own + 2 * biased.size(), call.name,
      " takes ", own, " parameters");
  size_t weight = input_count_ = call.tensors.size() - others;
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
    if (const int64_t outputs = info_.outputs; outputs > 1)
      sizes.push_back(ids_.defined() ? ids_.sym_size(1) + outputs : c10::SymInt(outputs));
    sizes.push_back(lead.sym_size(0));
  }
  return lead.new_empty_symint(sizes, call_.dtype);
}

at::ScalarType HeadsCall::real() const {
  return call_.dtype == at::kDouble || heads_[0].dtype == at::kDouble ? at::kDouble : at::kFloat;
}

at::Tensor HeadsCall::empty_statistics() const {
  const at::Tensor &lead = call_.tensors[0];
  return lead.new_empty_symint({4, lead.sym_size(0)}, real());
}

at::Tensor HeadsCall::empty_saved() const {
  const at::Tensor &lead = call_.tensors[0];
  const c10::SymInt classes = call_.tensors[heads_[0].weight].sym_size(0).max(1);
  const auto element_bytes = static_cast<int64_t>(c10::elementSize(heads_[0].dtype));
  const c10::SymInt token_bytes = (classes + 63) / 64 * 64 * element_bytes + 8;
  const c10::SymInt budget = python_hooks().slope_budget(lead.device());
  return lead.new_empty_symint({(lead.sym_size(0) * token_bytes).min(budget)}, at::kByte);
}

bool HeadsCall::can_defer(int64_t wanted) const {
  // Under a looser bound, float16 would lose the small slopes.
  constexpr double kLoosestBound = 2048;
  const bool weighted = input_count_ > static_cast<size_t>(info_.input_count);
  for (size_t i = 0; i < input_count_; i++) {
    if (i >= heads_.size()) {
      if (has_bit(wanted, i)) return false;
    } else if (heads_[i].dtype == at::kHalf && (heads_.size() == 1 || has_bit(wanted, i))) {
      const int input = static_cast<int>(i);
      if (weighted ||
          gpuloss_steepest_slope(&info_, input, call_.parameters.data()) > kLoosestBound)
        return false;
    }
  }
  return call_.reduction == GPULOSS_NONE && !ids_.defined();
}

bool HeadsCall::can_step(int64_t wanted) const {
  return wanted >> input_count_ == 0 && can_defer(wanted);
}

bool HeadsCall::can_save(int64_t wanted) const { return heads_.size() == 1 && can_defer(wanted); }

Gradients HeadsCall::empty_gradients(int64_t wanted, bool unscaled) const {
  std::array<std::optional<at::ScalarType>, std::tuple_size_v<Gradients>> products;
  // Each token's upstream gradient would round a half once more, which one number seldom does.
  bool needs_range = unscaled && call_.reduction == GPULOSS_NONE && wanted >> input_count_ == 0;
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

// They are the output's last rows.
void HeadsCall::describe_picks(CoreCall &core) {
  gpuloss_tensor &output = core.call.output;
  TORCH_CHECK_VALUE(output.ndim == 2 && output.sizes[0] == info_.outputs + ids_.size(1),
                    "the output has no rows for the ids");
  output_sizes_ = {info_.outputs, output.sizes[1]};
  picked_sizes_ = {output.sizes[1], ids_.size(1)};
  picked_strides_ = {output.strides[1], output.strides[0]};
  const int64_t offset = info_.outputs * output.strides[0] * c10::elementSize(call_.dtype);
  described_[0].ids = core.read(ids_);
  described_[0].picked = {output.data ? static_cast<char *>(output.data) + offset : nullptr,
                          picked_sizes_.data(), picked_strides_.data(), 2, output.dtype};
  output.sizes = output_sizes_.data();
}

void HeadsCall::describe(CoreCall &core, const gpuloss_tensor &output, const Gradients &gradients,
                         const at::Tensor &statistics) {
  at::ArrayRef<double> transforms = call_.parameters.slice(info_.parameter_count);
  core.call.parameter_count = info_.parameter_count;
  for (const Head &head : heads_) {
    gpuloss_head &own = described_.emplace_back(gpuloss_head{sizeof own, dtype_of(head.dtype)});
    own.weight = core.read(call_.tensors[head.weight]);
    own.weight_gradient = written(gradients[head.weight]);
    if (!transforms.empty()) {
      own.logit_scale = transforms[0], own.softcap = transforms[1];
      transforms = transforms.slice(2);
    }
    if (!head.biased) continue;
    own.bias = core.read(call_.tensors[head.weight + 1]);
    own.bias_gradient = written(gradients[head.weight + 1]);
  }
  for (size_t i = 0; i < input_count_; i++) {
    core.add_input(core.read(call_.tensors[i]));
    core.write_gradient(i, gradients[i]);
  }
  core.call.output = output;
  described_[0].statistics = written(statistics);
  if (ids_.defined()) describe_picks(core);
  core.call.heads = described_.data();
  core.call.head_count = static_cast<int32_t>(described_.size());
  core.call.strip_rows = call_.heads.strip_rows;
  if (call_.mask) core.call.mask = as_mask(core.read(*call_.mask), call_.mask->scalar_type());
}

}  // namespace gpuloss
