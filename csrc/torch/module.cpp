// The Python module. Its `loss` is torch.ops.gpuloss.loss without the cost of parsing a schema.
#include <pybind11/functional.h>
#include <pybind11/stl.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/utils/pybind.h>

#include "core_call.h"
#include "hints.h"
#include "shortcuts.h"
#include "whole_logits.h"

namespace gpuloss {
namespace {

namespace py = pybind11;

// Calls Python from any thread, with the GIL held until every Python object is gone.
template <class Result, class... Arguments>
Result call_python(py::handle function, const Arguments &...arguments) {
  const py::gil_scoped_acquire gil;
  try {
    return function(arguments...).template cast<Result>();
  } catch (py::error_already_set &error) {
    // In this form the autograd engine keeps the exception's type across threads.
    error.restore();
    python_error persistent;
    persistent.persist();
    throw std::move(persistent);
  }
}

void set_hooks(py::function reference, py::function reference_backward, py::function explain,
               py::function reject_data, py::function note_tracing) {
  PythonHooks &hooks = python_hooks();
  hooks.reference = [function = reference.release()](GPULOSS_PARAMETERS) {
    return call_python<at::Tensor>(function, name, inputs.vec(), parameters.vec(), dim, reduction,
                                   mask, divisor, host_divisor, dtype);
  };
  hooks.reference_backward = [function = reference_backward.release()](
                                 GPULOSS_PARAMETERS, const at::Tensor &upstream,
                                 const OptionalTensor & /*saved*/, int64_t wanted) {
    return call_python<std::vector<at::Tensor>>(function, upstream, wanted, name, inputs.vec(),
                                                parameters.vec(), dim, reduction, mask, divisor,
                                                host_divisor, dtype);
  };
  hooks.explain_wrong_build = [function = explain.release()](const char *cause) {
    return call_python<std::string>(function, cause);
  };
  hooks.reject_data = [function = reject_data.release()](const char *loss, const char *cause) {
    call_python<void>(function, loss, cause);
  };
  hooks.note_tracing = [function = note_tracing.release()] { call_python<void>(function); };
}

template <auto kCall>
auto loss(std::string_view name, const std::vector<at::Tensor> &inputs,
          const std::vector<double> &parameters, int64_t dim, int64_t reduction,
          const OptionalTensor &mask, const OptionalTensor &divisor,
          std::optional<double> host_divisor, at::ScalarType dtype) {
  HANDLE_TH_ERRORS
  const py::gil_scoped_release release;
  return kCall(GPULOSS_ARGUMENTS);
  END_HANDLE_TH_ERRORS_PYBIND
}

std::vector<at::Tensor> loss_with_hints(
    std::string_view name, const std::vector<at::Tensor> &inputs,
    const std::vector<double> &parameters, int64_t dim, int64_t reduction,
    const OptionalTensor &mask, const OptionalTensor &divisor, std::optional<double> host_divisor,
    at::ScalarType dtype, const OptionalTensor &expected, std::optional<double> host_expected,
    bool overwrites, bool monitored) {
  HANDLE_TH_ERRORS
  const py::gil_scoped_release release;
  return call_loss_with_hints(GPULOSS_ARGUMENTS, {expected, host_expected, overwrites}, monitored);
  END_HANDLE_TH_ERRORS_PYBIND
}

// A gpuloss_head's tensors, and its dtype.
using Head = std::tuple<at::Tensor, OptionalTensor, OptionalTensor, OptionalTensor, at::ScalarType>;

// gpuloss_forward or gpuloss_backward with heads, on tensors that gpuloss/_heads allocates.
void run_heads(std::string_view name, const std::vector<at::Tensor> &inputs,
               const std::vector<Head> &heads, const std::vector<OptionalTensor> &gradients,
               const std::vector<double> &parameters, int64_t reduction, const OptionalTensor &mask,
               const OptionalTensor &divisor, int64_t strip_rows, const at::Tensor &output,
               const OptionalTensor &expected, bool backward, bool widens_bfloat16,
               const std::function<void(int64_t, int64_t)> &on_strip) {
  HANDLE_TH_ERRORS
  const py::gil_scoped_release release;
  CoreCall core(loss_info(name), inputs.at(0).device(), parameters, -1, reduction);
  core.widens_bfloat16 = widens_bfloat16;
  const auto if_read = [&](const OptionalTensor &tensor) {
    return tensor ? core.read(*tensor) : gpuloss_tensor{};
  };
  const at::Tensor none;
  std::vector<gpuloss_head> described;
  for (const auto &[weight, bias, weight_gradient, bias_gradient, dtype] : heads) {
    described.push_back({sizeof(gpuloss_head), dtype_of(dtype), core.read(weight), if_read(bias),
                         written(weight_gradient.value_or(none)),
                         written(bias_gradient.value_or(none))});
  }
  for (size_t i = 0; i < inputs.size(); i++) {
    core.add_input(core.read(inputs[i]));
    core.write_gradient(i, gradients.at(i).value_or(none));
  }
  core.call.heads = described.data();
  core.call.head_count = static_cast<int32_t>(described.size());
  if (mask) core.call.mask = as_mask(core.read(*mask), mask->scalar_type());
  core.call.divisor = if_read(divisor);
  core.call.strip_rows = strip_rows;
  core.call.output = backward ? core.read(output) : written(output);
  core.call.expected = if_read(expected);
  if (backward && expected) core.call.flags |= GPULOSS_GRADIENTS_WRITTEN;
  if (on_strip) core.call_on_strip(std::cref(on_strip));
  core.run(backward ? gpuloss_backward : gpuloss_forward);
  END_HANDLE_TH_ERRORS_PYBIND
}

}  // namespace

PYBIND11_MODULE(_C, module) {
  module.def("loss", loss<call_loss>);
  module.def("monitored_loss", loss<call_monitored_loss>);
  module.def("loss_with_hints", loss_with_hints);
  module.def("run_heads", run_heads);
  module.def("whole_logits", torch::wrap_pybind_function_no_gil(whole_logits));
  define_shortcuts(module);
  module.def("set_hooks", set_hooks);
  module.attr("HAS_CUDA") = gpuloss_has_cuda() != 0;
  module.attr("MAX_BINS") = GPULOSS_MAX_BINS;
}

}  // namespace gpuloss
