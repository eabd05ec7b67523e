#include "whole_logits.h"

#include <ATen/ops/linear.h>
#include <torch/csrc/autograd/custom_function.h>

#include "eager.h"
#include "multiply.h"

namespace gpuloss {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

namespace {

at::Tensor product(const at::Tensor &input, const at::Tensor &weight, const OptionalTensor &bias) {
  if (!c10::isReducedFloatingType(input.scalar_type())) return at::linear(input, weight, bias);
  at::Tensor logits = input.new_empty({input.size(0), weight.size(0)}, at::kFloat);
  multiply_into(logits, input, weight.t(), bias.value_or(at::Tensor()));
  return logits;
}

}  // namespace

struct WholeLogits : torch::autograd::Function<WholeLogits> {
  static constexpr bool is_traceable = true;

  static at::Tensor forward(AutogradContext *context, const at::Tensor &input,
                            const at::Tensor &weight, const OptionalTensor &bias) {
    const auto kept_if = [](bool is_needed, const at::Tensor &factor) {
      return !is_needed ? at::Tensor() : factor.is_inference() ? factor.clone() : factor;
    };
    context->save_for_backward(
        {kept_if(weight.requires_grad(), input), kept_if(input.requires_grad(), weight)});
    context->saved_data["biased"] = bias.has_value();
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    return product(input, weight, bias);
  }

  static variable_list backward(AutogradContext *context, const variable_list &upstreams) {
    const variable_list head = context->get_saved_variables();
    const at::Tensor &factor = head[0].defined() ? head[0] : head[1];
    const at::Tensor slopes =
        factor.defined() ? upstreams[0].to(factor.scalar_type()) : upstreams[0];
    std::optional<at::AutoDispatchBelowADInplaceOrView> below_autograd;
    if (!at::GradMode::is_enabled() && !is_dual(slopes)) below_autograd.emplace();
    variable_list gradients(3);
    if (context->needs_input_grad(0)) gradients[0] = slopes.mm(head[1]);
    // A dropped row's zeros would not cancel a NaN. A kept row's NaN has reached its slopes.
    if (context->needs_input_grad(1)) gradients[1] = slopes.t().mm(head[0].nan_to_num(0, 0, 0));
    if (context->saved_data["biased"].toBool() && context->needs_input_grad(2))
      gradients[2] = upstreams[0].sum(0);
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
  // torch has no derivative for a product that widens.
  const auto is_trained = [](const at::Tensor &x) { return x.defined() && x.requires_grad(); };
  const bool widens = c10::isReducedFloatingType(dtype);
  if (at::GradMode::is_enabled() &&
      (widens ? std::any_of(head.begin(), head.end(), is_trained) : is_trained(weight)))
    return WholeLogits::apply(head[0], head[1], if_defined(head[2]));
  return product(head[0], head[1], if_defined(head[2]));
}

}  // namespace gpuloss
