// A call of a loss, as the dispatcher ops take it and as the binding passes it on.
#pragma once

#include <ATen/core/Tensor.h>

#include <array>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "gpuloss.h"

namespace gpuloss {

using OptionalTensor = std::optional<at::Tensor>;

inline OptionalTensor if_defined(const at::Tensor &tensor) {
  return tensor.defined() ? OptionalTensor(tensor) : std::nullopt;
}

inline bool is_dual(const at::Tensor &tensor) {
  return tensor.defined() && tensor._fw_grad(/*level=*/0).defined();
}

inline bool has_bit(int64_t bits, size_t index) { return (bits >> index & 1) != 0; }

// The arguments that most ops start with.
#define GPULOSS_SCHEMA                                                      \
  "str name, Tensor[] inputs, float[] parameters, int dim, int reduction, " \
  "Tensor? mask, Tensor? divisor, float? host_divisor, ScalarType dtype"
#define GPULOSS_PARAMETERS                                                                    \
  std::string_view name, at::TensorList inputs, at::ArrayRef<double> parameters, int64_t dim, \
      int64_t reduction, const OptionalTensor &mask, const OptionalTensor &divisor,           \
      std::optional<double> host_divisor, at::ScalarType dtype
#define GPULOSS_ARGUMENTS \
  name, inputs, parameters, dim, reduction, mask, divisor, host_divisor, dtype

// Linear layers before the first inputs. Their weights and biases follow the inputs, and a last
// integer tensor has ids, whose logits follow the loss's outputs. The loss's parameters may be
// followed by a scale and a softcap for each head.
struct Heads {
  at::IntArrayRef biased;  // 0 or 1 for each
  std::optional<at::ScalarType> autocast;
  int64_t strip_rows = 0;
};

// It owns none of its lists.
struct Call {
  std::string_view name;
  at::TensorList tensors;
  at::ArrayRef<double> parameters;
  int64_t dim, reduction;
  OptionalTensor mask, divisor;
  std::optional<double> host_divisor;
  at::ScalarType dtype;
  Heads heads;

  bool has_heads() const { return !heads.biased.empty(); }
};

// By tensor. Those that are not wanted are undefined.
using Gradients = std::array<at::Tensor, GPULOSS_MAX_INPUTS + 4>;

// Set once, when the package is imported.
struct PythonHooks {
  std::function<at::Tensor(const Call &)> reference;
  // Returns a gradient for each tensor whose bit is set in `wanted`.
  std::function<std::vector<at::Tensor>(const Call &, const at::Tensor &upstream, int64_t wanted)>
      reference_backward;
  std::function<std::string(std::string_view loss, at::ArrayRef<double> parameters)> nesting;
  std::function<bool(at::Device)> widens_bfloat16;
  std::function<int64_t(at::Device)> slope_budget;  // bytes
  std::function<std::string(const char *cause)> explain_wrong_build;
  std::function<void(const char *loss, const char *cause)> reject_data;  // throws
  std::function<void()> note_tracing;
};

inline PythonHooks &python_hooks() {
  static auto *hooks = new PythonHooks;  // never destroyed: that would be after Python has ended
  return *hooks;
}

}  // namespace gpuloss
