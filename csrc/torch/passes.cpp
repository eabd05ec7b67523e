#include "passes.h"

#include <ATen/Context.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include "heads.h"
#include "shapes.h"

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

class LossCall : public CoreCall {
 public:
  LossCall(const Shapes &shapes, int64_t wanted)
      : CoreCall(shapes.call, shapes.device, *shapes.info), shapes_(shapes) {
    const at::TensorList inputs = shapes.inputs;
    if (shapes.pairs)
      call.flags |= product_flags(inputs[0].scalar_type()) | constant_flags(inputs, wanted);
    for (size_t i = 0; i < inputs.size(); i++)
      add_input(read_as(inputs[i], shapes.extent_of(inputs[i], i)));
    if (const OptionalTensor &mask = shapes.call.mask)
      call.mask = as_mask(read_as(*mask, shapes.terms), mask->scalar_type());
  }

  // `sizes` is what the tensor broadcasts to.
  gpuloss_tensor read_as(const at::Tensor &tensor, c10::SymIntArrayRef sizes) {
    const bool copies = shapes_.has_too_many_axes() && tensor.dim() > 0;
    return read(copies ? keep(tensor.expand_symint(sizes).contiguous()) : tensor);
  }

  // Where the core cannot sum a broadcast input's gradient, this replaces it with a full one.
  void run_into(Gradients &gradients, decltype(gpuloss_forward) entry, const at::Tensor &saved) {
    write_to(gradients);
    if (run(entry, saved, shapes_.info->sums_gradients)) return;
    for (at::Tensor &gradient : gradients) {
      if (gradient.defined() && !shapes_.is_full(gradient))
        gradient = shapes_.empty_full(shapes_.real);
    }
    write_to(gradients);
    run(entry, saved);
  }

 private:
  void write_to(const Gradients &gradients) {
    for (size_t i = 0; i < shapes_.inputs.size(); i++) write_gradient(i, gradients[i]);
  }

  const Shapes &shapes_;
};

void sum_to_tensors(const Call &call, Gradients &gradients) {
  for (size_t i = 0; i < call.tensors.size(); i++) {
    const c10::SymIntArrayRef sizes = call.tensors[i].sym_sizes();
    if (gradients[i].defined() && !gradients[i].sym_sizes().equals(sizes))
      gradients[i] = at::sum_to(gradients[i], sizes).contiguous();
  }
}

void check_saved(const at::Tensor &saved, at::Device device, at::ScalarType dtype) {
  TORCH_CHECK(!saved.defined() || (saved.device() == device && saved.scalar_type() == dtype),
              "gpuloss: the tensor saved by forward came back with another device or dtype");
}

// Without kRun, these only allocate.

template <bool kRun>
Found forward_with_heads(const Call &call, const Request &request) {
  HeadsCall heads(call);
  Found found = {heads.empty_output()};
  const bool saves = request.wanted && !request.steps;
  if (request.steps) found.gradients = heads.empty_gradients(request.wanted, /*unscaled=*/true);
  if (saves) found.saved = heads.empty_saved();
  if (request.monitored) found.statistics.push_back(heads.empty_statistics());
  if constexpr (kRun) {
    CoreCall core(call, call.tensors[0].device());
    heads.describe(core, written(found.loss), found.gradients,
                   request.monitored ? found.statistics[0] : at::Tensor());
    if (saves) core.call.flags |= GPULOSS_SAVES_SLOPES;
    if (request.steps && request.expected) core.call.expected = core.read(*request.expected);
    if (request.steps && !request.expected) core.call.flags |= GPULOSS_SCALED_LATER;
    core.run(gpuloss_forward, found.saved);
  }
  sum_to_tensors(call, found.gradients);
  return found;
}

template <bool kRun>
Found forward(const Call &call, const Request &request) {
  if (!kRun) python_hooks().note_tracing();
  if (call.has_heads()) return forward_with_heads<kRun>(call, request);
  const Shapes shapes(call);
  if (kRun) shapes.check_limits();
  Found found = {shapes.empty_output()};
  for (int i = 0; request.monitored && i < shapes.info->statistics; i++)
    found.statistics.push_back(shapes.empty({}, shapes.real));
  if (const auto count = shapes.saved_numbers(request.wanted, request.steps);
      request.wanted && count)
    found.saved = shapes.empty({*count}, shapes.real);
  if (request.steps) {
    shapes.allocate(request.wanted, /*unscaled=*/true, found.gradients);
    if (request.expected || request.host_expected || request.site ||
        shapes.magnifies(found.gradients))
      found.guess = shapes.empty({}, shapes.real);
  }
  if constexpr (kRun) {
    LossCall core(shapes, request.wanted);
    core.call.output = written(found.loss);
    core.write_statistics(found.statistics);
    if (request.steps) {
      core.call.flags |= GPULOSS_SCALED_LATER;
      core.call.guess = written(found.guess);
      core.call.site = request.site;
      if (request.expected) core.call.expected = core.read(*request.expected);
      if (request.host_expected) core.call.host_expected = &*request.host_expected;
    }
    core.run_into(found.gradients, gpuloss_forward, found.saved);
  }
  if (!request.steps) return found;
  found.saved.reset();
  if (call.reduction != GPULOSS_NONE) sum_to_tensors(call, found.gradients);
  return found;
}

// Into those of `gradients` that are defined.
template <bool kRun>
Gradients backward(const Call &call, const at::Tensor &upstream, const at::Tensor &saved,
                   int64_t wanted, Gradients gradients) {
  if (call.has_heads()) {
    HeadsCall heads(call);
    gradients = heads.empty_gradients(wanted, /*unscaled=*/false);
    if constexpr (kRun) {
      CoreCall core(call, call.tensors[0].device());
      heads.describe(core, core.read(upstream), gradients);
      check_saved(saved, call.tensors[0].device(), at::kByte);
      if (saved.defined()) core.call.flags |= GPULOSS_SAVES_SLOPES;
      core.run(gpuloss_backward, saved.defined() ? saved.contiguous() : saved);
    }
  } else {
    const Shapes shapes(call);
    shapes.allocate(wanted, /*unscaled=*/false, gradients);
    if constexpr (kRun) {
      LossCall core(shapes, wanted);
      core.call.output = core.read_as(upstream, upstream.sym_sizes());
      check_saved(saved, shapes.device, shapes.real);
      core.run_into(gradients, gpuloss_backward, saved.defined() ? saved.contiguous() : saved);
    }
  }
  sum_to_tensors(call, gradients);
  return gradients;
}

// The ops. Their lists hold the tensors that are defined, in the order of the structs.

#define HEADS_SCHEMA "int[] biased=[], ScalarType? autocast=None, int strip_rows=0"
#define HEADS_PARAMETERS \
  at::IntArrayRef biased, std::optional<at::ScalarType> autocast, int64_t strip_rows

template <class Tensors>
void append(std::vector<at::Tensor> &list, Tensors &&tensors) {
  for (at::Tensor &tensor : tensors) {
    if (tensor.defined()) list.push_back(std::move(tensor));
  }
}

template <bool kRun>
std::vector<at::Tensor> forward_op(GPULOSS_PARAMETERS, int64_t wanted, bool monitored, bool steps,
                                   const OptionalTensor &expected,
                                   std::optional<double> host_expected, int64_t site,
                                   HEADS_PARAMETERS) {
  Found found = forward<kRun>({GPULOSS_ARGUMENTS, {biased, autocast, strip_rows}},
                              {wanted, monitored, steps, expected, host_expected, site});
  std::vector<at::Tensor> list;
  list.reserve(4);
  list.push_back(std::move(found.loss));
  if (found.saved.defined()) list.push_back(std::move(found.saved));
  append(list, found.statistics);
  append(list, found.gradients);
  if (found.guess.defined()) list.push_back(std::move(found.guess));
  return list;
}

template <bool kRun>
std::vector<at::Tensor> backward_op(GPULOSS_PARAMETERS, const at::Tensor &upstream,
                                    const OptionalTensor &saved, int64_t wanted, HEADS_PARAMETERS) {
  std::vector<at::Tensor> list;
  append(list, backward<kRun>({GPULOSS_ARGUMENTS, {biased, autocast, strip_rows}}, upstream,
                              saved.value_or(at::Tensor()), wanted, {}));
  return list;
}

template <auto kKernel, class... Own>
std::vector<at::Tensor> dispatch_pass(const char *op, const Call &call, Own... own) {
  static const auto handle = c10::Dispatcher::singleton()
                                 .findSchemaOrThrow(op, "")
                                 .typed<std::remove_pointer_t<decltype(kKernel)>>();
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  return handle.call(call.name, call.tensors, call.parameters, call.dim, call.reduction, call.mask,
                     call.divisor, call.host_divisor, call.dtype, own..., call.heads.biased,
                     call.heads.autocast, call.heads.strip_rows);
}

template <bool kRun>
void register_passes(torch::Library &library) {
  library.impl("loss_forward", TORCH_FN(forward_op<kRun>));
  library.impl("loss_backward", TORCH_FN(backward_op<kRun>));
}

}  // namespace

Found forward_pass(const Call &call, const Request &request) {
  std::vector<at::Tensor> list = dispatch_pass<forward_op<true>>(
      "gpuloss::loss_forward", call, request.wanted, request.monitored, request.steps,
      request.expected, request.host_expected, request.site);
  const size_t statistics = !request.monitored ? 0
                            : call.has_heads() ? 1
                                               : loss_info(call.name).statistics;
  auto next = std::make_move_iterator(list.begin());
  Found found = {*next++};
  if (!request.steps && list.size() > 1 + statistics) found.saved = *next++;
  while (found.statistics.size() < statistics) found.statistics.push_back(*next++);
  for (size_t i = 0; request.steps && i < call.tensors.size(); i++) {
    if (has_bit(request.wanted, i)) found.gradients[i] = *next++;
  }
  if (next.base() != list.end()) found.guess = *next;
  if (request.steps && call.has_heads() && request.expected) found.guess = *request.expected;
  return found;
}

Gradients by_tensor(std::vector<at::Tensor> list, int64_t wanted) {
  Gradients gradients;
  for (size_t i = 0, next = 0; next < list.size(); i++) {
    if (has_bit(wanted, i)) gradients.at(i) = std::move(list[next++]);
  }
  return gradients;
}

Gradients backward_pass(const Call &call, const at::Tensor &upstream, const at::Tensor &saved,
                        int64_t wanted) {
  return by_tensor(dispatch_pass<backward_op<true>>("gpuloss::loss_backward", call, upstream,
                                                    if_defined(saved), wanted),
                   wanted);
}

Gradients backward_pass_in_place(const Call &call, const at::Tensor &upstream,
                                 const at::Tensor &saved, int64_t wanted) {
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  return backward<true>(call, upstream, saved, wanted, {call.tensors[0].detach()});
}

Gradients step_with_exchange(const Call &call, int64_t wanted, const at::Tensor &output,
                             const at::Tensor &upstream, const Exchange &exchange) {
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  Gradients gradients;
  if (call.has_heads()) {
    HeadsCall heads(call);
    gradients = heads.empty_gradients(wanted, /*unscaled=*/true);
    CoreCall core(call, output.device());
    heads.describe(core, written(output), gradients);
    core.call.expected = core.read(upstream);
    core.call_on_strip(std::cref(exchange));
    core.run(gpuloss_forward);
  } else {
    const Found found = forward<true>(call, {wanted});
    output.copy_(found.loss.view(output.sizes()));
    exchange(0, output.size(-1));
    Shapes(call).allocate(wanted, /*unscaled=*/true, gradients);
    gradients =
        backward<true>(call, upstream.view(found.loss.sizes()), found.saved, wanted, gradients);
  }
  return gradients;
}

TORCH_LIBRARY_FRAGMENT(gpuloss, library) {
  const std::vector<at::Tag> tags = {at::Tag::pt2_compliant_tag};
  library.def("loss_forward(" GPULOSS_SCHEMA
              ", int wanted, bool monitored=False, bool steps=False, Tensor? expected=None, float? "
              "host_expected=None, int site=0, " HEADS_SCHEMA ") -> Tensor[]",
              tags);
  library.def("loss_backward(" GPULOSS_SCHEMA
              ", Tensor upstream, Tensor? saved, int wanted, " HEADS_SCHEMA ") -> Tensor[]",
              tags);
}

TORCH_LIBRARY_IMPL(gpuloss, CPU, library) { register_passes<true>(library); }
TORCH_LIBRARY_IMPL(gpuloss, CUDA, library) { register_passes<true>(library); }
TORCH_LIBRARY_IMPL(gpuloss, Meta, library) { register_passes<false>(library); }

}  // namespace gpuloss
