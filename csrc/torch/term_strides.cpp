// Each of torch's elementwise ops orders its result's axes as its operands do, and the first one
// that moves along both of two axes decides. So a loss's strides follow from how it nests its ops.
#include "term_strides.h"

#include <algorithm>
#include <numeric>
#include <utility>

namespace gpuloss {
namespace {

// With the axes of the broadcast inputs.
struct Layout {
  at::SymDimVector sizes, strides;

  explicit Layout(size_t rank) : sizes(rank, 1), strides(rank, 0) {}

  // From the fastest axis to the slowest.
  void pack(c10::IntArrayRef order) {
    c10::SymInt step = 1;
    for (const int64_t axis : order) {
      strides[axis] = step;
      step *= sizes[axis].max(1);
    }
  }

  bool moves_along(int64_t axis) const {
    return !TORCH_GUARD_OR_FALSE(sizes[axis].sym_eq(1)) &&
           !TORCH_GUARD_OR_FALSE(strides[axis].sym_eq(0));
  }
};

at::DimVector contiguous_order(size_t rank) {
  at::DimVector order(rank);
  std::iota(order.rbegin(), order.rend(), 0);
  return order;
}

Layout layout_of(const at::Tensor &tensor, size_t rank) {
  Layout layout(rank);
  std::copy_backward(tensor.sym_sizes().begin(), tensor.sym_sizes().end(), layout.sizes.end());
  std::copy_backward(tensor.sym_strides().begin(), tensor.sym_strides().end(),
                     layout.strides.end());
  return layout;
}

// Nothing if no operand tells.
std::optional<bool> is_slower(c10::ArrayRef<Layout> operands, int64_t axis, int64_t other) {
  for (const Layout &operand : operands) {
    if (!operand.moves_along(axis) || !operand.moves_along(other)) continue;
    const c10::SymInt &stride = operand.strides[axis], &other_stride = operand.strides[other];
    if (TORCH_GUARD_OR_FALSE(stride.sym_lt(other_stride))) return false;
    if (TORCH_GUARD_OR_FALSE(stride.sym_gt(other_stride))) return true;
  }
  return std::nullopt;
}

Layout result_of(c10::ArrayRef<Layout> operands, size_t rank) {
  Layout result(rank);
  for (const Layout &operand : operands) {
    for (size_t axis = 0; axis < rank; axis++) {
      if (!TORCH_GUARD_OR_FALSE(operand.sizes[axis].sym_eq(1)))
        result.sizes[axis] = operand.sizes[axis];
    }
  }
  // The order is only partial, so the outcome depends on the sort: this one inserts, as torch's.
  at::DimVector order = contiguous_order(rank);
  for (size_t next = 1; next < rank; next++) {
    for (size_t moving = next, place = next; place-- > 0;) {
      const std::optional<bool> slower = is_slower(operands, order[place], order[moving]);
      if (slower == false) break;
      if (slower) std::swap(order[place], order[std::exchange(moving, place)]);
    }
  }
  result.pack(order);
  return result;
}

// Takes one operand from the front of `nesting`.
Layout take_operand(std::string_view &nesting, at::TensorList inputs, size_t rank) {
  const char symbol = nesting.front();
  nesting.remove_prefix(1);
  if (symbol != '(') {
    Layout layout = layout_of(inputs[symbol == 'C' ? 0 : symbol - '0'], rank);
    if (symbol == 'C') layout.pack(contiguous_order(rank));
    return layout;
  }
  std::vector<Layout> operands;
  while (nesting.front() != ')') operands.push_back(take_operand(nesting, inputs, rank));
  nesting.remove_prefix(1);
  return result_of(operands, rank);
}

}  // namespace

at::SymDimVector term_strides(std::string_view nesting, at::TensorList inputs,
                              c10::SymIntArrayRef sizes) {
  Layout nested = take_operand(nesting, inputs, sizes.size());
  if (c10::SymIntArrayRef(nested.sizes).equals(sizes)) return nested.strides;
  Layout whole(sizes.size());  // an input that the nesting lacks has added axes
  whole.sizes.assign(sizes.begin(), sizes.end());
  return result_of({std::move(nested), std::move(whole)}, sizes.size()).strides;
}

}  // namespace gpuloss
