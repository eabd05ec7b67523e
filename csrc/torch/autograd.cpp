// The op schemas, and one autograd function for every loss.
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/library.h>

#include "core_call.h"
#include "hints.h"

namespace gpuloss {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

template <class Signature>
const c10::TypedOperatorHandle<Signature> &op(const char *name) {
  static const auto handle =
      c10::Dispatcher::singleton().findSchemaOrThrow(name, "").typed<Signature>();
  return handle;
}

// Where a call appends its statistics, or null if it is not monitored.
using Statistics = std::vector<at::Tensor> *;

std::vector<at::Tensor> take_statistics(std::string_view name, std::vector<at::Tensor> results,
                                        Statistics statistics) {
  if (!statistics) return results;
  const auto first = results.end() - loss_info(name).statistics;
  statistics->insert(statistics->end(), first, results.end());
  results.erase(first, results.end());
  return results;
}

std::vector<at::Tensor> call_forward(GPULOSS_PARAMETERS, int64_t wanted, Statistics statistics) {
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  const auto &forward = op<Forward>("gpuloss::loss_forward");
  return take_statistics(name, forward.call(GPULOSS_ARGUMENTS, wanted, statistics != nullptr),
                         statistics);
}

// The kernels give first derivatives of plain tensors; anything more is the reference's job.
bool needs_reference(const at::Tensor &upstream) {
  return at::GradMode::is_enabled() || is_dual(upstream) ||
         upstream.key_set().has(c10::DispatchKey::Batched) ||
         c10::impl::tls_is_dispatch_key_included(c10::DispatchKey::FuncTorchDynamicLayerFrontMode);
}

std::string gradient_key(size_t input) { return "gradient " + std::to_string(input); }

// The gradients stay out of the saved tensors, so that the first backward can give them away.
std::vector<at::Tensor> forward_with_gradients(AutogradContext *context, GPULOSS_PARAMETERS,
                                               const Hints &hints, int64_t wanted,
                                               Statistics statistics) {
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  Gradients gradients;
  std::vector<at::Tensor> outputs =
      forward_expecting(GPULOSS_ARGUMENTS, hints, wanted, statistics != nullptr, gradients);
  for (size_t i = 0; i < inputs.size(); i++) {
    if (gradients[i].defined()) context->saved_data[gradient_key(i)] = std::move(gradients[i]);
  }
  return take_statistics(name, std::move(outputs), statistics);
}

// Returns whether forward left any.
bool take_gradients(AutogradContext *context, Gradients &gradients) {
  bool any = false;
  for (size_t i = 0; i < gradients.size(); i++) {
    const auto found = context->saved_data.find(gradient_key(i));
    if (found == context->saved_data.end()) continue;
    gradients[i] = found->second.toTensor();
    context->saved_data.erase(found);
    any = true;
  }
  return any;
}

}  // namespace

// Users see this name in grad_fn and in profiles.
struct FusedLoss : torch::autograd::Function<FusedLoss> {
  static constexpr bool is_traceable = true;

  // Autograd wants a gradient slot per argument, with a list counting as its tensors. The inputs
  // come first here, so that their slots do.
  static constexpr size_t kOtherArguments = 10;

  static at::Tensor forward(AutogradContext *context, at::TensorList inputs, std::string_view name,
                            at::ArrayRef<double> parameters, int64_t dim, int64_t reduction,
                            const OptionalTensor &mask, const OptionalTensor &divisor,
                            std::optional<double> host_divisor, at::ScalarType dtype,
                            const Hints &hints, Statistics statistics) {
    int64_t wanted = 0;
    for (size_t i = 0; i < inputs.size(); i++) wanted |= int64_t{inputs[i].requires_grad()} << i;
    std::vector<at::Tensor> outputs =
        hints.expects()
            ? forward_with_gradients(context, GPULOSS_ARGUMENTS, hints, wanted, statistics)
            : call_forward(GPULOSS_ARGUMENTS, wanted, statistics);
    if (hints.overwrites) context->saved_data["overwrites"] = true;
    variable_list tensors;
    tensors.reserve(inputs.size() + 3);
    tensors.insert(tensors.end(), inputs.begin(), inputs.end());
    tensors.push_back(mask.value_or(at::Tensor()));
    tensors.push_back(divisor.value_or(at::Tensor()));
    tensors.push_back(outputs.size() > 1 ? outputs[1] : at::Tensor());
    // Autograd refuses to save these, and some of torch's losses accept them as targets.
    for (at::Tensor &tensor : tensors) {
      if (tensor.defined() && tensor.is_inference()) tensor = tensor.clone();
    }
    context->save_for_backward(std::move(tensors));
    // One flat tuple: compiled autograd hashes it, and cannot hash a list.
    std::vector<c10::IValue> call = {std::string(name), dim, reduction, host_divisor, dtype};
    call.insert(call.end(), parameters.begin(), parameters.end());
    context->saved_data["call"] = c10::ivalue::Tuple::create(std::move(call));
    return std::move(outputs[0]);
  }

  static variable_list backward(AutogradContext *context, const variable_list &upstreams) {
    const variable_list tensors = context->get_saved_variables();
    const size_t count = tensors.size() - 3;
    const at::TensorList inputs(tensors.data(), count);
    const OptionalTensor mask = if_defined(tensors[count]),
                         divisor = if_defined(tensors[count + 1]),
                         saved = if_defined(tensors[count + 2]);
    const at::ArrayRef<c10::IValue> call =
        context->saved_data["call"].toTupleRef().elements().asArrayRef();
    const std::string_view name = call[0].toStringRef();
    const int64_t dim = call[1].toInt(), reduction = call[2].toInt();
    const std::optional<double> host_divisor = call[3].toOptional<double>();
    const at::ScalarType dtype = call[4].toScalarType();
    c10::SmallVector<double> parameters;
    for (const c10::IValue &parameter : call.slice(5)) parameters.push_back(parameter.toDouble());

    int64_t wanted = 0;
    for (size_t i = 0; i < count; i++) wanted |= int64_t{context->needs_input_grad(i)} << i;
    std::vector<at::Tensor> gradients;
    if (needs_reference(upstreams[0])) {
      gradients = python_hooks().reference_backward(GPULOSS_ARGUMENTS, upstreams[0], saved, wanted);
    } else if (context->saved_data.size() > 1 && are_ordinary(upstreams) && are_ordinary(tensors)) {
      Gradients targets;
      const bool written = take_gradients(context, targets);
      if (context->saved_data.count("overwrites") && wanted & 1) {
        // Whatever else saved this input, and this node too, now raises if it asks for it.
        torch::autograd::impl::bump_version(inputs[0]);
        if (may_overwrite(inputs[0], at::TensorList(tensors).slice(1)) &&
            !upstreams[0].is_alias_of(inputs[0]))
          targets[0] = inputs[0].detach();
      }
      const at::AutoDispatchBelowADInplaceOrView below_autograd;
      gradients = backward_into(GPULOSS_ARGUMENTS, upstreams[0], saved, wanted, std::move(targets),
                                written);
    } else {
      const at::AutoDispatchBelowADInplaceOrView below_autograd;
      gradients = op<Backward>("gpuloss::loss_backward")
                      .call(GPULOSS_ARGUMENTS, upstreams[0], saved, wanted);
    }
    variable_list slots(count + kOtherArguments);
    for (size_t i = 0, next = 0; i < count; i++) {
      if (wanted >> i & 1) slots[i] = std::move(gradients[next++]);
    }
    return slots;
  }
};

namespace {

at::Tensor compute_loss(GPULOSS_PARAMETERS, const Hints & /*hints*/, Statistics statistics) {
  return std::move(call_forward(GPULOSS_ARGUMENTS, /*wanted=*/0, statistics)[0]);
}

at::Tensor record_loss(GPULOSS_PARAMETERS, const Hints &hints, Statistics statistics) {
  const bool recording = at::GradMode::is_enabled();
  bool differentiate = false, dual = false;
  for (const at::Tensor &input : inputs) {
    differentiate |= recording && input.requires_grad();
    dual |= is_dual(input);
  }
  if (dual || (divisor && (is_dual(*divisor) || (recording && divisor->requires_grad())))) {
    if (statistics) compute_loss(GPULOSS_ARGUMENTS, hints, statistics);
    return python_hooks().reference(GPULOSS_ARGUMENTS);
  }
  if (!differentiate) return compute_loss(GPULOSS_ARGUMENTS, hints, statistics);
  return FusedLoss::apply(inputs, name, parameters, dim, reduction, mask, divisor, host_divisor,
                          dtype, hints, statistics);
}

template <auto kRun>
at::Tensor loss(GPULOSS_PARAMETERS) {
  return kRun(GPULOSS_ARGUMENTS, {}, nullptr);
}

template <auto kRun>
std::vector<at::Tensor> loss_then_statistics(GPULOSS_PARAMETERS, const Hints &hints,
                                             bool monitored) {
  std::vector<at::Tensor> results(1);
  at::Tensor value = kRun(GPULOSS_ARGUMENTS, hints, monitored ? &results : nullptr);
  results[0] = std::move(value);
  return results;
}

template <auto kRun>
std::vector<at::Tensor> monitored_loss(GPULOSS_PARAMETERS) {
  return loss_then_statistics<kRun>(GPULOSS_ARGUMENTS, {}, true);
}

template <auto kRun>
void register_losses(torch::Library &library) {
  library.impl("loss", TORCH_FN(loss<kRun>));
  library.impl("monitored_loss", TORCH_FN(monitored_loss<kRun>));
}

}  // namespace

at::Tensor call_loss(GPULOSS_PARAMETERS) {
  return op<Loss>("gpuloss::loss").call(GPULOSS_ARGUMENTS);
}

std::vector<at::Tensor> call_monitored_loss(GPULOSS_PARAMETERS) {
  return op<MonitoredLoss>("gpuloss::monitored_loss").call(GPULOSS_ARGUMENTS);
}

std::vector<at::Tensor> call_loss_with_hints(GPULOSS_PARAMETERS, const Hints &hints,
                                             bool monitored) {
  const at::Tensor none;
  const bool heeded =
      at::GradMode::is_enabled() && !c10::InferenceMode::is_enabled() && !hooks_saved_tensors() &&
      are_ordinary(inputs) &&
      are_ordinary({mask.value_or(none), divisor.value_or(none), hints.expected.value_or(none)});
  if (heeded) return loss_then_statistics<record_loss>(GPULOSS_ARGUMENTS, hints, monitored);
  if (monitored) return call_monitored_loss(GPULOSS_ARGUMENTS);
  return {call_loss(GPULOSS_ARGUMENTS)};
}

PythonHooks &python_hooks() {
  static auto *hooks = new PythonHooks;  // never destroyed: that would be after Python has ended
  return *hooks;
}

TORCH_LIBRARY(gpuloss, library) {
  const std::vector<at::Tag> tags = {at::Tag::pt2_compliant_tag};
  library.def("loss(" GPULOSS_SCHEMA ") -> Tensor", tags);
  library.def("monitored_loss(" GPULOSS_SCHEMA ") -> Tensor[]", tags);
  library.def("loss_forward(" GPULOSS_SCHEMA ", int wanted, bool monitored=False) -> Tensor[]",
              tags);
  library.def("loss_backward(" GPULOSS_SCHEMA
              ", Tensor upstream, Tensor? saved, int wanted) -> Tensor[]",
              tags);
}

TORCH_LIBRARY_IMPL(gpuloss, Autograd, library) { register_losses<record_loss>(library); }

TORCH_LIBRARY_IMPL(gpuloss, CompositeExplicitAutograd, library) {
  register_losses<compute_loss>(library);
}

}  // namespace gpuloss
