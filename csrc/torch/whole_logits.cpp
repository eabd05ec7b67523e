#include "whole_logits.h"

#include <ATen/ops/linear.h>
#include <torch/csrc/autograd/custom_function.h>

#include "eager.h"

namespace gpuloss {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

struct WholeLogits : torch::autograd::Function<WholeLogits> {
  static constexpr bool is_traceable = true;

  static at::Tensor forward(AutogradContext *context, const at::Tensor &input,
                            const at::Tensor &weight, const OptionalTensor &bias) {
    context->save_for_backward({input.is_inference() ? input.clone() : input,
                                input.requires_grad() ? weight : at::Tensor()});
    context->saved_data["biased"] = bias.has_value();
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    return at::linear(input, weight, bias);
  }

  static variable_list backward(AutogradContext *context, const variable_list &upstreams) {
    const variable_list head = context->get_saved_variables();
    const at::Tensor &slopes = upstreams[0];
    std::optional<at::AutoDispatchBelowADInplaceOrView> below_autograd;
    if (!at::GradMode::is_enabled() && !is_dual(slopes)) below_autograd.emplace();
    variable_list gradients(3);
    if (context->needs_input_grad(0)) gradients[0] = slopes.mm(head[1]);
    // A dropped row's zeros would not cancel a NaN. A kept row's NaN has reached its slopes.
    if (context->needs_input_grad(1)) gradients[1] = slopes.t().mm(head[0].nan_to_num(0, 0, 0));
    if (context->saved_data["biased"].toBool() && context->needs_input_grad(2))
      gradients[2] = slopes.sum(0);
    return gradients;
  }
};

OptionalTensor whole_logits(const at::Tensor &input, const at::Tensor &weight,
                            const OptionalTensor &bias, at::ScalarType dtype) {
  std::array<at::Tensor, 3> head = {input, weight, bias.value_or(at::Tensor())};
  // A checkpoint must save the same tensors twice, and a dispatch mode may see only one of its
  // runs.
  if (hooks_saved_tensors() || !are_ordinary(head) ||
      std::any_of(head.begin(), head.end(), is_dual))
    return std::nullopt;
  for (at::Tensor &tensor : head) {
    if (tensor.defined() && tensor.scalar_type() != dtype) tensor = tensor.to(dtype);
  }
  if (at::GradMode::is_enabled() && weight.requires_grad())
    return WholeLogits::apply(head[0], head[1], if_defined(head[2]));
  return at::linear(head[0], head[1], if_defined(head[2]));
}

}  // namespace gpuloss
