#include "eager.h"

#include <ATen/SavedTensorHooks.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <torch/csrc/autograd/function.h>

#include <algorithm>

namespace gpuloss {
namespace {

using Key = c10::DispatchKey;

bool is_within(c10::DispatchKeySet keys, c10::DispatchKeySet allowed) {
  return (keys | allowed) == allowed;
}

bool overlaps_itself(const at::Tensor &tensor) {
  c10::SmallVector<std::pair<int64_t, int64_t>> axes;
  for (int64_t axis = 0; axis < tensor.dim(); axis++) {
    if (tensor.size(axis) > 1) axes.emplace_back(tensor.stride(axis), tensor.size(axis));
  }
  std::sort(axes.begin(), axes.end());
  int64_t reach = 0;
  for (const auto &[stride, size] : axes) {
    if (stride <= reach) return true;
    reach += stride * (size - 1);
  }
  return false;
}

// A compiled graph may keep an alias of its result, with a version that does not follow this one.
bool may_be_saved_unseen(const at::Tensor &tensor) {
  const auto &maker = (tensor.is_view() ? tensor._base() : tensor).grad_fn();
  return maker && maker->name().find("Compiled") != std::string::npos &&
         tensor.storage().use_count() > 1u + tensor.is_view();
}

}  // namespace

bool is_watched() {
  return !is_within(c10::impl::tls_local_dispatch_key_set().included_, c10::default_included_set);
}

bool are_plain(at::TensorList tensors) {
  static const c10::DispatchKeySet ordinary({Key::CPU, Key::CUDA, Key::AutogradCPU,
                                             Key::AutogradCUDA, Key::AutocastCPU, Key::AutocastCUDA,
                                             Key::ADInplaceOrView});
  return std::all_of(tensors.begin(), tensors.end(), [](const at::Tensor &tensor) {
    return !tensor.defined() || is_within(tensor.key_set(), ordinary);
  });
}

bool hooks_saved_tensors() { return at::SavedTensorDefaultHooks::get_hooks().has_value(); }

bool may_overwrite(const at::Tensor &tensor, at::TensorList others) {
  return !may_be_saved_unseen(tensor) && tensor.dim() <= GPULOSS_MAX_DIMS &&
         !overlaps_itself(tensor) &&
         std::none_of(others.begin(), others.end(), [&](const at::Tensor &other) {
           return other.defined() && other.is_alias_of(tensor);
         });
}

}  // namespace gpuloss
