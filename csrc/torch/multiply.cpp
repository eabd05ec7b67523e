#include "multiply.h"

#include <ATen/Context.h>
#include <ATen/ops/addmm.h>
#include <ATen/ops/mm.h>

namespace gpuloss {
namespace {

// Adds left x right to a wider `result`, and converts only a piece of each factor at a time.
void add_converted_product(at::Tensor result, const at::Tensor &left, const at::Tensor &right) {
  constexpr int64_t kLargestPiece = 1 << 24;
  if (std::max(left.numel(), right.numel()) <= kLargestPiece) {
    at::addmm_out(result, result, left.to(result.scalar_type()), right.to(result.scalar_type()));
    return;
  }
  const int64_t rows = left.size(0), depth = left.size(1), columns = right.size(1);
  for (const int half : {0, 1}) {
    const auto cut = [&](const at::Tensor &matrix, int axis) {
      return matrix.chunk(2, axis)[half];
    };
    if (depth >= std::max(rows, columns)) {
      add_converted_product(result, cut(left, 1), cut(right, 0));
    } else if (rows >= columns) {
      add_converted_product(cut(result, 0), cut(left, 0), right);
    } else {
      add_converted_product(cut(result, 1), left, cut(right, 1));
    }
  }
}

// Whether torch takes such factors with a float32 result.
bool can_widen(const at::Tensor &factor) {
  if (!factor.is_cuda()) return false;
  if (factor.scalar_type() == at::kHalf) return !at::globalContext().allowFP16AccumulationCuBLAS();
  return python_hooks().widens_bfloat16(factor.device());
}

}  // namespace

void multiply_into(at::Tensor result, const at::Tensor &left, const at::Tensor &right,
                   const at::Tensor &addend) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const at::ScalarType dtype = result.scalar_type();
  if (left.scalar_type() == dtype) {
    addend.defined() ? at::addmm_out(result, addend, left, right) : at::mm_out(result, left, right);
    return;
  }
  if (addend.defined() && !addend.is_same(result)) result.copy_(addend);
  if (left.numel() == 0 || right.numel() == 0 || !can_widen(left)) {
    if (!addend.defined()) result.zero_();
    add_converted_product(result, left, right);
  } else if (!addend.defined()) {
    at::mm_out(result, left, right, dtype);
  } else if (result.size(0) == 1 || result.size(1) == 1) {
    result.add_(at::mm(left, right, dtype));  // addmm would take this addend for a bias, and fail
  } else {
    at::addmm_out(result, result, left, right, dtype);
  }
}

}  // namespace gpuloss
