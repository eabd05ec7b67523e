"""The one path from every function with heads to the products driver, or to whole logits."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_compiling
from torch.overrides import has_torch_function

from gpuloss._runtime import checks, dispatch, dtypes, shortcuts
from gpuloss._runtime.backend import state
from gpuloss._runtime.heads import guess
from gpuloss._runtime.heads.call import Call, Head, evaluate_whole
from gpuloss._runtime.keywords import Keywords
from gpuloss._runtime.loss import NONE, Loss

NAMES = ("input", "linear_weight", "linear_bias")
Evaluator = Callable[[Call], list[Tensor]]

# Logits up to these counts are computed whole. On a GPU one strip would hold them all, and on the
# CPU, ATen's loops are faster than the host engines.
_MOST_WHOLE_CUDA_LOGITS, _MOST_WHOLE_CPU_LOGITS = 2**26, 2**27
# Halves multiply so fast that passes over float32 logits soon cost more than the launches saved.
_MOST_WHOLE_CUDA_HALVES = 2**24


def _check_factor(name: str, tensor: Tensor, least_axes: int) -> None:
    checks.require_tensor(name, tensor)
    if not tensor.is_floating_point():
        raise RuntimeError(f"{name} must be floating-point, not {tensor.dtype}")
    if tensor.dim() < least_axes:
        raise RuntimeError(
            f"expected {name} with dimensionality at least {least_axes}, got {tensor.dim()}"
        )


def check_head(names: Sequence[str], head: Head) -> None:
    """Leaves the weight's axes between the first and the last to the caller."""
    input, weight, bias = head
    _check_factor(names[0], input, 1)
    _check_factor(names[1], weight, 2)
    if input.shape[-1] != weight.shape[-1]:
        raise RuntimeError(
            f"expected equal {names[0]} and {names[1]} last dimensions (in_features), "
            f"got {input.shape[-1]} and {weight.shape[-1]}, respectively"
        )
    checks.same_device(names[1], weight, names[0], input)
    if bias is None:
        return
    _check_factor(names[2], bias, 0)
    if not checks.same_shape(bias.shape, weight.shape[:-1]):
        raise RuntimeError(
            f"expected {names[2]} shape {tuple(weight.shape[:-1])}, got {tuple(bias.shape)}"
        )
    checks.same_device(names[2], bias, names[0], input)


def checked_head(names: Sequence[str], input: Tensor, weight: Tensor, bias: Tensor | None) -> Head:
    head = Head(input, weight, bias)
    check_head(names, head)
    if weight.dim() != 2:
        raise ValueError(
            f"{names[1]} must be [classes, features], but has shape {list(weight.shape)}"
        )
    return head


def autocast_dtype(lead: Tensor) -> torch.dtype | None:
    device = lead.device.type
    return torch.get_autocast_dtype(device) if dtypes.autocast_is_on(device) else None


def as_rows(tensor: Tensor, terms: Sequence[int]) -> Tensor:
    """Merges the leading axes, which are the terms'."""
    if len(terms) == 1:
        return tensor
    return tensor.flatten(0, len(terms) - 1) if terms else tensor.unsqueeze(0)


def make_call(
    loss: Loss,
    heads: Sequence[Head],
    others: Sequence[Tensor],
    parameters: Sequence[float],
    code: int,
    keywords: Keywords,
    strip_rows: int = 0,
) -> Call:
    """Checks the keywords, and flattens the terms, which are the first axes of `others[0]` too."""
    lead = heads[0].input
    terms, autocast = lead.shape[:-1], autocast_dtype(lead)
    mask, divisor = checks.flat_mask(keywords.get("mask"), terms, lead), keywords.get("divisor")
    if keywords.get("expect_grad") is not None:
        checks.expect_grad(keywords["expect_grad"], lead)
    if divisor is not None:
        checks.divisor(divisor, code)
        if not isinstance(divisor, Tensor):
            divisor = dispatch.as_tensor(divisor, torch.float64, lead.device)
        checks.same_device("divisor", divisor, "the rest", lead)
    for name, tensor in zip(loss.input_names[len(heads) :], others, strict=False):
        checks.same_device(name, tensor, "the rest", lead)
    logits = [lead.new_empty(0, dtype=head.dtype(autocast)) for head in heads]
    dtype = dispatch.result_dtype(loss, (*logits, *others), lead, keywords.get("out_dtype"))
    tensors = [as_rows(head.input, terms) for head in heads]
    tensors += [as_rows(target.to(lead.device), terms) for target in others[:1]] + list(others[1:])
    tensors += [x for head in heads for x in (head.weight, head.bias) if x is not None]
    biased = [head.bias is not None for head in heads]
    return Call(
        loss.name,
        tensors,
        biased,
        list(parameters),
        code,
        mask,
        divisor,
        dtype,
        autocast,
        strip_rows,
    )


def is_transformed() -> bool:
    """Under torch.func or forward-mode AD, which the op does not serve."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def can_use_the_core(call: Call, on_cpu: bool = True) -> bool:
    lead = call.tensors[0]
    tensors = [*call.tensors, *[x for x in (call.mask, call.divisor) if x is not None]]
    gap = dispatch.screen(["an input"] * len(tensors), tensors, lead)
    return dispatch.uses_core(call.name, lead, gap, on_cpu) and not is_transformed()


def has_halves(head: Head) -> bool:
    return head.dtype(autocast_dtype(head.input)).itemsize == 2


def is_small(head: Head, strip_rows: int) -> bool:
    input, weight, _ = head
    if strip_rows or (input.is_cpu and state.mode == "native"):
        return False
    halves = has_halves(head)
    on_gpu = _MOST_WHOLE_CUDA_HALVES if halves else _MOST_WHOLE_CUDA_LOGITS
    most = _MOST_WHOLE_CPU_LOGITS if input.is_cpu else on_gpu
    small = input.shape[0] * weight.shape[0] <= most
    if halves and input.is_cpu:  # the weight is copied to float32
        small = small & (weight.shape[0] * weight.shape[1] <= most)
    if not is_compiling():
        return small
    from torch.fx.experimental.symbolic_shapes import statically_known_true  # loads SymPy

    return statically_known_true(small)


def suits_torch_ops(head: Head) -> bool:
    """Their float32 product of halves would be slow on a GPU."""
    return not (head.input.is_cuda and has_halves(head))


def logits_for_the_core(loss: Loss, head: Head, others: Sequence[Tensor]) -> Tensor | None:
    """Whole logits that a shortcut can repeat. None unless the core will take the loss, since
    torch's ops would turn a dropped row's NaN into gradients."""
    if is_compiling() or has_torch_function((*head, *others)):
        return None
    gap = dispatch.screen(loss.input_names[1:], others, head.input)
    if not dispatch.uses_core(loss.name, head.input, gap, on_cpu=False):
        return None
    logits: Tensor | None = shortcuts.whole_logits(*head, head.dtype(autocast_dtype(head.input)))
    return logits


def evaluate_with_ops(
    call: Call, expect_grad: Tensor | float | None = None, statistics: list[Tensor] | None = None
) -> Tensor:
    divisor = call.divisor
    if divisor is not None and divisor.requires_grad:
        wide = dtypes.arithmetic(call.dtype)

        def mean_with(constant: Tensor) -> Tensor:
            return evaluate_with_ops(call._replace(divisor=constant, dtype=wide), None, statistics)

        return dispatch.divide_outside(mean_with, divisor, wide).to(call.dtype)
    wanted = 0 if call.reduction == NONE else call.wanted()
    expected = guess.expected_upstream(call, wanted, expect_grad) if wanted else None
    results: list[Tensor] = torch.ops.gpuloss.heads_loss(
        *call, expected, 0 if expected is None else wanted, False, statistics is not None
    )
    if statistics is not None:
        statistics.append(results[1])
    return results[0]


def _is_whole(call: Call) -> bool:
    head = call.heads()[0]
    return (is_small(head, call.strip_rows) and suits_torch_ops(head)) or not can_use_the_core(call)


def evaluate(
    call: Call, expect_grad: Tensor | float | None = None, statistics: list[Tensor] | None = None
) -> list[Tensor]:
    """Returns the loss alone. Appends each token's `statistics`."""
    if _is_whole(call):
        return [evaluate_whole(call, statistics)]
    return [evaluate_with_ops(call, expect_grad, statistics)]


def evaluate_with_first(call: Call, prepares: bool) -> list[Tensor]:
    """Of a loss with several outputs: all of them, then the first. If forward `prepares` for it,
    backward takes a product less where only the latter gets a gradient."""
    if prepares and not _is_whole(call):
        results: list[Tensor] = torch.ops.gpuloss.heads_loss(*call, None, 0, True)
        return results
    (outputs,) = evaluate(call)
    return [outputs, outputs[0].clone()]


def _can_wait_for(lead: Tensor) -> bool:
    if is_compiling() or is_transformed() or not dispatch.holds_data(lead):
        return False
    return not (lead.is_cuda and torch.cuda.is_current_stream_capturing())


def _on_kept_rows(call: Call, function: Evaluator) -> list[Tensor]:
    kept = call.kept()
    if kept is None or not _can_wait_for(call.tensors[0]):
        return function(call)
    rows = kept.nonzero().squeeze(1)  # the one synchronisation
    if len(rows) == len(kept):
        return function(call)
    by_row = min(len(call.biased) + 1, call.input_count())
    tensors = [x.index_select(0, rows) for x in call.tensors[:by_row]] + call.tensors[by_row:]
    if call.ids() is not None:
        tensors[-1] = tensors[-1][rows]
    results = function(
        call._replace(tensors=tensors, mask=None if call.mask is None else call.mask[rows])
    )
    return [
        x.new_zeros(*x.shape[:-1], len(kept)).index_copy_(-1, rows, x) if x.dim() else x
        for x in results
    ]


def run(call: Call, terms: Sequence[int], skip_ignored: bool, function: Evaluator) -> list[Tensor]:
    """Gives the last axis of each result that has one the shape of the terms."""
    results = _on_kept_rows(call, function) if skip_ignored else function(call)
    if len(terms) == 1:
        return results
    return [x.reshape((*x.shape[:-1], *terms)) if x.dim() else x for x in results]
