// The forward and backward ops: find the shapes, allocate, and call the C core.
#include <ATen/Context.h>
#include <ATen/ExpandUtils.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>
#include <torch/library.h>

#include "core_call.h"
#include "hints.h"
#include "term_strides.h"

namespace gpuloss {
namespace {

// Where the user allows TF32, one plain product is faster than three exact ones. Where the user
// allows float16 sums, torch refuses a float16 product with a float32 result.
uint32_t product_flags(at::ScalarType dtype) {
  const at::Context &settings = at::globalContext();
  const bool widens_float16 = !settings.allowFP16AccumulationCuBLAS();
  const bool exact = settings.float32Precision(at::Float32Backend::CUDA, at::Float32Op::MATMUL) !=
                     at::Float32Precision::TF32;
  return (widens_float16 && exact ? GPULOSS_SPLIT_PRODUCTS : 0) |
         (widens_float16 || dtype != at::kHalf ? GPULOSS_HALF_PRODUCTS : 0);
}

// The matrices of a strips loss that get no gradient.
uint32_t constant_flags(at::TensorList inputs, int64_t wanted) {
  uint32_t flags = 0, next = GPULOSS_FIRST_IS_CONSTANT;
  for (size_t i = 0; i < inputs.size(); i++) {
    if (inputs[i].dim() != 2) continue;
    if (!(wanted >> i & 1)) flags |= next;
    next = GPULOSS_SECOND_IS_CONSTANT;
  }
  return flags;
}

// The shapes of one call. Sizes are symbolic, so the Meta kernels share this with the real ones.
class Shapes {
 public:
  Shapes(std::string_view name, at::TensorList inputs, int64_t dim, at::ScalarType dtype)
      : info(&loss_info(name)), inputs(inputs), pairs(info->engine == GPULOSS_STRIPS) {
    const auto required = static_cast<size_t>(info->input_count);
    weighted = info->takes_weight && inputs.size() == required + 1;
    const size_t most = pairs ? GPULOSS_MAX_INPUTS : required + weighted;
    TORCH_CHECK_VALUE(inputs.size() >= required && inputs.size() <= most, name, " takes ", required,
                      " inputs, not ", inputs.size());
    leading = inputs.slice(0, pairs ? 1 : info->label_input ? info->label_input : inputs.size());
    full.assign(inputs[0].sym_sizes().begin(), inputs[0].sym_sizes().end());
    real = dtype == at::kDouble ? at::kDouble : at::kFloat;
    for (size_t i = 0; i < inputs.size(); i++) {
      const at::Tensor &input = inputs[i];
      const bool sets_precision = pairs ? input.dim() == 2 : i != leading.size();
      if (!input.is_cpu() && device.is_cpu()) device = input.device();
      if (input.scalar_type() == at::kDouble && sets_precision) real = at::kDouble;
      if (i > 0 && i < leading.size() && !is_full(input))
        full = at::infer_size_symdimvector(full, input.sym_sizes());
    }
    terms = full;
    if (info->engine == GPULOSS_POINTWISE) return;
    const auto rank = static_cast<int64_t>(full.size());
    terms.erase(terms.begin() + c10::maybe_wrap_dim(dim, rank, /*wrap_scalar=*/false));
  }

  // The core checks these too, but an allocation would fail first, and not say why.
  void check_limits() const {
    long double elements = 1;
    for (const c10::SymInt &size : full) elements *= size.expect_int();
    TORCH_CHECK(elements <= GPULOSS_MAX_ELEMENTS, "gpuloss ", info->name, ": the shape ",
                c10::SymIntArrayRef(full), " has more than 2^54 elements");
    for (size_t i = 0; pairs && i < inputs.size(); i++) {
      const at::IntArrayRef sizes = inputs[i].sizes();
      TORCH_CHECK(sizes.size() != 2 || std::max(sizes[0], sizes[1]) <= GPULOSS_MAX_SIDE, "gpuloss ",
                  info->name, ": the shape ", sizes, " has a side past the limit of 2^28");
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

  at::Tensor empty_output(at::ArrayRef<double> parameters, int64_t reduction,
                          at::ScalarType dtype) const {
    if (reduction != GPULOSS_NONE) return empty({}, dtype);
    const auto is_contiguous = [](const at::Tensor &x) { return x.is_contiguous_or_false(); };
    if (info->engine == GPULOSS_POINTWISE && !has_too_many_axes() &&
        !std::all_of(inputs.begin(), inputs.end(), is_contiguous))
      return at::empty_strided_symint(full, term_strides(info->name, inputs, parameters, full),
                                      at::device(device).dtype(dtype));
    at::SymDimVector sizes = terms;
    if (info->outputs > 1) sizes.insert(sizes.begin(), static_cast<int64_t>(info->outputs));
    return empty(sizes, dtype);
  }

  // What the forward op returns. Its last `statistics` are those.
  std::vector<at::Tensor> forward_results(at::Tensor output, const at::Tensor &saved,
                                          size_t statistics) const {
    std::vector<at::Tensor> results;
    results.reserve(2 + statistics);
    results.push_back(std::move(output));
    if (saved.defined()) results.push_back(saved);
    for (size_t i = 0; i < statistics; i++) results.push_back(empty({}, real));
    return results;
  }

  // Leaves exactly the `wanted` gradients defined, and keeps those that are.
  void allocate(int64_t wanted, Gradients &gradients) const {
    for (size_t i = 0; i < inputs.size(); i++) {
      if (!(wanted >> i & 1)) {
        gradients[i].reset();
      } else if (pairs) {
        gradients[i] = empty(inputs[i].sym_sizes(), inputs[i].scalar_type());
      } else if (!gradients[i].defined()) {
        gradients[i] = empty_gradient(inputs[i], info->sums_gradients && !has_too_many_axes());
      }
    }
  }

  at::Tensor empty_gradient(const at::Tensor &input, bool core_sums) const {
    if (is_full(input)) return empty_full(input.scalar_type());
    // A gradient that is summed afterwards must not be rounded yet.
    return core_sums ? empty(input.sym_sizes(), input.scalar_type()) : empty_full(real);
  }

  // The size that gpuloss.h states for `saved`, if the call has one.
  std::optional<c10::SymInt> saved_numbers(int64_t reduction, bool masked, int64_t wanted) const {
    const int64_t reduced = reduction != GPULOSS_NONE;
    if (info->engine == GPULOSS_ROWWISE)
      return c10::multiply_integers(terms) * static_cast<int64_t>(info->saved_per_row) + reduced;
    if (pairs && reduced) return saved_by_pairs(wanted);
    if (info->engine == GPULOSS_POINTWISE && (masked || weighted) && reduction == GPULOSS_MEAN)
      return c10::SymInt(2);
    return std::nullopt;
  }

  c10::SymInt saved_by_pairs(int64_t wanted) const {
    const auto padded = [](const c10::SymInt &size) { return (size.max(1) + 7) / 8 * 8; };
    c10::SymInt numbers = 8;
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

  const gpuloss_loss_info *info;
  at::TensorList inputs, leading;  // the latter broadcast together
  bool pairs, weighted;
  at::Device device = at::kCPU;
  at::ScalarType real;
  at::SymDimVector full, terms;
};

class LossCall : public CoreCall {
 public:
  LossCall(const Shapes &shapes, int64_t wanted, at::ArrayRef<double> parameters, int64_t dim,
           int64_t reduction, const OptionalTensor &mask, const OptionalTensor &divisor,
           const std::optional<double> &host_divisor)
      : CoreCall(*shapes.info, shapes.device, parameters, dim, reduction), shapes_(shapes) {
    const at::TensorList inputs = shapes.inputs;
    if (shapes.pairs)
      call.flags |= product_flags(inputs[0].scalar_type()) | constant_flags(inputs, wanted);
    for (size_t i = 0; i < inputs.size(); i++)
      add_input(read_as(inputs[i], shapes.extent_of(inputs[i], i)));
    if (mask) call.mask = as_mask(read_as(*mask, shapes.terms), mask->scalar_type());
    if (divisor) call.divisor = read(*divisor);
    if (host_divisor) call.host_divisor = &*host_divisor;
  }

  // `sizes` is what the tensor broadcasts to.
  gpuloss_tensor read_as(const at::Tensor &tensor, c10::SymIntArrayRef sizes) {
    const bool copies = shapes_.has_too_many_axes() && tensor.dim() > 0;
    return read(copies ? keep(tensor.expand_symint(sizes).contiguous()) : tensor);
  }

  void write_results(at::TensorList results, size_t statistics) {
    call.output = written(results[0]);
    write_statistics(results.slice(results.size() - statistics));
  }

  // Where the core cannot sum a broadcast input's gradient, this replaces it with a full one.
  void run_into(Gradients &gradients, decltype(gpuloss_forward) entry, const at::Tensor &saved) {
    write_to(gradients);
    if (run(entry, saved, shapes_.info->sums_gradients)) return;
    for (size_t i = 0; i < shapes_.inputs.size(); i++) {
      if (gradients[i].defined() && !shapes_.is_full(gradients[i]))
        gradients[i] = shapes_.empty_gradient(shapes_.inputs[i], /*core_sums=*/false);
    }
    call.flags &= ~GPULOSS_GRADIENTS_WRITTEN;
    write_to(gradients);
    run(entry, saved);
  }

 private:
  void write_to(const Gradients &gradients) {
    for (size_t i = 0; i < gradients.size(); i++) write_gradient(i, gradients[i]);
  }

  const Shapes &shapes_;
};

template <bool kRun>
std::vector<at::Tensor> forward(GPULOSS_PARAMETERS, int64_t wanted, bool monitored) {
  const Shapes shapes(name, inputs, dim, dtype);
  kRun ? shapes.check_limits() : python_hooks().note_tracing();
  at::Tensor output = shapes.empty_output(parameters, reduction, dtype), saved;
  if (const auto count = shapes.saved_numbers(reduction, mask.has_value(), wanted); wanted && count)
    saved = shapes.empty({*count}, shapes.real);
  const size_t statistics = monitored ? shapes.info->statistics : 0;
  std::vector<at::Tensor> results = shapes.forward_results(std::move(output), saved, statistics);
  if constexpr (kRun) {
    LossCall core(shapes, wanted, parameters, dim, reduction, mask, divisor, host_divisor);
    core.write_results(results, statistics);
    core.run(gpuloss_forward, saved);
  }
  return results;
}

template <bool kRun>
std::vector<at::Tensor> differentiate(GPULOSS_PARAMETERS, const at::Tensor &upstream,
                                      const OptionalTensor &saved, int64_t wanted,
                                      Gradients &gradients, uint32_t flags) {
  const Shapes shapes(name, inputs, dim, dtype);
  shapes.allocate(wanted, gradients);
  if constexpr (kRun) {
    LossCall core(shapes, wanted, parameters, dim, reduction, mask, divisor, host_divisor);
    core.call.flags |= flags;
    core.call.output = core.read_as(upstream, upstream.sym_sizes());
    const at::Tensor dense = saved ? saved->contiguous() : at::Tensor();
    TORCH_CHECK(!saved || (dense.device() == shapes.device && dense.scalar_type() == shapes.real),
                "gpuloss: the tensor saved by forward came back with another device or dtype");
    core.run_into(gradients, gpuloss_backward, dense);
  }
  std::vector<at::Tensor> result;
  for (size_t i = 0; i < inputs.size(); i++) {
    if (!gradients[i].defined()) continue;
    if (!shapes.pairs && !shapes.is_full(inputs[i]) && shapes.is_full(gradients[i])) {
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
                                          bool monitored, Gradients &gradients) {
  const Shapes shapes(name, inputs, dim, dtype);
  shapes.check_limits();
  at::Tensor output = shapes.empty_output(parameters, reduction, dtype);
  at::Tensor saved = shapes.empty(
      {shapes.saved_numbers(reduction, mask.has_value(), wanted).value_or(0) + 1}, shapes.real);
  shapes.allocate(wanted, gradients);
  LossCall core(shapes, wanted, parameters, dim, reduction, mask, divisor, host_divisor);
  const size_t statistics = monitored ? shapes.info->statistics : 0;
  std::vector<at::Tensor> results = shapes.forward_results(std::move(output), saved, statistics);
  core.write_results(results, statistics);
  if (hints.expected) core.call.expected = core.read(*hints.expected);
  if (hints.host_expected) core.call.host_expected = &*hints.host_expected;
  core.run_into(gradients, gpuloss_forward, saved);
  return results;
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
