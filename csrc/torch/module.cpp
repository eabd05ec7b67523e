// The Python module. Its `loss` is torch.ops.gpuloss.loss without the cost of parsing a schema.
#include <pybind11/functional.h>
#include <pybind11/stl.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/utils/pybind.h>

#include "core_call.h"
#include "node.h"
#include "ops.h"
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

template <class Result, class... First>
Result call_python_with(py::handle function, const Call &call, const First &...first) {
  return call_python<Result>(function, first..., call.heads.biased.vec(), call.heads.autocast,
                             call.name, call.tensors.vec(), call.parameters.vec(), call.dim,
                             call.reduction, call.mask, call.divisor, call.host_divisor,
                             call.dtype);
}

// The hooks keep their functions for good.
void set_hooks(const py::kwargs &functions) {
  const auto own = [&](const char *name) { return py::object(functions[name]).release(); };
  PythonHooks &hooks = python_hooks();
  hooks.reference = [function = own("reference")](const Call &call) {
    return call_python_with<at::Tensor>(function, call);
  };
  hooks.reference_backward = [function = own("reference_backward")](
                                 const Call &call, const at::Tensor &upstream, int64_t wanted) {
    return call_python_with<std::vector<at::Tensor>>(function, call, upstream, wanted);
  };
  hooks.nesting = [function = own("nesting")](std::string_view loss,
                                              at::ArrayRef<double> parameters) {
    return call_python<std::string>(function, loss, parameters.vec());
  };
  hooks.widens_bfloat16 = [function = own("widens_bfloat16")](at::Device device) {
    return call_python<bool>(function, device);
  };
  hooks.slope_budget = [function = own("slope_budget")](at::Device device) {
    return call_python<int64_t>(function, device);
  };
  hooks.explain_wrong_build = [function = own("explain_wrong_build")](const char *cause) {
    return call_python<std::string>(function, cause);
  };
  hooks.reject_data = [function = own("reject_data")](const char *loss, const char *cause) {
    call_python<void>(function, loss, cause);
  };
  hooks.note_tracing = [function = own("note_tracing")] { call_python<void>(function); };
}

std::vector<at::Tensor> eager_loss(std::string_view name, const std::vector<at::Tensor> &inputs,
                                   const std::vector<double> &parameters, int64_t dim,
                                   int64_t reduction, const OptionalTensor &mask,
                                   const OptionalTensor &divisor,
                                   std::optional<double> host_divisor, at::ScalarType dtype,
                                   const OptionalTensor &expected,
                                   std::optional<double> host_expected, bool overwrites,
                                   bool monitored) {
  HANDLE_TH_ERRORS
  const py::gil_scoped_release release;
  return call_loss({GPULOSS_ARGUMENTS}, {expected, host_expected, overwrites}, monitored);
  END_HANDLE_TH_ERRORS_PYBIND
}

std::vector<OptionalTensor> step_across_ranks(
    std::string_view name, const std::vector<at::Tensor> &tensors,
    const std::vector<int64_t> &biased, const std::vector<double> &parameters,
    std::optional<at::ScalarType> autocast, int64_t strip_rows, int64_t wanted,
    const at::Tensor &output, const at::Tensor &upstream, const Exchange &exchange) {
  HANDLE_TH_ERRORS
  const py::gil_scoped_release release;
  const Call call = {name,
                     tensors,
                     parameters,
                     -1,
                     GPULOSS_NONE,
                     {},
                     {},
                     {},
                     output.scalar_type(),
                     {biased, autocast, strip_rows}};
  const Gradients gradients = step_with_exchange(call, wanted, output, upstream, exchange);
  std::vector<OptionalTensor> list;
  for (size_t i = 0; i < tensors.size(); i++) list.push_back(if_defined(gradients[i]));
  return list;
  END_HANDLE_TH_ERRORS_PYBIND
}

at::Tensor attach(const at::Tensor &loss, const std::vector<at::Tensor> &tensors,
                  const std::vector<OptionalTensor> &gradients, const OptionalTensor &guess,
                  int64_t class_axis) {
  HANDLE_TH_ERRORS
  Record pass = {nullptr, {loss}, class_axis};
  for (size_t i = 0; i < tensors.size(); i++)
    pass.found.gradients.at(i) = gradients.at(i).value_or(at::Tensor());
  pass.found.guess = guess.value_or(at::Tensor());
  return record(tensors, pass);
  END_HANDLE_TH_ERRORS_PYBIND
}

py::list names(const char *const *first, int count) {
  return py::cast(std::vector<const char *>(first, first + count));
}

py::dict describe_loss(std::string_view name) {
  using namespace py::literals;
  const gpuloss_loss_info &info = loss_info(name);
  py::list parameters;
  for (const gpuloss_parameter &own : at::ArrayRef(info.parameters, info.parameter_count))
    parameters.append(py::make_tuple(own.name, own.range, own.least, own.most, own.kind));
  return py::dict("engine"_a = info.engine,
                  "input_names"_a = names(info.input_names, info.most_inputs),
                  "input_count"_a = info.input_count, "parameters"_a = parameters,
                  "label_input"_a = info.label_input, "outputs"_a = info.outputs,
                  "statistic_names"_a = names(info.statistic_names, info.statistics),
                  "mean_by_weights"_a = info.mean_by_weights != 0);
}

std::vector<std::string> list_losses() {
  std::vector<std::string> all;
  while (const gpuloss_loss_info *info = gpuloss_loss_at(all.size())) all.emplace_back(info->name);
  return all;
}

double steepest_slope(std::string_view name, int input, const std::vector<double> &parameters) {
  return gpuloss_steepest_slope(&loss_info(name), input, parameters.data());
}

}  // namespace

PYBIND11_MODULE(_C, module) {
  module.def("loss", eager_loss);
  module.def("step_across_ranks", step_across_ranks);
  module.def("attach", attach);
  module.def("whole_logits", torch::wrap_pybind_function_no_gil(whole_logits));
  module.def("describe", torch::wrap_pybind_function(describe_loss));
  module.def("list_losses", list_losses);
  module.def("steepest_slope", steepest_slope);
  define_shortcuts(module);
  module.def("set_hooks", set_hooks);
  module.attr("HAS_CUDA") = gpuloss_has_cuda() != 0;
  module.attr("MAX_BINS") = GPULOSS_MAX_BINS;
  module.attr("MAX_OVERLAP_CLASSES") = GPULOSS_MAX_OVERLAP_CLASSES;
}

}  // namespace gpuloss
