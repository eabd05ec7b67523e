// The dispatcher ops that serve every loss, and what Python lends to them.
#pragma once

#include <ATen/core/Tensor.h>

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

// The arguments that all ops start with.
#define GPULOSS_SCHEMA                                                      \
  "str name, Tensor[] inputs, float[] parameters, int dim, int reduction, " \
  "Tensor? mask, Tensor? divisor, float? host_divisor, ScalarType dtype"
#define GPULOSS_PARAMETERS                                                                    \
  std::string_view name, at::TensorList inputs, at::ArrayRef<double> parameters, int64_t dim, \
      int64_t reduction, const OptionalTensor &mask, const OptionalTensor &divisor,           \
      std::optional<double> host_divisor, at::ScalarType dtype
#define GPULOSS_ARGUMENTS \
  name, inputs, parameters, dim, reduction, mask, divisor, host_divisor, dtype

// The differentiable loss.
using Loss = at::Tensor(GPULOSS_PARAMETERS);
// Returns that, then its statistics, which are constants.
using MonitoredLoss = std::vector<at::Tensor>(GPULOSS_PARAMETERS);
// Returns the loss, then anything that backward needs for the inputs whose bits are in `wanted`,
// then the statistics if it is `monitored`.
using Forward = std::vector<at::Tensor>(GPULOSS_PARAMETERS, int64_t wanted, bool monitored);
// Returns a gradient for each input whose bit is set in `wanted`.
using Backward = std::vector<at::Tensor>(GPULOSS_PARAMETERS, const at::Tensor &upstream,
                                         const OptionalTensor &saved, int64_t wanted);

// These enter gpuloss::loss and gpuloss::monitored_loss through the dispatcher.
Loss call_loss;
MonitoredLoss call_monitored_loss;

// Set once, when the package is imported.
struct PythonHooks {
  std::function<Loss> reference;
  std::function<Backward> reference_backward;
  std::function<std::string(const char *cause)> explain_wrong_build;
  std::function<void(const char *loss, const char *cause)> reject_data;  // throws
  std::function<void()> note_tracing;
};
PythonHooks &python_hooks();

}  // namespace gpuloss
