#include "node.h"

#include <ATen/ops/empty_like.h>
#include <ATen/ops/where.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/csrc/autograd/graph_task.h>

#include "core_call.h"
#include "eager.h"

namespace gpuloss {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

// Compiled autograd hashes what a node keeps, and takes only tensors and one flat tuple. These are
// its first places. Each tensor's gradient dtype follows, then each head's bias, then the
// parameters.
enum Field {
  kCount,
  kWritten,
  kHooked,
  kClassAxis,
  kOverwrites,
  kName,
  kDim,
  kReduction,
  kHostDivisor,
  kDtype,
  kAutocast,
  kStripRows,
  kHeads,
  kFields
};

// The saved tensors are the call's own, these, and under hooks those of the step.
enum Extra { kMask, kDivisor, kSaved, kExtras };

// Of the step: a gradient for each tensor, then the guess.
std::string key_of(size_t index) { return std::string(1, static_cast<char>('0' + index)); }

at::Tensor in_torch_ops(const at::Tensor &gradient, const at::Tensor &upstream,
                        const at::Tensor &guess, at::ScalarType dtype) {
  const at::ScalarType real = c10::promoteTypes(gradient.scalar_type(), at::kFloat);
  const at::Tensor wide = gradient.to(real),
                   ratio = guess.defined() ? upstream.to(real).div(guess) : upstream.to(real);
  // A dropped term's zeros stay, whatever its upstream gradient.
  return at::where(wide.eq(0), wide, wide.mul(ratio)).to(dtype);
}

// Unless the graph is kept, `gradient` is not needed again.
at::Tensor scaled(const at::Tensor &gradient, const at::Tensor &upstream, const at::Tensor &guess,
                  at::ScalarType dtype, bool is_needed_again) {
  const bool is_aligned =
      are_ordinary({gradient, upstream, guess}) && !is_dual(upstream) &&
      reinterpret_cast<uintptr_t>(upstream.const_data_ptr()) % upstream.itemsize() == 0;
  if (!is_aligned || gradient.dim() > GPULOSS_MAX_DIMS || upstream.device() != gradient.device())
    return in_torch_ops(gradient, upstream, guess, dtype);
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  const bool in_place = !is_needed_again && gradient.scalar_type() == dtype;
  at::Tensor result = in_place ? gradient : at::empty_like(gradient, dtype);
  scale(gradient, result, upstream, guess);
  return result;
}

class Backward {
 public:
  explicit Backward(AutogradContext *context)
      : context_(context),
        fields_(context->saved_data["call"].toTupleRef().elements().asArrayRef()),
        count_(fields_[kCount].toInt()),
        keeps_graph_(torch::autograd::get_current_graph_task_keep_graph()) {
    for (size_t i = 0; i < count_; i++) wanted_ |= int64_t{context->needs_input_grad(i)} << i;
  }

  variable_list run(const at::Tensor &upstream) {
    const variable_list step = take_step();
    const bool scales = !step.empty() && (wanted_ & ~fields_[kWritten].toInt()) == 0;
    Gradients gradients =
        scales && !at::GradMode::is_enabled() ? scale_all(step, upstream) : from_inputs(upstream);
    variable_list slots(count_ + 1);
    std::move(gradients.begin(), gradients.begin() + count_, slots.begin());
    return slots;
  }

 private:
  const variable_list &saved() {
    if (saved_.empty()) saved_ = context_->get_saved_variables();
    return saved_;
  }

  // Empty if there was none, or if an earlier backward pass has freed it.
  variable_list take_step() {
    if (fields_[kHooked].toBool()) return {saved().begin() + count_ + kExtras, saved().end()};
    auto &kept = context_->saved_data;
    if (kept.size() == 1) return {};
    variable_list step(count_ + 1);
    for (size_t i = 0; i < step.size(); i++) {
      const auto found = kept.find(key_of(i));
      if (found == kept.end()) continue;
      step[i] = found->second.toTensor();
      if (!keeps_graph_) kept.erase(found);
    }
    return step;
  }

  Gradients scale_all(const variable_list &step, at::Tensor upstream) const {
    if (const auto axis = fields_[kClassAxis].toOptional<int64_t>(); axis && upstream.dim() > 0)
      upstream = upstream.unsqueeze(*axis);
    Gradients gradients;
    for (size_t i = 0; i < count_; i++) {
      if (has_bit(wanted_, i))
        gradients[i] = scaled(step[i], upstream, step[count_], fields_[kFields + i].toScalarType(),
                              keeps_graph_);
    }
    return gradients;
  }

  Gradients from_inputs(const at::Tensor &upstream) {
    const at::TensorList tensors(saved()), extras = tensors.slice(count_);
    TORCH_CHECK(!fields_[kName].isNone(),
                "A loss with vocab_group has no second derivative, so create_graph must be False");
    const at::ArrayRef<c10::IValue> lists = fields_.slice(kFields + count_);
    const size_t heads = fields_[kHeads].toInt();
    c10::SmallVector<int64_t> biased;
    c10::SmallVector<double> parameters;
    for (const c10::IValue &head : lists.slice(0, heads)) biased.push_back(head.toInt());
    for (const c10::IValue &parameter : lists.slice(heads))
      parameters.push_back(parameter.toDouble());
    const Call call = {
        fields_[kName].toStringRef(),
        tensors.slice(0, count_),
        parameters,
        fields_[kDim].toInt(),
        fields_[kReduction].toInt(),
        if_defined(extras[kMask]),
        if_defined(extras[kDivisor]),
        fields_[kHostDivisor].toOptional<double>(),
        fields_[kDtype].toScalarType(),
        {biased, fields_[kAutocast].toOptional<at::ScalarType>(), fields_[kStripRows].toInt()}};
    if (needs_reference(upstream))
      return by_tensor(python_hooks().reference_backward(call, upstream, wanted_), wanted_);
    if (fields_[kOverwrites].toBool() && has_bit(wanted_, 0) && are_ordinary(upstream) &&
        are_ordinary(tensors)) {
      // Whatever else saved this input, and this node too, now raises if it asks for it.
      torch::autograd::impl::bump_version(tensors[0]);
      if (may_overwrite(tensors[0], tensors.slice(1)) && !upstream.is_alias_of(tensors[0]))
        return backward_pass_in_place(call, upstream, extras[kSaved], wanted_);
    }
    return backward_pass(call, upstream, extras[kSaved], wanted_);
  }

  // The kernels give first derivatives of plain tensors; anything more is the reference's job.
  static bool needs_reference(const at::Tensor &upstream) {
    return at::GradMode::is_enabled() || is_dual(upstream) ||
           upstream.key_set().has(c10::DispatchKey::Batched) ||
           c10::impl::tls_is_dispatch_key_included(
               c10::DispatchKey::FuncTorchDynamicLayerFrontMode);
  }

  AutogradContext *context_;
  at::ArrayRef<c10::IValue> fields_;
  size_t count_;
  bool keeps_graph_;
  int64_t wanted_ = 0;
  variable_list saved_;
};

c10::IValue fields_of(at::TensorList tensors, const Record &pass, int64_t written, bool hooked) {
  std::vector<c10::IValue> fields(kFields);
  fields.reserve(kFields + 2 * GPULOSS_MAX_INPUTS);
  fields[kCount] = static_cast<int64_t>(tensors.size());
  fields[kWritten] = written;
  fields[kHooked] = hooked;
  fields[kClassAxis] = pass.class_axis;
  fields[kOverwrites] = pass.overwrites;
  for (size_t i = 0; i < tensors.size(); i++) {
    // Autograd sums a broadcast input's gradient, and only then rounds it.
    const at::Tensor &gradient = pass.found.gradients[i];
    const bool is_summed =
        gradient.defined() && !gradient.sym_sizes().equals(tensors[i].sym_sizes());
    fields.emplace_back((is_summed ? gradient : tensors[i]).scalar_type());
  }
  if (const Call *call = pass.call) {
    fields[kName] = std::string(call->name);
    fields[kDim] = call->dim;
    fields[kReduction] = call->reduction;
    fields[kHostDivisor] = call->host_divisor;
    fields[kDtype] = call->dtype;
    fields[kAutocast] = call->heads.autocast;
    fields[kStripRows] = call->heads.strip_rows;
    fields[kHeads] = static_cast<int64_t>(call->heads.biased.size());
    fields.insert(fields.end(), call->heads.biased.begin(), call->heads.biased.end());
    fields.insert(fields.end(), call->parameters.begin(), call->parameters.end());
  }
  return c10::ivalue::Tuple::create(std::move(fields));
}

}  // namespace

// Users see this name in grad_fn and in profiles.
struct FusedLoss : torch::autograd::Function<FusedLoss> {
  static constexpr bool is_traceable = true;

  static at::Tensor forward(AutogradContext *context, at::TensorList tensors, const Record &pass) {
    const size_t count = tensors.size();
    const Found &found = pass.found;
    int64_t written = 0;
    for (size_t i = 0; i < count; i++) written |= int64_t{found.gradients[i].defined()} << i;
    // Hooks, such as a checkpoint's, must see the gradients to free them. Without hooks those stay
    // apart, since unpacking any saved tensor checks them all for changes.
    const bool hooked = written != 0 && hooks_saved_tensors();
    variable_list saved(count + kExtras + (hooked ? count + 1 : 0));
    if (const Call *call = pass.call) {
      std::copy(tensors.begin(), tensors.end(), saved.begin());
      if (call->mask) saved[count + kMask] = *call->mask;
      if (call->divisor) saved[count + kDivisor] = *call->divisor;
      saved[count + kSaved] = found.saved;
    }
    for (size_t i = 0; written != 0 && i <= count; i++) {
      const at::Tensor &own = i < count ? found.gradients[i] : found.guess;
      if (hooked) saved[count + kExtras + i] = own;
      if (!hooked && own.defined()) context->saved_data[key_of(i)] = own;
    }
    // Autograd refuses to save these, and some of torch's losses accept them as targets.
    for (at::Tensor &tensor : saved) {
      if (tensor.defined() && tensor.is_inference()) tensor = tensor.clone();
    }
    context->save_for_backward(std::move(saved));
    context->saved_data["call"] = fields_of(tensors, pass, written, hooked);
    return found.loss;
  }

  static variable_list backward(AutogradContext *context, const variable_list &upstreams) {
    return Backward(context).run(upstreams[0]);
  }
};

at::Tensor record(at::TensorList tensors, const Record &pass) {
  return FusedLoss::apply(tensors, pass);
}

}  // namespace gpuloss
