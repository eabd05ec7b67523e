// On small inputs the checks in Python would take as long as the kernel. But they see only what a
// key here describes, so a call with a known key may go straight to the op that the last one did.
#include <ATen/PythonTorchFunctionTLS.h>
#include <ATen/autocast_mode.h>
#include <c10/core/GradMode.h>
#include <pybind11/stl.h>
#include <torch/csrc/Dtype.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/utils/pybind.h>

#include "ops.h"
#include "shortcuts.h"
#include "whole_logits.h"

namespace gpuloss {
namespace {

namespace py = pybind11;

// The places of a weight and a bias, and the dtype of their product with the first input.
using Head = std::tuple<size_t, std::optional<size_t>, at::ScalarType>;

// A call of gpuloss::loss, with each tensor as its place among the tensors that the user passed.
struct Shortcut {
  std::string name;
  std::vector<size_t> inputs;
  std::vector<double> parameters;
  int64_t dim, reduction;
  std::optional<size_t> mask, divisor;
  std::optional<double> host_divisor;
  at::ScalarType dtype;
  std::optional<Head> head;
  py::object named_tuple;  // None, or the type that holds the results of gpuloss::monitored_loss
};

class Description {
 public:
  // Returns false for an object that a key cannot stand for.
  bool add(PyObject *value) {
    if (THPVariable_CheckExact(value)) return add_tensor(THPVariable_Unpack(value));
    add_bits(Py_TYPE(value));
    if (value == Py_None || PyBool_Check(value) || THPDtype_Check(value)) {
      add_bits(value);  // each exists once
    } else if (PyFloat_CheckExact(value)) {
      add_bits(PyFloat_AS_DOUBLE(value));
    } else if (PyLong_CheckExact(value)) {
      int overflow = 0;
      add_bits(PyLong_AsLongLongAndOverflow(value, &overflow));
      return overflow == 0;
    } else if (PyUnicode_CheckExact(value) && PyUnicode_IS_ASCII(value)) {
      add_bits(PyUnicode_GET_LENGTH(value));
      const auto *text = static_cast<const char *>(PyUnicode_DATA(value));
      key.append(text, text + PyUnicode_GET_LENGTH(value));
    } else {
      return false;
    }
    return true;
  }

  template <class Value>
  void add_bits(Value value) {
    static_assert(std::is_scalar_v<Value>, "padding would make equal values differ");
    const auto *bytes = reinterpret_cast<const char *>(&value);
    key.append(bytes, bytes + sizeof value);
  }

  c10::SmallVector<char, 512> key;
  c10::SmallVector<const at::Tensor *, 8> tensors;

 private:
  bool add_tensor(const at::Tensor &tensor) {
    if (tensor.layout() != at::kStrided || tensor.is_nested() ||
        tensor.unsafeGetTensorImpl()->has_symbolic_sizes_strides())
      return false;
    tensors.push_back(&tensor);
    add_bits(THPVariableClass);
    add_bits(tensor.scalar_type());
    add_bits(tensor.device().type());
    add_bits(tensor.device().index());
    add_bits(tensor.requires_grad());
    add_bits(tensor.dim());
    for (const int64_t size : tensor.sizes()) add_bits(size);
    return true;
  }
};

bool describe(PyObject *arguments, PyObject *keywords, PyObject *mode, Description &description) {
  // torch.jit.trace compares two runs, which must record the same ops.
  if (c10::impl::tls_is_dispatch_key_included(c10::DispatchKey::Tracer)) return false;
  if (at::impl::torch_function_mode_enabled() || !description.add(mode)) return false;
  description.add_bits(c10::GradMode::is_enabled());
  description.add_bits(c10::get_default_dtype_as_scalartype());
  for (const auto device : {at::kCPU, at::kCUDA}) {
    description.add_bits(at::autocast::is_autocast_enabled(device)
                             ? at::autocast::get_autocast_dtype(device)
                             : at::ScalarType::Undefined);
  }
  description.add_bits(PyTuple_GET_SIZE(arguments));
  for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(arguments); i++) {
    if (!description.add(PyTuple_GET_ITEM(arguments, i))) return false;
  }
  PyObject *name = nullptr, *value = nullptr;
  for (Py_ssize_t position = 0; PyDict_Next(keywords, &position, &name, &value);) {
    if (!description.add(name) || !description.add(value)) return false;
  }
  return true;
}

// Returns an undefined tensor, which Python sees as None, if whole_logits declines.
template <auto kCall>
auto take(const Shortcut &call, const Description &description) {
  c10::SmallVector<at::Tensor, GPULOSS_MAX_INPUTS> inputs;
  for (const size_t place : call.inputs) inputs.push_back(*description.tensors[place]);
  const auto optional = [&](std::optional<size_t> place) {
    return place ? OptionalTensor(*description.tensors[*place]) : std::nullopt;
  };
  const OptionalTensor mask = optional(call.mask), divisor = optional(call.divisor);
  const py::gil_scoped_release release;
  const auto loss = [&] {
    return kCall(call.name, inputs, call.parameters, call.dim, call.reduction, mask, divisor,
                 call.host_divisor, call.dtype);
  };
  if (call.head) {
    const auto &[weight, bias, dtype] = *call.head;
    OptionalTensor logits =
        whole_logits(inputs[0], *description.tensors[weight], optional(bias), dtype);
    if (!logits) return decltype(loss())();
    inputs[0] = std::move(*logits);
  }
  return loss();
}

// try_shortcut(shortcuts, arguments, keywords, mode) returns the loss if `shortcuts` has the call's
// key, the key if it has not, and None if no shortcut can serve the call.
PyObject *try_shortcut(PyObject * /*module*/, PyObject *const *given, Py_ssize_t count) {
  HANDLE_TH_ERRORS
  TORCH_CHECK_TYPE(
      count == 4 && PyDict_Check(given[0]) && PyTuple_Check(given[1]) && PyDict_Check(given[2]),
      "try_shortcut takes a dict, a tuple, a dict and the mode");
  Description description;
  if (!describe(given[1], given[2], given[3], description)) Py_RETURN_NONE;
  py::bytes key(description.key.data(), description.key.size());
  // Owned, because another thread may clear the dict while this one runs the loss.
  const auto found = py::reinterpret_borrow<py::capsule>(PyDict_GetItem(given[0], key.ptr()));
  if (!found) return key.release().ptr();
  const Shortcut &call = *found.get_pointer<Shortcut>();
  if (call.named_tuple.is_none()) return THPVariable_Wrap(take<call_loss>(call, description));
  return call.named_tuple(*py::cast(take<call_monitored_loss>(call, description))).release().ptr();
  END_HANDLE_TH_ERRORS
}

py::capsule make_shortcut(std::string name, std::vector<size_t> inputs,
                          std::vector<double> parameters, int64_t dim, int64_t reduction,
                          std::optional<size_t> mask, std::optional<size_t> divisor,
                          std::optional<double> host_divisor, at::ScalarType dtype,
                          std::optional<Head> head, py::object named_tuple) {
  return py::capsule(new Shortcut{GPULOSS_ARGUMENTS, head, std::move(named_tuple)},
                     [](void *shortcut) { delete static_cast<Shortcut *>(shortcut); });
}

PyMethodDef raw_functions[] = {
    {"try_shortcut", reinterpret_cast<PyCFunction>(reinterpret_cast<void *>(try_shortcut)),
     METH_FASTCALL},
    {}};

}  // namespace

void define_shortcuts(pybind11::module_ &module) {
  if (PyModule_AddFunctions(module.ptr(), raw_functions) != 0) throw py::error_already_set();
  module.def("make_shortcut", make_shortcut);
}

}  // namespace gpuloss
