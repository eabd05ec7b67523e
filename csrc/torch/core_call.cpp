#include "core_call.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/scalar_tensor.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include "multiply.h"

namespace gpuloss {
namespace {

// Indexed by gpuloss_dtype.
constexpr at::ScalarType kScalarTypes[] = {at::ScalarType::Undefined,
                                           at::kHalf,
                                           at::kBFloat16,
                                           at::kFloat,
                                           at::kDouble,
                                           at::kByte,
                                           at::kChar,
                                           at::kShort,
                                           at::kInt,
                                           at::kLong};

gpuloss_tensor describe(const at::Tensor &tensor, void *data) {
  return {data, tensor.sizes().data(), tensor.strides().data(), static_cast<int32_t>(tensor.dim()),
          dtype_of(tensor.scalar_type())};
}

void *stream_of(at::Device device) {
  if (!device.is_cuda()) return nullptr;
  return c10::impl::VirtualGuardImpl(at::kCUDA).getStream(device).native_handle();
}

}  // namespace

gpuloss_dtype dtype_of(at::ScalarType type) {
  const auto *found = std::find(std::begin(kScalarTypes), std::end(kScalarTypes),
                                type == at::kBool ? at::kByte : type);
  TORCH_CHECK_TYPE(found != std::end(kScalarTypes), "gpuloss cannot read ", type, " tensors");
  return static_cast<gpuloss_dtype>(found - kScalarTypes);
}

gpuloss_tensor written(const at::Tensor &tensor) {
  return tensor.defined() ? describe(tensor, tensor.mutable_data_ptr()) : gpuloss_tensor{};
}

const gpuloss_loss_info &loss_info(std::string_view name) {
  char terminated[64] = {};
  name.copy(terminated, sizeof terminated - 1);
  const gpuloss_loss_info *info = gpuloss_find_loss(terminated);
  TORCH_CHECK_VALUE(info, "gpuloss has no loss named ", name);
  return *info;
}

void scale(const at::Tensor &gradient, const at::Tensor &result, const at::Tensor &upstream,
           const at::Tensor &guess, bool zero_cancels, int64_t site) {
  const auto read = [](const at::Tensor &tensor) {
    return tensor.defined() ? describe(tensor, const_cast<void *>(tensor.const_data_ptr()))
                            : gpuloss_tensor{};
  };
  const c10::DeviceGuard guard(result.device());
  const gpuloss_scaling scaling = {sizeof scaling,
                                   result.is_cuda() ? GPULOSS_CUDA : GPULOSS_HOST,
                                   stream_of(result.device()),
                                   read(gradient),
                                   written(result),
                                   read(upstream),
                                   read(guess),
                                   site,
                                   zero_cancels};
  gpuloss_report report;
  TORCH_CHECK(gpuloss_scale(&scaling, &report) == GPULOSS_OK, "gpuloss: ", report.message);
}

CoreCall::CoreCall(const Call &given, at::Device device, const gpuloss_loss_info &info)
    : device_(device), guard_(device) {
  call.struct_size = sizeof call;
  call.loss = info.name;
  call.flags = TORCH_HAS_OPEN_BOUNDS ? GPULOSS_OPEN_BOUNDS : 0;
  call.inputs = inputs_.data();
  call.gradients = gradients_.data();
  call.parameters = given.parameters.data();
  call.parameter_count = static_cast<int32_t>(given.parameters.size());
  call.dim = static_cast<int32_t>(given.dim);
  call.reduction = static_cast<int32_t>(given.reduction);
  if (given.divisor) call.divisor = read(*given.divisor);
  if (given.host_divisor) call.host_divisor = &*given.host_divisor;
  call.callback_context = this;
  call.multiply = [](void *context, const gpuloss_tensor *a, const gpuloss_tensor *b,
                     const gpuloss_tensor *addend, const gpuloss_tensor *out) {
    return from_c(context, [&](const CoreCall &self) { self.multiply(*a, *b, addend, *out); });
  };
  call.device = device.is_cuda() ? GPULOSS_CUDA : GPULOSS_HOST;
  call.stream = stream_of(device);
}

gpuloss_tensor CoreCall::read(const at::Tensor &tensor) {
  // Outside the dispatcher, nothing has yet given such tensors their values.
  if (tensor.is_neg() || tensor._is_zerotensor()) return read(keep(tensor.detach().clone()));
  if (tensor.device() == device_) {
    void *data = const_cast<void *>(tensor.const_data_ptr());
    // A tensor that is mapped from a file may start at any byte.
    const bool aligned = reinterpret_cast<uintptr_t>(data) % tensor.itemsize() == 0;
    return aligned ? describe(tensor, data) : read(keep(tensor.detach().clone()));
  }
  TORCH_CHECK(tensor.is_cpu() && tensor.dim() == 0, "expected all tensors on ", device_,
              ", but found one on ", tensor.device());
  return read(keep(at::scalar_tensor(tensor.item(), tensor.options().device(device_))));
}

void CoreCall::call_on_strip(std::function<void(int64_t, int64_t)> hook) {
  on_strip_ = std::move(hook);
  call.on_strip = [](void *context, int64_t first, int64_t rows) {
    return from_c(context, [&](const CoreCall &self) { self.on_strip_(first, rows); });
  };
}

void CoreCall::write_statistics(at::TensorList statistics) {
  for (size_t i = 0; i < statistics.size(); i++) statistics_.at(i) = written(statistics[i]);
  if (!statistics.empty()) call.statistics = statistics_.data();
}

bool CoreCall::run(decltype(gpuloss_forward) entry, const at::Tensor &saved, bool has_another_way) {
  if (saved.defined()) {
    call.saved = const_cast<void *>(saved.const_data_ptr());
    call.saved_bytes = saved.nbytes();
  }
  gpuloss_report report;
  gpuloss_status status = entry(&call, &report);
  // A kernel that the GPU refuses may leave the call to one that needs more.
  while (status == GPULOSS_SHORT_BUFFER && report.workspace_bytes > call.workspace_bytes) {
    const at::Tensor &workspace = keep(at::empty({static_cast<int64_t>(report.workspace_bytes)},
                                                 at::device(device_).dtype(at::kByte)));
    call.workspace = workspace.mutable_data_ptr();
    call.workspace_bytes = report.workspace_bytes;
    status = entry(&call, &report);
  }
  if (status == GPULOSS_UNSUPPORTED && has_another_way) return false;
  if (callback_error_) std::rethrow_exception(callback_error_);
  if (status == GPULOSS_BAD_DATA) python_hooks().reject_data(call.loss, report.message);
  TORCH_CHECK(status != GPULOSS_NO_KERNEL_IMAGE,
              python_hooks().explain_wrong_build(report.message));
  TORCH_CHECK(status == GPULOSS_OK, "gpuloss ", call.loss, ": ", report.message);
  return true;
}

at::Tensor CoreCall::wrap(const gpuloss_tensor &tensor) const {
  const auto rank = static_cast<size_t>(tensor.ndim);
  return at::for_blob(tensor.data, {tensor.sizes, rank})
      .strides(at::IntArrayRef(tensor.strides, rank))
      .options(at::device(device_).dtype(kScalarTypes[tensor.dtype]))
      .target_device(device_)
      .make_tensor();
}

void CoreCall::multiply(const gpuloss_tensor &a, const gpuloss_tensor &b,
                        const gpuloss_tensor *addend, const gpuloss_tensor &out) const {
  const at::Tensor result = wrap(out);
  multiply_into(result, wrap(a), wrap(b),
                !addend          ? at::Tensor()
                : addend == &out ? result
                                 : wrap(*addend));
}

// An exception must not unwind through C, so it waits in the call until the core has returned.
template <class Work>
int CoreCall::from_c(void *context, Work work) noexcept {
  auto *self = static_cast<CoreCall *>(context);
  try {
    work(*self);
    return 0;
  } catch (...) {
    self->callback_error_ = std::current_exception();
    return 1;
  }
}

}  // namespace gpuloss
