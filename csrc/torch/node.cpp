#include "node.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/where.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/csrc/autograd/graph_task.h>
#include <torch/library.h>

#include "core_call.h"
#include "eager.h"
#include "sites.h"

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
  kHeldApart,
  kClassAxis,
  kHasSequences,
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

// A node keeps the call's tensors, then these, then a gradient for each tensor.
enum Extra { kMask, kDivisor, kSaved, kGuess, kExtras };

std::string key_of(size_t index) { return std::string(1, static_cast<char>('0' + index)); }

// Versions only grow, so this changes with any of them.
int64_t sum_of_versions(at::TensorList tensors) {
  int64_t sum = 0;
  for (const at::Tensor &tensor : tensors) sum += tensor.defined() ? tensor._version() : 0;
  return sum;
}

at::Tensor in_torch_ops(const at::Tensor &gradient, const at::Tensor &upstream,
                        const at::Tensor &guess, at::ScalarType dtype, bool zero_cancels) {
  const at::ScalarType real = c10::promoteTypes(gradient.scalar_type(), at::kFloat);
  const at::Tensor wide = gradient.to(real),
                   ratio = guess.defined() ? upstream.to(real).div(guess) : upstream.to(real);
  // A dropped term's zeros stay, whatever its upstream gradient.
  const at::Tensor counted =
      zero_cancels ? at::where(wide.isnan().logical_and(ratio.eq(0)), 0, wide) : wide;
  return at::where(wide.eq(0), wide, counted.mul(ratio)).to(dtype);
}

template <bool kRun>
at::Tensor scaled_copy(const at::Tensor &gradient, const at::Tensor &upstream,
                       const OptionalTensor &guess, at::ScalarType dtype, bool zero_cancels) {
  at::Tensor result = at::empty_like(gradient, dtype);
  if constexpr (kRun) scale(gradient, result, upstream, guess.value_or(at::Tensor()), zero_cancels);
  return result;
}

// Unless the graph is kept, `gradient` is not needed again. Only then does a right guess save a
// pass, so only then does the site learn, and it is cleared for the call's other gradients.
at::Tensor scaled(const at::Tensor &gradient, const at::Tensor &upstream, const at::Tensor &guess,
                  at::ScalarType dtype, bool zero_cancels, bool is_needed_again, int64_t &site) {
  const bool is_aligned =
      are_plain({gradient, upstream, guess}) && !is_dual(upstream) &&
      reinterpret_cast<uintptr_t>(upstream.const_data_ptr()) % upstream.itemsize() == 0;
  if (!is_aligned || gradient.dim() > GPULOSS_MAX_DIMS || upstream.device() != gradient.device())
    return in_torch_ops(gradient, upstream, guess, dtype, zero_cancels);
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  if (is_needed_again || gradient.scalar_type() != dtype || is_watched()) {
    static const auto op = c10::Dispatcher::singleton()
                               .findSchemaOrThrow("gpuloss::scaled_gradient", "")
                               .typed<decltype(scaled_copy<true>)>();
    return op.call(gradient, upstream, if_defined(guess), dtype, zero_cancels);
  }
  scale(gradient, gradient, upstream, guess, zero_cancels, std::exchange(site, 0));
  return gradient;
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

  // `foreseen` is the part of `upstream` that forward prepared for, or undefined if there is more.
  variable_list run(const at::Tensor &upstream, const at::Tensor &foreseen) {
    if (!upstream.defined()) return variable_list(count_ + 1);
    take_tensors();
    const bool scales = foreseen.defined() && (wanted_ & ~fields_[kWritten].toInt()) == 0 &&
                        !at::GradMode::is_enabled();
    Gradients gradients = scales ? scale_all(foreseen) : from_inputs(upstream, foreseen.defined());
    variable_list slots(count_ + 1);
    std::move(gradients.begin(), gradients.begin() + count_, slots.begin());
    return slots;
  }

 private:
  void take_tensors() {
    kept_ = context_->get_saved_variables();  // which raises if the graph was freed
    if (!fields_[kHeldApart].toBool()) return;
    auto &held = context_->saved_data;
    kept_.resize(2 * count_ + kExtras);
    for (size_t i = 0; i < kept_.size(); i++) {
      const auto found = held.find(key_of(i));
      if (found == held.end()) continue;
      kept_[i] = found->second.toTensor();
      if (!keeps_graph_) held.erase(found);
    }
    // An earlier backward pass may have taken them, and then failed.
    const auto is_defined = [](const at::Tensor &tensor) { return tensor.defined(); };
    TORCH_CHECK(std::any_of(kept_.begin(), kept_.end(), is_defined),
                torch::autograd::ERR_BACKWARD_TWICE);
  }

  // While compiled autograd traces, the number is symbolic.
  int64_t find_site() const {
    const auto found = context_->saved_data.find("site");
    return found != context_->saved_data.end() && found->second.isInt() ? found->second.toInt() : 0;
  }

  Gradients scale_all(at::Tensor upstream) const {
    int64_t site = find_site();
    if (site) restart_turns();
    if (const auto axis = fields_[kClassAxis].toOptional<int64_t>(); axis && upstream.dim() > 0)
      upstream = upstream.unsqueeze(*axis);
    const bool has_sequences = fields_[kHasSequences].toBool();
    if (has_sequences && upstream.dim() > 0) {  // of [T, B, C], or of [B, T, U + 1, C]
      upstream = upstream.unsqueeze(1);
      if (kept_[count_ + kExtras].dim() == 4) upstream = upstream.unsqueeze(1).unsqueeze(1);
    }
    Gradients gradients;
    for (size_t i = 0; i < count_; i++) {
      if (has_bit(wanted_, i))
        gradients[i] =
            scaled(kept_[count_ + kExtras + i], upstream, kept_[count_ + kGuess],
                   fields_[kFields + i].toScalarType(), has_sequences, keeps_graph_, site);
    }
    return gradients;
  }

  Gradients from_inputs(const at::Tensor &upstream, bool is_foreseen) {
    const at::TensorList tensors = at::TensorList(kept_).slice(0, count_ + kGuess),
                         extras = tensors.slice(count_);
    TORCH_CHECK(!fields_[kName].isNone(),
                "A loss with vocab_group has no second derivative, so create_graph must be False");
    TORCH_CHECK(!fields_[kHeldApart].toBool() ||
                    sum_of_versions(tensors) == context_->saved_data["versions"].toInt(),
                "This backward pass needs the inputs of ", fields_[kName].toStringRef(),
                " again, but one has been modified by an inplace operation");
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
    return backward_pass(call, upstream, is_foreseen ? extras[kSaved] : at::Tensor(), wanted_);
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
  variable_list kept_;
};

c10::IValue fields_of(at::TensorList tensors, const Record &pass, int64_t written, bool apart) {
  std::vector<c10::IValue> fields(kFields);
  fields.reserve(kFields + 2 * GPULOSS_MAX_INPUTS);
  fields[kCount] = static_cast<int64_t>(tensors.size());
  fields[kWritten] = written;
  fields[kHeldApart] = apart;
  fields[kClassAxis] = pass.class_axis;
  fields[kHasSequences] = pass.has_sequences;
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
    variable_list kept(2 * count + kExtras);
    if (const Call *call = pass.call) {
      std::copy(tensors.begin(), tensors.end(), kept.begin());
      if (call->mask) kept[count + kMask] = *call->mask;
      if (call->divisor) kept[count + kDivisor] = *call->divisor;
      kept[count + kSaved] = found.saved;
    }
    kept[count + kGuess] = found.guess;
    std::copy_n(found.gradients.begin(), count, kept.begin() + count + kExtras);
    // Autograd refuses to save these, and some of torch's losses accept them as targets.
    for (at::Tensor &tensor : kept) {
      if (tensor.defined() && tensor.is_inference()) tensor = tensor.clone();
    }
    // Unpacking any saved tensor checks them all for changes, so a step holds its tensors apart.
    // But hooks, such as a checkpoint's, must see them to free them.
    const bool apart = written != 0 && !hooks_saved_tensors();
    auto &held = context->saved_data;
    held["call"] = fields_of(tensors, pass, written, apart);
    if (pass.site) held["site"] = pass.site;  // as a field, each would be compiled apart
    if (apart) {
      held.reserve(kept.size());
      held["versions"] = sum_of_versions(at::TensorList(kept).slice(0, count + kGuess));
      for (size_t i = 0; i < kept.size(); i++) {
        if (kept[i].defined()) held[key_of(i)] = std::move(kept[i]);
      }
    } else {
      context->save_for_backward(std::move(kept));
    }
    return found.loss;
  }

  static variable_list backward(AutogradContext *context, const variable_list &upstreams) {
    return Backward(context).run(upstreams[0], upstreams[0]);
  }
};

struct FusedLossAndFirst : torch::autograd::Function<FusedLossAndFirst> {
  static constexpr bool is_traceable = true;

  static variable_list forward(AutogradContext *context, at::TensorList tensors,
                               const Record &pass) {
    context->set_materialize_grads(false);
    const at::Tensor all = FusedLoss::forward(context, tensors, pass);
    context->saved_data["rest"] = all.sym_size(0) - 1;
    return {all, all[0].clone()};
  }

  static variable_list backward(AutogradContext *context, const variable_list &upstreams) {
    const at::Tensor &all = upstreams[0], &first = upstreams[1];
    if (!first.defined()) return Backward(context).run(all, {});
    const at::Tensor padded = at::constant_pad_nd_symint(
        first.unsqueeze(0), {0, 0, 0, context->saved_data["rest"].toSymInt()});
    return all.defined() ? Backward(context).run(all.add(padded), {})
                         : Backward(context).run(padded, first);
  }
};

}  // namespace gpuloss

// torch's own frees only saved tensors. Backward frees those that a step holds apart, but compiled
// autograd runs it on copies.
#define GPULOSS_RELEASE_ALL(Function)                                     \
  template <>                                                             \
  void torch::autograd::CppNode<gpuloss::Function>::release_variables() { \
    const std::lock_guard<std::mutex> lock(mutex_);                       \
    ctx_.saved_variables_.clear();                                        \
    ctx_.has_freed_buffers_ = true;                                       \
    for (auto &entry : ctx_.saved_data) {                                 \
      if (entry.second.isTensor()) entry.second = c10::IValue();          \
    }                                                                     \
  }
GPULOSS_RELEASE_ALL(FusedLoss)
GPULOSS_RELEASE_ALL(FusedLossAndFirst)

namespace gpuloss {

at::Tensor record(at::TensorList tensors, const Record &pass) {
  return FusedLoss::apply(tensors, pass);
}

std::vector<at::Tensor> record_with_first(at::TensorList tensors, const Record &pass) {
  return FusedLossAndFirst::apply(tensors, pass);
}

TORCH_LIBRARY_FRAGMENT(gpuloss, library) {
  library.def(
      "scaled_gradient(Tensor gradient, Tensor upstream, Tensor? guess, ScalarType dtype, "
      "bool zero_cancels=False) -> Tensor",
      {at::Tag::pt2_compliant_tag});
  for (const auto key : {c10::DispatchKey::CPU, c10::DispatchKey::CUDA})
    library.impl("scaled_gradient", torch::dispatch(key, TORCH_FN(scaled_copy<true>)));
  library.impl("scaled_gradient",
               torch::dispatch(c10::DispatchKey::Meta, TORCH_FN(scaled_copy<false>)));
}

}  // namespace gpuloss
