// The Python module. Its `loss` is torch.ops.gpuloss.loss without the cost of parsing a schema.
#include <ATen/PythonTorchFunctionTLS.h>
#include <pybind11/stl.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/utils/pybind.h>

#include "gpuloss.h"
#include "ops.h"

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

void set_hooks(py::function reference, py::function reference_backward, py::function explain) {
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
}

at::Tensor loss(std::string_view name, const std::vector<at::Tensor> &inputs,
                const std::vector<double> &parameters, int64_t dim, int64_t reduction,
                const OptionalTensor &mask, const OptionalTensor &divisor,
                std::optional<double> host_divisor, at::ScalarType dtype) {
  HANDLE_TH_ERRORS
  const py::gil_scoped_release release;
  return call_loss(GPULOSS_ARGUMENTS);
  END_HANDLE_TH_ERRORS_PYBIND
}

// Float32 tensors of one shape on one device, with nothing in Python that could intercept them.
bool read_ordinary_inputs(PyObject *tuple,
                          c10::SmallVector<at::Tensor, GPULOSS_MAX_INPUTS> &inputs) {
  for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(tuple); i++) {
    PyObject *item = PyTuple_GET_ITEM(tuple, i);
    if (!THPVariable_CheckExact(item)) return false;
    const at::Tensor &input = inputs.emplace_back(THPVariable_Unpack(item));
    if (input.scalar_type() != at::kFloat || input.layout() != at::kStrided || input.is_nested() ||
        input.unsafeGetTensorImpl()->has_symbolic_sizes_strides() ||
        input.device() != inputs[0].device() || input.sizes() != inputs[0].sizes())
      return false;
  }
  return !inputs.empty() && !at::impl::torch_function_mode_enabled();
}

// try_loss(name, inputs, parameters, dim, reduction, mode) runs the most common calls, and returns
// None for all others. On small inputs the checks in Python would take as long as the kernel.
PyObject *try_loss(PyObject * /*module*/, PyObject *const *arguments, Py_ssize_t count) {
  HANDLE_TH_ERRORS
  TORCH_CHECK_TYPE(count == 6 && PyTuple_Check(arguments[1]) && PyTuple_Check(arguments[2]),
                   "try_loss takes six arguments, with inputs and parameters as tuples");
  c10::SmallVector<at::Tensor, GPULOSS_MAX_INPUTS> inputs;
  if (!read_ordinary_inputs(arguments[1], inputs)) Py_RETURN_NONE;
  const auto mode = py::cast<std::string_view>(arguments[5]);
  const bool on_gpu = inputs[0].is_cuda() && gpuloss_has_cuda();
  if (on_gpu ? mode == "torch" : !(inputs[0].is_cpu() && mode == "native")) Py_RETURN_NONE;

  const auto name = py::cast<std::string_view>(arguments[0]);
  const auto dim = py::cast<int64_t>(arguments[3]), reduction = py::cast<int64_t>(arguments[4]);
  c10::SmallVector<double> parameters;
  for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(arguments[2]); i++)
    parameters.push_back(py::cast<double>(PyTuple_GET_ITEM(arguments[2], i)));
  at::Tensor result;
  {
    const py::gil_scoped_release release;
    result = call_loss(name, inputs, parameters, dim, reduction, {}, {}, {}, at::kFloat);
  }
  return THPVariable_Wrap(std::move(result));
  END_HANDLE_TH_ERRORS
}

PyMethodDef raw_functions[] = {
    {"try_loss", reinterpret_cast<PyCFunction>(reinterpret_cast<void *>(try_loss)), METH_FASTCALL},
    {}};

}  // namespace

PYBIND11_MODULE(_C, module) {
  module.def("loss", loss);
  if (PyModule_AddFunctions(module.ptr(), raw_functions) != 0) throw py::error_already_set();
  module.def("set_hooks", set_hooks);
  module.attr("HAS_CUDA") = gpuloss_has_cuda() != 0;
  module.attr("MAX_BINS") = GPULOSS_MAX_BINS;
}

}  // namespace gpuloss
