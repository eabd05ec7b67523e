// Describes tensors to the C core and calls it, with ATen's allocator and matrix products.
#pragma once

#include <c10/core/DeviceGuard.h>

#include "call.h"

namespace gpuloss {

gpuloss_dtype dtype_of(at::ScalarType type);
// An undefined tensor is absent.
gpuloss_tensor written(const at::Tensor &tensor);
// The core takes any unsigned byte for a boolean. It checks a signed one, and 0 and 1 are alike.
inline gpuloss_tensor as_mask(gpuloss_tensor mask, at::ScalarType type) {
  if (type == at::kByte) mask.dtype = GPULOSS_INT8;
  return mask;
}
const gpuloss_loss_info &loss_info(std::string_view name);

// gpuloss_scale. A tensor's values must be in its memory, and `guess` may be undefined.
void scale(const at::Tensor &gradient, const at::Tensor &result, const at::Tensor &upstream,
           const at::Tensor &guess, bool zero_cancels = false, int64_t site = 0);

// One call of the C core, and the temporaries that it reads.
class CoreCall {
 public:
  // Leaves the tensors to the caller, but for the divisor.
  CoreCall(const Call &given, at::Device device, const gpuloss_loss_info &info);
  CoreCall(const Call &given, at::Device device) : CoreCall(given, device, loss_info(given.name)) {}

  gpuloss_tensor read(const at::Tensor &tensor);
  void add_input(const gpuloss_tensor &input) { inputs_.at(call.input_count++) = input; }
  void write_gradient(size_t input, const at::Tensor &gradient) {
    gradients_.at(input) = written(gradient);
  }
  void call_on_strip(std::function<void(int64_t first, int64_t rows)> hook);
  void write_statistics(at::TensorList statistics);
  // Returns false, and has done nothing, if the call is unsupported and the caller
  // `has_another_way`.
  bool run(decltype(gpuloss_forward) entry, const at::Tensor &saved = {},
           bool has_another_way = false);

  gpuloss_call call = {};

 protected:
  const at::Tensor &keep(at::Tensor temporary) {
    return temporaries_.emplace_back(std::move(temporary));
  }

 private:
  at::Tensor wrap(const gpuloss_tensor &tensor) const;
  void multiply(const gpuloss_tensor &a, const gpuloss_tensor &b, const gpuloss_tensor *addend,
                const gpuloss_tensor &out) const;
  template <class Work>
  static int from_c(void *context, Work work) noexcept;

  at::Device device_;
  c10::DeviceGuard guard_;
  std::array<gpuloss_tensor, GPULOSS_MAX_INPUTS> inputs_ = {}, gradients_ = {};
  std::array<gpuloss_tensor, GPULOSS_MAX_STATISTICS> statistics_ = {};
  std::vector<at::Tensor> temporaries_;
  std::function<void(int64_t, int64_t)> on_strip_;
  std::exception_ptr callback_error_;
};

}  // namespace gpuloss
