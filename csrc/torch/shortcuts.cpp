// On small inputs the checks in Python would take as long as the kernel. So a call is described by
// a key and its numbers, and takes a shortcut that gpuloss/_runtime/shortcuts.py found for those.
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

// It works on a list that starts with the call's numbers, then the shortcut's constants. + - * /
// append their result. The others require that a < b, a <= b or a == b is as the last says.
using Operation = std::tuple<char, size_t, size_t, bool>;
using Place = std::optional<size_t>;

// A call of the core. Each tensor is its place among those that the user passed, and each number
// its place in that list.
struct Shortcut {
  std::vector<double> constants;
  std::vector<Operation> operations;
  std::string name;
  std::vector<size_t> inputs, parameters;
  int64_t dim, reduction;
  Place mask, divisor, host_divisor;
  at::ScalarType dtype;
  Place expected, host_expected;
  std::optional<Head> head;
  py::object named_tuple;  // None, or the type that holds the loss and its statistics
};

using Numbers = c10::SmallVector<double, 32>;

// Returns whether the numbers meet every requirement.
bool derive(const Shortcut &call, Numbers &numbers) {
  numbers.append(call.constants.begin(), call.constants.end());
  for (const auto &[kind, first, second, outcome] : call.operations) {
    const double a = numbers[first], b = numbers[second];
    switch (kind) {
      case '+':
        numbers.push_back(a + b);
        break;
      case '-':
        numbers.push_back(a - b);
        break;
      case '*':
        numbers.push_back(a * b);
        break;
      case '/':
        numbers.push_back(a / b);
        break;
      default:
        if ((kind == '<' ? a < b : kind == 'l' ? a <= b : a == b) != outcome) return false;
    }
  }
  return true;
}

class Description {
 public:
  // Returns false for an object that a key cannot stand for.
  bool add(PyObject *value) {
    add_bits(Py_TYPE(value));
    if (THPVariable_CheckExact(value)) return add_tensor(THPVariable_Unpack(value));
    if (value == Py_None || PyBool_Check(value) || THPDtype_Check(value)) {
      add_bits(value);  // each exists once
    } else if (PyFloat_CheckExact(value)) {
      numbers.push_back(PyFloat_AS_DOUBLE(value));
    } else if (PyLong_CheckExact(value)) {
      int overflow = 0;
      numbers.push_back(static_cast<double>(PyLong_AsLongLongAndOverflow(value, &overflow)));
      return overflow == 0 && std::abs(numbers.back()) < 0x1p53;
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
  Numbers numbers;

 private:
  bool add_tensor(const at::Tensor &tensor) {
    if (tensor.layout() != at::kStrided || tensor.is_nested() ||
        tensor.unsafeGetTensorImpl()->has_symbolic_sizes_strides())
      return false;
    tensors.push_back(&tensor);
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

// Returns nothing if whole_logits declines.
std::vector<at::Tensor> take(const Shortcut &call, const Description &description,
                             const Numbers &numbers) {
  c10::SmallVector<at::Tensor, GPULOSS_MAX_INPUTS> inputs;
  c10::SmallVector<double, 8> parameters;
  for (const size_t place : call.inputs) inputs.push_back(*description.tensors[place]);
  for (const size_t place : call.parameters) parameters.push_back(numbers[place]);
  const auto tensor = [&](Place place) {
    return place ? OptionalTensor(*description.tensors[*place]) : std::nullopt;
  };
  const auto number = [&](Place place) {
    return place ? std::optional(numbers[*place]) : std::nullopt;
  };
  const py::gil_scoped_release release;
  if (call.head) {
    const auto &[weight, bias, dtype] = *call.head;
    OptionalTensor logits =
        whole_logits(inputs[0], *description.tensors[weight], tensor(bias), dtype);
    if (!logits) return {};
    inputs[0] = std::move(*logits);
  }
  return call_loss({call.name, inputs, parameters, call.dim, call.reduction, tensor(call.mask),
                    tensor(call.divisor), number(call.host_divisor), call.dtype},
                   {tensor(call.expected), number(call.host_expected)},
                   !call.named_tuple.is_none());
}

// try_shortcut(shortcuts, arguments, keywords, mode) returns the loss if `shortcuts` has one for
// the call, and otherwise its key, or None if no shortcut can serve it.
PyObject *try_shortcut(PyObject * /*module*/, PyObject *const *given, Py_ssize_t count) {
  HANDLE_TH_ERRORS
  TORCH_CHECK_TYPE(
      count == 4 && PyDict_Check(given[0]) && PyTuple_Check(given[1]) && PyDict_Check(given[2]),
      "try_shortcut takes a dict, a tuple, a dict and the mode");
  Description description;
  if (!describe(given[1], given[2], given[3], description)) Py_RETURN_NONE;
  py::bytes key(description.key.data(), description.key.size());
  // Owned, because another thread may clear the dict while this one runs the loss.
  const auto known = py::reinterpret_borrow<py::tuple>(PyDict_GetItem(given[0], key.ptr()));
  for (size_t i = 0; known && i < known.size(); i++) {
    PyObject *capsule = PyTuple_GET_ITEM(known.ptr(), i);
    if (capsule == Py_None) continue;  // an attempt that found none
    const Shortcut &call = *static_cast<Shortcut *>(PyCapsule_GetPointer(capsule, nullptr));
    Numbers numbers = description.numbers;
    if (!derive(call, numbers)) continue;
    std::vector<at::Tensor> results = take(call, description, numbers);
    if (results.empty()) Py_RETURN_NONE;
    if (call.named_tuple.is_none()) return THPVariable_Wrap(std::move(results[0]));
    return call.named_tuple(*py::cast(results)).release().ptr();
  }
  return key.release().ptr();
  END_HANDLE_TH_ERRORS
}

py::capsule make_shortcut(std::vector<double> constants, std::vector<Operation> operations,
                          std::string name, std::vector<size_t> inputs,
                          std::vector<size_t> parameters, int64_t dim, int64_t reduction,
                          Place mask, Place divisor, Place host_divisor, at::ScalarType dtype,
                          Place expected, Place host_expected, std::optional<Head> head,
                          py::object named_tuple) {
  return py::capsule(new Shortcut{constants, operations, GPULOSS_ARGUMENTS, expected, host_expected,
                                  head, std::move(named_tuple)},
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
