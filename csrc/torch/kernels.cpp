// The forward and backward ops: find the shapes, allocate, and call the C core.
#include <ATen/ExpandUtils.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>
#include <torch/library.h>

#include "core_call.h"
#include "hints.h"

namespace gpuloss {
namespace {

// The shapes of one call. Sizes are symbolic, so the Meta kernels share this with the real ones.
class Shapes {
 public:
  Shapes(std::string_view name, at::TensorList inputs, int64_t dim, at::ScalarType dtype)
      : info(&loss_info(name)) {
    const auto required = static_cast<size_t>(info->input_count);
    weighted = info->takes_weight && inputs.size() == required + 1;
    TORCH_CHECK_VALUE(inputs.size() == required + weighted, name, " takes ", required,
                      " inputs, not ", inputs.size());
    leading = info->label_input ? inputs.slice(0, info->label_input) : inputs;
    full.assign(inputs[0].sym_sizes().begin(), inputs[0].sym_sizes().end());
    real = dtype == at::kDouble ? at::kDouble : at::kFloat;
    for (size_t i = 0; i < inputs.size(); i++) {
      const at::Tensor &input = inputs[i];
      const bool is_label = info->engine == GPULOSS_ROWWISE && i == leading.size();
      if (!input.is_cpu() && device.is_cpu()) device = input.device();
      if (input.scalar_type() == at::kDouble && !is_label) real = at::kDouble;
      if (i > 0 && i < leading.size() && !is_full(input))
        full = at::infer_size_symdimvector(full, input.sym_sizes());
    }
    terms = full;
    if (info->engine == GPULOSS_POINTWISE) return;
    const auto rank = static_cast<int64_t>(full.size());
    terms.erase(terms.begin() + c10::maybe_wrap_dim(dim, rank, /*wrap_scalar=*/false));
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

  at::Tensor empty_output(int64_t reduction, at::ScalarType dtype) const {
    if (reduction != GPULOSS_NONE) return empty({}, dtype);
    if (info->engine == GPULOSS_POINTWISE) return empty_full(dtype);
    at::SymDimVector sizes = terms;
    if (info->outputs > 1) sizes.insert(sizes.begin(), static_cast<int64_t>(info->outputs));
    return empty(sizes, dtype);
  }

  // Leaves exactly the `wanted` gradients defined, and keeps those that are.
  void allocate(at::TensorList inputs, int64_t wanted, Gradients &gradients) const {
    for (size_t i = 0; i < inputs.size(); i++) {
      if (!(wanted >> i & 1)) {
        gradients[i].reset();
      } else if (!gradients[i].defined()) {
        // A broadcast input's gradient is summed afterwards, so it must not be rounded yet.
        gradients[i] = empty_full(is_full(inputs[i]) ? inputs[i].scalar_type() : real);
      }
    }
  }

  // The size that gpuloss.h states for `saved`, if the call has one.
  std::optional<c10::SymInt> saved_numbers(int64_t reduction, bool masked) const {
    const int64_t reduced = reduction != GPULOSS_NONE;
    if (info->engine == GPULOSS_ROWWISE)
      return c10::multiply_integers(terms) * static_cast<int64_t>(info->saved_per_row) + reduced;
    if (info->engine == GPULOSS_STRIPS && reduced) return c10::multiply_integers(full) + 1;
    if (info->engine == GPULOSS_POINTWISE && (masked || weighted) && reduction == GPULOSS_MEAN)
      return c10::SymInt(2);
    return std::nullopt;
  }

  // What input `index` broadcasts to. A class weight and a list of classes do not broadcast.
  c10::SymIntArrayRef extent_of(const at::Tensor &input, size_t index) const {
    if (index < leading.size()) return full;
    const bool per_term =
        index == leading.size() && input.dim() <= static_cast<int64_t>(terms.size());
    return per_term ? c10::SymIntArrayRef(terms) : input.sym_sizes();
  }

  const gpuloss_loss_info *info;
  at::TensorList leading;  // the inputs before any label
  bool weighted;
  at::Device device = at::kCPU;
  at::ScalarType real;
  at::SymDimVector full, terms;
};

class LossCall : public CoreCall {
 public:
  LossCall(const Shapes &shapes, at::TensorList inputs, at::ArrayRef<double> parameters,
           int64_t dim, int64_t reduction, const OptionalTensor &mask,
           const OptionalTensor &divisor, const std::optional<double> &host_divisor)
      : CoreCall(*shapes.info, shapes.device, parameters, dim, reduction), shapes_(shapes) {
    for (size_t i = 0; i < inputs.size(); i++)
      add_input(read_as(inputs[i], shapes.extent_of(inputs[i], i)));
    if (mask) call.mask = read_as(*mask, shapes.terms);
    if (divisor) call.divisor = read(*divisor);
    if (host_divisor) call.host_divisor = &*host_divisor;
  }

  // `sizes` is what the tensor broadcasts to.
  gpuloss_tensor read_as(const at::Tensor &tensor, c10::SymIntArrayRef sizes) {
    const bool copies = shapes_.has_too_many_axes() && tensor.dim() > 0;
    return read(copies ? keep(tensor.expand_symint(sizes).contiguous()) : tensor);
  }

  void write_to(const Gradients &gradients) {
    for (size_t i = 0; i < gradients.size(); i++) write_gradient(i, gradients[i]);
  }

 private:
  const Shapes &shapes_;
};

template <bool kRun>
std::vector<at::Tensor> forward(GPULOSS_PARAMETERS, bool save) {
  const Shapes shapes(name, inputs, dim, dtype);
  at::Tensor output = shapes.empty_output(reduction, dtype), saved;
  if (const auto count = shapes.saved_numbers(reduction, mask.has_value()); save && count)
    saved = shapes.empty({*count}, shapes.real);
  if constexpr (kRun) {
    LossCall core(shapes, inputs, parameters, dim, reduction, mask, divisor, host_divisor);
    core.call.output = written(output);
    core.run(gpuloss_forward, saved);
  }
  if (saved.defined()) return {std::move(output), std::move(saved)};
  return {std::move(output)};
}

template <bool kRun>
std::vector<at::Tensor> differentiate(GPULOSS_PARAMETERS, const at::Tensor &upstream,
                                      const OptionalTensor &saved, int64_t wanted,
                                      Gradients &gradients, uint32_t flags) {
  const Shapes shapes(name, inputs, dim, dtype);
  shapes.allocate(inputs, wanted, gradients);
  if constexpr (kRun) {
    LossCall core(shapes, inputs, parameters, dim, reduction, mask, divisor, host_divisor);
    core.write_to(gradients);
    core.call.flags |= flags;
    core.call.output = core.read_as(upstream, upstream.sym_sizes());
    const at::Tensor dense = saved ? saved->contiguous() : at::Tensor();
    TORCH_CHECK(!saved || (dense.device() == shapes.device && dense.scalar_type() == shapes.real),
                "gpuloss: the tensor saved by forward came back with another device or dtype");
    core.run(gpuloss_backward, dense);
  }
  std::vector<at::Tensor> result;
  for (size_t i = 0; i < inputs.size(); i++) {
    if (!gradients[i].defined()) continue;
    if (!shapes.is_full(inputs[i])) {
      gradients[i] =
          at::sum_to(gradients[i], inputs[i].sym_sizes()).to(inputs[i].scalar_type()).contiguous();
    }
    if (inputs[i].device() != shapes.device) gradients[i] = gradients[i].cpu();
    result.push_back(std::move(gradients[i]));
  }
  return result;
}

template <bool kRun>
std::vector<at::Tensor> backward(GPULOSS_PARAMETERS, const at::Tensor &upstream,
                                 const OptionalTensor &saved, int64_t wanted) {
  Gradients fresh;
  return differentiate<kRun>(GPULOSS_ARGUMENTS, upstream, saved, wanted, fresh, 0);
}

template <bool kRun>
void register_kernels(torch::Library &library) {
  library.impl("loss_forward", TORCH_FN(forward<kRun>));
  library.impl("loss_backward", TORCH_FN(backward<kRun>));
}

}  // namespace

std::vector<at::Tensor> forward_expecting(GPULOSS_PARAMETERS, const Hints &hints, int64_t wanted,
                                          Gradients &gradients) {
  const Shapes shapes(name, inputs, dim, dtype);
  at::Tensor output = shapes.empty_output(reduction, dtype);
  at::Tensor saved = shapes.empty(
      {shapes.saved_numbers(reduction, mask.has_value()).value_or(0) + 1}, shapes.real);
  shapes.allocate(inputs, wanted, gradients);
  LossCall core(shapes, inputs, parameters, dim, reduction, mask, divisor, host_divisor);
  core.call.output = written(output);
  core.write_to(gradients);
  if (hints.expected) core.call.expected = core.read(*hints.expected);
  if (hints.host_expected) core.call.host_expected = &*hints.host_expected;
  core.run(gpuloss_forward, saved);
  return {std::move(output), std::move(saved)};
}

std::vector<at::Tensor> backward_into(GPULOSS_PARAMETERS, const at::Tensor &upstream,
                                      const OptionalTensor &saved, int64_t wanted,
                                      Gradients gradients, bool written) {
  return differentiate<true>(GPULOSS_ARGUMENTS, upstream, saved, wanted, gradients,
                             written ? GPULOSS_GRADIENTS_WRITTEN : 0);
}

TORCH_LIBRARY_IMPL(gpuloss, CPU, library) { register_kernels<true>(library); }
TORCH_LIBRARY_IMPL(gpuloss, CUDA, library) { register_kernels<true>(library); }
TORCH_LIBRARY_IMPL(gpuloss, Meta, library) { register_kernels<false>(library); }

}  // namespace gpuloss
