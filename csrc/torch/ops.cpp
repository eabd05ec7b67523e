#include "ops.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/core/grad_mode.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <torch/library.h>

#include "core_call.h"
#include "eager.h"
#include "heads.h"
#include "node.h"
#include "shapes.h"
#include "sites.h"

namespace gpuloss {
namespace {

// Whether the upstream gradient factors out, so that forward can write the gradients.
bool can_step(const Call &call, const gpuloss_loss_info &info) {
  const bool has_own_elements = info.engine == GPULOSS_POINTWISE ||
                                info.engine == GPULOSS_ROWWISE ||
                                (info.engine == GPULOSS_LATTICE && !has_joint(info));
  return info.outputs == 1 && (has_own_elements || call.reduction != GPULOSS_NONE);
}

// The kernels treat a divisor as a constant, and know no tangents.
bool needs_reference(const Call &call) {
  const OptionalTensor &divisor = call.divisor;
  return std::any_of(call.tensors.begin(), call.tensors.end(), is_dual) ||
         (divisor &&
          (is_dual(*divisor) || (at::GradMode::is_enabled() && divisor->requires_grad())));
}

// A bit for each tensor that needs a gradient.
int64_t trained(at::TensorList tensors) {
  int64_t bits = 0;
  for (size_t i = 0; at::GradMode::is_enabled() && i < tensors.size(); i++)
    bits |= int64_t{tensors[i].requires_grad()} << i;
  return bits;
}

// Only a plain eager call has `hints`.
template <bool kRecords>
std::vector<at::Tensor> evaluate(const Call &call, const Hints *hints, bool monitored) {
  const bool by_reference = kRecords && needs_reference(call);
  Request request = {kRecords && !by_reference ? trained(call.tensors) : 0, monitored};
  Record pass = {&call};
  if (request.wanted) {
    const gpuloss_loss_info &info = loss_info(call.name);
    pass.overwrites = hints && hints->overwrites;
    request.steps = can_step(call, info) && !pass.overwrites;
    if (info.engine == GPULOSS_ROWWISE) pass.class_axis = call.dim;
    pass.has_sequences = info.engine == GPULOSS_LATTICE;
    if (hints && request.steps && call.reduction != GPULOSS_NONE && info.engine != GPULOSS_STRIPS) {
      request.expected = hints->expected;
      if (hints->host_expected != 1) request.host_expected = hints->host_expected;
      if (!hints->expected && !hints->host_expected && !has_joint(info))
        pass.site = request.site = take_site(call, request.wanted);
    }
  }
  if (!by_reference || monitored) pass.found = forward_pass(call, request);
  std::vector<at::Tensor> results = {by_reference     ? python_hooks().reference(call)
                                     : request.wanted ? record(call.tensors, pass)
                                                      : std::move(pass.found.loss)};
  results.insert(results.end(), pass.found.statistics.begin(), pass.found.statistics.end());
  return results;
}

template <bool kRecords>
at::Tensor loss(GPULOSS_PARAMETERS) {
  return std::move(evaluate<kRecords>({GPULOSS_ARGUMENTS}, nullptr, false)[0]);
}

template <bool kRecords>
std::vector<at::Tensor> monitored_loss(GPULOSS_PARAMETERS) {
  return evaluate<kRecords>({GPULOSS_ARGUMENTS}, nullptr, true);
}

// An unreduced loss's first output finds its slopes in forward, where it can.
Request request_of_terms(const Call &call, int64_t wanted) {
  const HeadsCall heads(call);
  const bool steps = heads.can_step(wanted);
  return {steps || heads.can_save(wanted) ? wanted : 0, false, steps};
}

// Returns the loss, then if it `leads` a copy of its first output, then if `monitored` each token's
// statistics, then the `wanted` gradients for an upstream gradient of `expected`. Backward is
// faster if of several outputs only that copy gets a gradient.
template <bool kRecords>
std::vector<at::Tensor> heads_loss(std::string_view name, at::TensorList tensors,
                                   const c10::List<bool> &biased, at::ArrayRef<double> parameters,
                                   int64_t reduction, const OptionalTensor &mask,
                                   const OptionalTensor &divisor, at::ScalarType dtype,
                                   std::optional<at::ScalarType> autocast, int64_t strip_rows,
                                   const OptionalTensor &expected, int64_t wanted, bool leads,
                                   bool monitored) {
  TORCH_CHECK_VALUE(!biased.empty(), "heads_loss needs a head");
  TORCH_CHECK_VALUE(!wanted || expected,
                    "gradients in the forward pass need an expected upstream gradient");
  const bool has_several = loss_info(name).outputs > 1;
  TORCH_CHECK_VALUE(!leads || has_several, name, " has only one output");
  c10::SmallVector<int64_t, 2> heads;
  for (const bool has_bias : biased) heads.push_back(has_bias);
  const Call call = {name, tensors, parameters, -1,    reduction,
                     mask, divisor, {},         dtype, {heads, autocast, strip_rows}};
  const bool by_reference = kRecords && needs_reference(call);
  const int64_t recorded = kRecords && !by_reference ? trained(tensors) : 0;
  Request request = {wanted, false, wanted != 0, expected};
  if (recorded && !wanted && leads == has_several) request = request_of_terms(call, recorded);
  request.monitored = monitored;
  const Record pass = {&call, forward_pass(call, request), /*class_axis=*/-1};
  std::vector<at::Tensor> results;
  if (recorded && leads) {
    results = record_with_first(tensors, pass);
  } else {
    results = {by_reference ? python_hooks().reference(call)
               : recorded   ? record(tensors, pass)
                            : pass.found.loss};
    if (leads) results.push_back(results[0][0].clone());
  }
  results.insert(results.end(), pass.found.statistics.begin(), pass.found.statistics.end());
  for (const at::Tensor &gradient : pass.found.gradients) {
    if (wanted && gradient.defined()) results.push_back(gradient);
  }
  return results;
}

template <bool kRecords>
void register_losses(torch::Library &library) {
  library.impl("loss", TORCH_FN(loss<kRecords>));
  library.impl("monitored_loss", TORCH_FN(monitored_loss<kRecords>));
  library.impl("heads_loss", TORCH_FN(heads_loss<kRecords>));
}

template <auto kKernel>
auto dispatch(const char *op, const Call &call) {
  static const auto handle = c10::Dispatcher::singleton()
                                 .findSchemaOrThrow(op, "")
                                 .typed<std::remove_pointer_t<decltype(kKernel)>>();
  return handle.call(call.name, call.tensors, call.parameters, call.dim, call.reduction, call.mask,
                     call.divisor, call.host_divisor, call.dtype);
}

// Whether the dispatcher would only hand the call to the kernel that records. Skipping it saves
// time, and keeps the hints, for which the schemas have no place.
bool goes_straight(const Call &call, const Hints &hints) {
  const at::Tensor none;
  return !c10::impl::tls_is_dispatch_key_excluded(c10::DispatchKey::AutogradFunctionality) &&
         !(hints.overwrites && hooks_saved_tensors()) && are_ordinary(call.tensors) &&
         are_plain({call.mask.value_or(none), call.divisor.value_or(none),
                    hints.expected.value_or(none)});
}

}  // namespace

std::vector<at::Tensor> call_loss(const Call &call, const Hints &hints, bool monitored) {
  if (goes_straight(call, hints)) return evaluate<true>(call, &hints, monitored);
  if (monitored) return dispatch<monitored_loss<true>>("gpuloss::monitored_loss", call);
  return {dispatch<loss<true>>("gpuloss::loss", call)};
}

TORCH_LIBRARY(gpuloss, library) {
  const std::vector<at::Tag> tags = {at::Tag::pt2_compliant_tag};
  library.def("loss(" GPULOSS_SCHEMA ") -> Tensor", tags);
  library.def("monitored_loss(" GPULOSS_SCHEMA ") -> Tensor[]", tags);
  library.def(
      "heads_loss(str name, Tensor[] tensors, bool[] biased, float[] parameters, int reduction, "
      "Tensor? mask, Tensor? divisor, ScalarType dtype, ScalarType? autocast, int strip_rows, "
      "Tensor? expected, int wanted, bool leads=False, bool monitored=False) -> Tensor[]",
      tags);
}

TORCH_LIBRARY_IMPL(gpuloss, Autograd, library) { register_losses<true>(library); }
TORCH_LIBRARY_IMPL(gpuloss, CompositeExplicitAutograd, library) { register_losses<false>(library); }

}  // namespace gpuloss
