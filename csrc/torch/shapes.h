// The shapes and dtypes of a call without heads. Sizes are symbolic, so tracers share them with
// real calls.
#pragma once

#include <ATen/ExpandUtils.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>

#include "core_call.h"
#include "term_strides.h"

namespace gpuloss {

// Among a lattice loss's inputs.
enum { kTargets = 1, kTargetLengths = 3, kPredicted, kJointWeight };

// What a loss on pairs saves before its sums.
constexpr int64_t kPairTotals = 8;

inline bool has_joint(const gpuloss_loss_info &info) {
  return info.engine == GPULOSS_LATTICE && info.input_count > kJointWeight;
}

class Shapes {
 public:
  explicit Shapes(const Call &call)
      : call(call),
        info(&loss_info(call.name)),
        inputs(call.tensors),
        pairs(info->engine == GPULOSS_STRIPS),
        overlaps(info->engine == GPULOSS_OVERLAPS),
        lattice(info->engine == GPULOSS_LATTICE),
        joint(has_joint(*info)) {
    const auto required = static_cast<size_t>(info->input_count);
    weighted = info->takes_weight && inputs.size() == required + 1;
    const size_t most = info->most_inputs;
    TORCH_CHECK_VALUE(inputs.size() >= required && inputs.size() <= most, call.name, " takes ",
                      required, " inputs, not ", inputs.size());
    TORCH_CHECK_VALUE(call.parameters.size() == static_cast<size_t>(info->parameter_count),
                      call.name, " takes ", info->parameter_count, " parameters");
    leading = inputs.slice(0, count_leading());
    full.assign(inputs[0].sym_sizes().begin(), inputs[0].sym_sizes().end());
    real = call.dtype == at::kDouble ? at::kDouble : at::kFloat;
    for (size_t i = 0; i < inputs.size(); i++) {
      const at::Tensor &input = inputs[i];
      const bool sets_precision = pairs      ? input.dim() == 2
                                  : overlaps ? i < leading.size()
                                             : i != leading.size();
      if (!input.is_cpu() && device.is_cpu()) device = input.device();
      if (input.scalar_type() == at::kDouble && sets_precision) real = at::kDouble;
      if (i > 0 && i < leading.size() && !is_full(input))
        full = at::infer_size_symdimvector(full, input.sym_sizes());
    }
    terms = lattice ? at::SymDimVector{inputs[kTargetLengths].sym_numel()} : full;
    if (info->engine == GPULOSS_POINTWISE || lattice) return;
    const auto rank = static_cast<int64_t>(full.size());
    terms.erase(terms.begin() + c10::maybe_wrap_dim(call.dim, rank, /*wrap_scalar=*/false));
  }

  size_t count_leading() const {
    if (overlaps) return 1 + (inputs[1].dim() == inputs[0].dim());
    return pairs || lattice ? 1 : info->label_input ? info->label_input : inputs.size();
  }

  // Of an overlap loss, whose `terms` are the pixels that a mask drops.
  at::SymDimVector ratios() const {
    TORCH_CHECK_VALUE(full.size() >= 2, call.name, " needs an input of shape [N, C, ...]");
    size_t batch = 0;
    while (std::string_view(info->parameters[batch].name) != "batch") batch++;
    return {full.begin() + (call.parameters[batch] != 0), full.begin() + 2};
  }

  // The core checks these too, but an allocation would fail first, and not say why.
  void check_limits() const {
    long double elements = 1;
    for (const c10::SymInt &size : full) elements *= size.expect_int();
    TORCH_CHECK(elements <= GPULOSS_MAX_ELEMENTS, "gpuloss ", info->name, ": the shape ",
                c10::SymIntArrayRef(full), " has more than 2^54 elements");
    for (size_t i = 0; (pairs || lattice) && i < inputs.size(); i++) {
      const at::IntArrayRef sizes = inputs[i].sizes();
      const auto fits = [](int64_t size) { return size <= GPULOSS_MAX_SIDE; };
      TORCH_CHECK((pairs && sizes.size() != 2) || std::all_of(sizes.begin(), sizes.end(), fits),
                  "gpuloss ", info->name, ": the shape ", sizes,
                  " has a side past the limit of 2^28");
    }
  }

  bool is_full(const at::Tensor &tensor) const { return tensor.sym_sizes().equals(full); }

  bool has_too_many_axes() const { return full.size() > GPULOSS_MAX_DIMS; }

  at::Tensor empty(c10::SymIntArrayRef sizes, at::ScalarType dtype) const {
    return at::empty_symint(sizes, at::device(device).dtype(dtype));
  }

  // Follows the inputs' memory order, so that writes are as contiguous as reads.
  at::Tensor empty_full(at::ScalarType dtype) const {
    for (const at::Tensor &input : leading) {
      if (!has_too_many_axes() && is_full(input) && input.is_non_overlapping_and_dense())
        return at::empty_strided_symint(full, input.sym_strides(), at::device(device).dtype(dtype));
    }
    return empty(full, dtype);
  }

  at::Tensor empty_output() const {
    const at::ScalarType dtype = call.dtype;
    if (call.reduction != GPULOSS_NONE) return empty({}, dtype);
    const auto is_contiguous = [](const at::Tensor &x) { return x.is_contiguous_or_false(); };
    if (info->engine == GPULOSS_POINTWISE && !has_too_many_axes() &&
        !std::all_of(inputs.begin(), inputs.end(), is_contiguous))
      return at::empty_strided_symint(
          full, term_strides(python_hooks().nesting(call.name, call.parameters), inputs, full),
          at::device(device).dtype(dtype));
    at::SymDimVector sizes = overlaps ? ratios() : terms;
    if (info->outputs > 1) sizes.insert(sizes.begin(), static_cast<int64_t>(info->outputs));
    return empty(sizes, dtype);
  }

  // Keeps those that are defined. If they are `unscaled`, they await their upstream gradient.
  void allocate(int64_t wanted, bool unscaled, Gradients &gradients) const {
    const bool awaits_terms = unscaled && call.reduction == GPULOSS_NONE;
    for (size_t i = 0; i < inputs.size(); i++) {
      if (!has_bit(wanted, i) || gradients[i].defined()) continue;
      const at::ScalarType dtype = gradient_dtype(i, unscaled);
      const bool core_sums = info->sums_gradients && !has_too_many_axes() && !awaits_terms;
      const bool own_shape = pairs || joint || (core_sums && !is_full(inputs[i]));
      gradients[i] = own_shape ? empty(inputs[i].sym_sizes(), dtype) : empty_full(dtype);
    }
  }

  at::ScalarType gradient_dtype(size_t index, bool unscaled) const {
    const at::Tensor &input = inputs[index];
    if (joint) return c10::promoteTypes(inputs[kJointWeight].scalar_type(), at::kFloat);
    // What is summed afterwards, or is one number, is not rounded yet.
    if (input.dim() == 0 || (!pairs && !is_full(input)))
      return c10::promoteTypes(real, pairs ? input.scalar_type() : real);
    if (!unscaled || input.scalar_type() != at::kHalf) return input.scalar_type();
    if (overlaps) return index == 0 ? at::kHalf : at::kFloat;
    // A loss scale comes too late to prevent an underflow, so the core scales float16 up as far as
    // the steepest slope allows. Under a loose bound, that is not far enough, and under a tiny one
    // the factor would leave float32.
    constexpr double kLoosestBound = 2048, kTiniestBound = 0x1p-40;
    const double slope =
        gpuloss_steepest_slope(info, static_cast<int>(index), call.parameters.data());
    return !weighted && kTiniestBound <= slope && slope <= kLoosestBound ? at::kHalf : at::kFloat;
  }

  // The size that gpuloss.h states for `saved`, if the call has one.
  std::optional<c10::SymInt> saved_numbers(int64_t wanted, bool steps) const {
    const int64_t reduced = call.reduction != GPULOSS_NONE;
    if (info->engine == GPULOSS_ROWWISE)
      return c10::multiply_integers(terms) * static_cast<int64_t>(info->saved_per_row) + reduced;
    if (overlaps && info->outputs == 1) return c10::multiply_integers(ratios()) * 3 + 2;
    if (lattice) return saved_by_lattice();
    if (pairs && reduced) return steps ? kPairTotals : saved_by_pairs(wanted);
    if (info->engine == GPULOSS_POINTWISE && (call.mask || weighted) &&
        call.reduction == GPULOSS_MEAN)
      return c10::SymInt(2);
    return std::nullopt;
  }

  c10::SymInt saved_by_lattice() const {
    TORCH_CHECK_VALUE(full.size() >= 3, call.name, " needs an input with at least 3 axes");
    const c10::SymInt frames = full[0] * full[1];
    if (!joint && full.size() == 3) return frames * 4 + full[0] * inputs[kTargets].sym_numel() * 2;
    return frames * (joint ? inputs[kPredicted].sym_size(1) : full[2]) * 4;
  }

  // Whether a step scales a gradient up, against an underflow in float16.
  bool magnifies(const Gradients &gradients) const {
    const auto is_half = [](const at::Tensor &x) {
      return x.defined() && x.scalar_type() == at::kHalf;
    };
    return joint ? is_half(inputs[kJointWeight])
                 : std::any_of(gradients.begin(), gradients.end(), is_half);
  }

  c10::SymInt saved_by_pairs(int64_t wanted) const {
    const auto padded = [](const c10::SymInt &size) { return (size.max(1) + 7) / 8 * 8; };
    c10::SymInt numbers = kPairTotals;
    for (size_t i = 0; i < inputs.size(); i++) {
      if (inputs[i].dim() == 2 && (i == 0 || wanted >> i & 1))
        numbers += padded(inputs[i].sym_size(0)) * padded(inputs[i].sym_size(1));
    }
    return numbers;
  }

  // What input `index` broadcasts to. A class weight and a list of classes do not broadcast.
  c10::SymIntArrayRef extent_of(const at::Tensor &input, size_t index) const {
    if (index < leading.size()) return full;
    const bool per_term =
        index == leading.size() && input.dim() <= static_cast<int64_t>(terms.size());
    return per_term ? c10::SymIntArrayRef(terms) : input.sym_sizes();
  }

  const Call &call;
  const gpuloss_loss_info *info;
  at::TensorList inputs, leading;  // the latter broadcast together
  bool pairs, overlaps, lattice, joint, weighted;
  at::Device device = at::kCPU;
  at::ScalarType real;
  at::SymDimVector full, terms;
};

}  // namespace gpuloss
