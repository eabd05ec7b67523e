// The forward and backward ops: allocate, describe the tensors to the C core, and call it.
#include <ATen/Context.h>
#include <ATen/ExpandUtils.h>
#include <ATen/ops/addmm.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/mm.h>
#include <ATen/ops/scalar_tensor.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <torch/library.h>

#include "hints.h"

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
  const at::ScalarType type = tensor.scalar_type() == at::kBool ? at::kByte : tensor.scalar_type();
  const auto *found = std::find(std::begin(kScalarTypes), std::end(kScalarTypes), type);
  TORCH_CHECK_TYPE(found != std::end(kScalarTypes), "gpuloss cannot read ", type, " tensors");
  return {data, tensor.sizes().data(), tensor.strides().data(), static_cast<int32_t>(tensor.dim()),
          static_cast<int32_t>(found - kScalarTypes)};
}

gpuloss_tensor written(const at::Tensor &tensor) {
  return describe(tensor, tensor.mutable_data_ptr());
}

const gpuloss_loss_info &loss_info(std::string_view name) {
  char terminated[64] = {};
  name.copy(terminated, sizeof terminated - 1);
  const gpuloss_loss_info *info = gpuloss_find_loss(terminated);
  TORCH_CHECK_VALUE(info, "gpuloss has no loss named ", name);
  return *info;
}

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

// One call of the C core, and the temporaries that it reads.
class CoreCall {
 public:
  CoreCall(const Shapes &shapes, at::TensorList inputs, at::ArrayRef<double> parameters,
           int64_t dim, int64_t reduction, const OptionalTensor &mask,
           const OptionalTensor &divisor, const std::optional<double> &host_divisor)
      : shapes_(shapes), guard_(shapes.device) {
    for (size_t i = 0; i < inputs.size(); i++)
      inputs_[i] = read(inputs[i], shapes.extent_of(inputs[i], i));
    call.struct_size = sizeof call;
    call.loss = shapes.info->name;
    call.inputs = inputs_;
    call.input_count = static_cast<int32_t>(inputs.size());
    call.parameters = parameters.data();
    call.parameter_count = static_cast<int32_t>(parameters.size());
    call.dim = static_cast<int32_t>(dim);
    call.reduction = static_cast<int32_t>(reduction);
    if (mask) call.mask = read(*mask, shapes.terms);
    if (divisor) call.divisor = read(*divisor, {});
    if (host_divisor) call.host_divisor = &*host_divisor;
    call.multiply = multiply;
    call.multiply_context = this;
    if (!shapes.device.is_cuda()) return;
    call.device = GPULOSS_CUDA;
    call.stream = c10::impl::VirtualGuardImpl(at::kCUDA).getStream(shapes.device).native_handle();
    if (shapes.info->engine == GPULOSS_STRIPS && splits_products())
      call.flags |= GPULOSS_SPLIT_PRODUCTS;
  }

  // `sizes` is what the tensor broadcasts to.
  gpuloss_tensor read(const at::Tensor &tensor, c10::SymIntArrayRef sizes) {
    const at::Tensor *source = &tensor;
    if (tensor.device() != shapes_.device) {
      TORCH_CHECK(tensor.is_cpu() && tensor.dim() == 0, "expected all tensors on ", shapes_.device,
                  ", but found one on ", tensor.device());
      source = &temporaries_.emplace_back(
          at::scalar_tensor(tensor.item(), tensor.options().device(shapes_.device)));
    } else if (shapes_.has_too_many_axes() && tensor.dim() > 0) {
      source = &temporaries_.emplace_back(tensor.expand_symint(sizes).contiguous());
    }
    return describe(*source, const_cast<void *>(source->const_data_ptr()));
  }

  void write_to(const Gradients &gradients) {
    for (size_t i = 0; i < gradients.size(); i++) {
      if (gradients[i].defined()) gradients_[i] = written(gradients[i]);
    }
    call.gradients = gradients_;
  }

  void run(decltype(gpuloss_forward) entry, const at::Tensor &saved) {
    if (saved.defined()) {
      call.saved = const_cast<void *>(saved.const_data_ptr());
      call.saved_bytes = saved.nbytes();
    }
    gpuloss_report report;
    gpuloss_status status = entry(&call, &report);
    if (status == GPULOSS_SHORT_BUFFER && report.workspace_bytes > 0) {
      const at::Tensor workspace =
          shapes_.empty({static_cast<int64_t>(report.workspace_bytes)}, at::kByte);
      call.workspace = workspace.mutable_data_ptr();
      call.workspace_bytes = report.workspace_bytes;
      status = entry(&call, &report);
    }
    if (multiply_error_) std::rethrow_exception(multiply_error_);
    if (status == GPULOSS_BAD_DATA) python_hooks().reject_data(call.loss, report.message);
    TORCH_CHECK(status != GPULOSS_NO_KERNEL_IMAGE,
                python_hooks().explain_wrong_build(report.message));
    TORCH_CHECK(status == GPULOSS_OK, "gpuloss ", call.loss, ": ", report.message);
  }

  gpuloss_call call = {};

 private:
  // Where the user allows TF32, one plain product is faster than three exact ones. Where the user
  // allows float16 sums, torch refuses a float16 product with a float32 result.
  static bool splits_products() {
    const at::Context &settings = at::globalContext();
    return !settings.allowFP16AccumulationCuBLAS() &&
           settings.float32Precision(at::Float32Backend::CUDA, at::Float32Op::MATMUL) !=
               at::Float32Precision::TF32;
  }

  at::Tensor wrap(const gpuloss_tensor *matrix) const {
    return at::for_blob(matrix->data, {matrix->sizes, 2})
        .strides(at::IntArrayRef(matrix->strides, 2))
        .options(at::device(shapes_.device).dtype(kScalarTypes[matrix->dtype]))
        .target_device(shapes_.device)
        .make_tensor();
  }

  // An exception must not unwind through C, so it waits in the call until the core has returned.
  static int multiply(void *context, const gpuloss_tensor *a, const gpuloss_tensor *b,
                      const gpuloss_tensor *out, int accumulate) noexcept {
    auto *self = static_cast<CoreCall *>(context);
    try {
      const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
      const at::Tensor left = self->wrap(a), right = self->wrap(b);
      at::Tensor result = self->wrap(out);
      if (a->dtype == out->dtype) {
        accumulate ? result.addmm_(left, right) : at::mm_out(result, left, right);
      } else {
        accumulate ? at::addmm_out(result, result, left, right, result.scalar_type())
                   : at::mm_out(result, left, right, result.scalar_type());
      }
      return 0;
    } catch (...) {
      self->multiply_error_ = std::current_exception();
      return 1;
    }
  }

  const Shapes &shapes_;
  c10::DeviceGuard guard_;
  gpuloss_tensor inputs_[GPULOSS_MAX_INPUTS] = {}, gradients_[GPULOSS_MAX_INPUTS] = {};
  std::vector<at::Tensor> temporaries_;
  std::exception_ptr multiply_error_;
};

template <bool kRun>
std::vector<at::Tensor> forward(GPULOSS_PARAMETERS, bool save) {
  const Shapes shapes(name, inputs, dim, dtype);
  at::Tensor output = shapes.empty_output(reduction, dtype), saved;
  if (const auto count = shapes.saved_numbers(reduction, mask.has_value()); save && count)
    saved = shapes.empty({*count}, shapes.real);
  if constexpr (kRun) {
    CoreCall core(shapes, inputs, parameters, dim, reduction, mask, divisor, host_divisor);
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
    CoreCall core(shapes, inputs, parameters, dim, reduction, mask, divisor, host_divisor);
    core.write_to(gradients);
    core.call.flags |= flags;
    core.call.output = core.read(upstream, upstream.sym_sizes());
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
  CoreCall core(shapes, inputs, parameters, dim, reduction, mask, divisor, host_divisor);
  core.call.output = written(output);
  core.write_to(gradients);
  if (hints.expected) core.call.expected = core.read(*hints.expected, {});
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
