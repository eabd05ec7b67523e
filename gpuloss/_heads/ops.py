"""The dispatcher ops of a loss with heads, and their autograd."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from gpuloss import _compile_cache, _dispatch, _fallback
from gpuloss._heads.call import (
    Call,
    by_tensor,
    empty_gradients,
    empty_output,
    evaluate_in_strips,
    evaluate_whole,
)

_CALL = (
    "str name, Tensor[] tensors, bool[] biased, float[] parameters, int reduction, Tensor? mask, "
    "Tensor? divisor, ScalarType dtype, ScalarType? autocast, int strip_rows"
)


def is_transformed() -> bool:
    """Under torch.func or forward-mode AD, which the ops do not serve."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def keeps_graph() -> bool:
    """Whether the running backward pass may be repeated."""
    keeps: bool = torch._C._autograd._get_current_graph_task_keep_graph()
    return keeps


def _split(arguments: Sequence[Any]) -> tuple[Call, Any, int]:
    return Call(*arguments[:-2]), arguments[-2], arguments[-1]


def _allocate_forward(*arguments: Any) -> list[Tensor]:
    call, _expected, wanted = _split(arguments)
    return [empty_output(call), *empty_gradients(call, wanted, guessed=True)]


def _trace_forward(*arguments: Any) -> list[Tensor]:
    _compile_cache.note_tracing()
    return _allocate_forward(*arguments)


def _forward(*arguments: Any) -> list[Tensor]:
    call, expected, wanted = _split(arguments)
    output, *gradients = results = _allocate_forward(*arguments)
    if wanted and expected is None:
        raise ValueError("gradients in the forward pass need an expected upstream gradient")
    evaluate_in_strips(call, output, by_tensor(len(call.tensors), wanted, gradients), expected)
    return results


def _allocate_backward(*arguments: Any) -> list[Tensor]:
    call, _upstream, wanted = _split(arguments)
    return empty_gradients(call, wanted, guessed=False)


def _backward(*arguments: Any) -> list[Tensor]:
    call, upstream, wanted = _split(arguments)
    gradients = _allocate_backward(*arguments)
    evaluate_in_strips(
        call, upstream, by_tensor(len(call.tensors), wanted, gradients), backward=True
    )
    return gradients


def _save(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    call, expected, ctx.written = _split(inputs)
    ctx.call, ctx.count = call._replace(tensors=[], mask=None, divisor=None), len(call.tensors)
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    saved = (call.mask, call.divisor, expected, *call.tensors, *output[1:])
    # Autograd refuses to save these, and a teacher's hidden states often are.
    ctx.save_for_backward(*(x.clone() if x is not None and x.is_inference() else x for x in saved))


def _rescaled(
    call: Call, gradients: list[Tensor | None], expected: Tensor, upstream: Tensor
) -> list[Tensor | None]:
    if (
        torch.compiler.is_compiling()
        or not _dispatch.holds_data(upstream)
        or is_in_torch_dispatch_mode()
    ):
        ratio = upstream / expected
        return [
            x if x is None else x.to(torch.promote_types(x.dtype, ratio.dtype)) * ratio
            for x in gradients
        ]
    if keeps_graph():
        gradients = [x if x is None else x.clone() for x in gradients]
    evaluate_in_strips(call, upstream, gradients, expected, backward=True)
    return gradients


def _needs_whole_logits(upstream: Tensor) -> bool:
    if torch.compiler.is_compiling():
        return False
    batched = torch._C._functorch.is_legacy_batchedtensor(upstream)
    return torch.is_grad_enabled() or is_transformed() or batched


def like_tensors(
    gradients: Sequence[Tensor | None], tensors: Sequence[Tensor]
) -> list[Tensor | None]:
    return [
        None if gradient is None else gradient.sum_to_size(tensor.shape).to(tensor.dtype)
        for gradient, tensor in zip(gradients, tensors, strict=True)
    ]


def _differentiate(ctx: Any, upstreams: Sequence[Tensor | None]) -> tuple[Any, ...]:
    mask, divisor, expected, *saved = ctx.saved_tensors
    count, upstream = ctx.count, upstreams[0]
    call = ctx.call._replace(tensors=saved[:count], mask=mask, divisor=divisor)
    wanted = sum(needed << index for index, needed in enumerate(ctx.needs_input_grad[1]))
    gradients: list[Tensor | None]
    if upstream is None:
        gradients = [None] * count
    elif _needs_whole_logits(upstream):
        found = _fallback.gradients_of(
            lambda tensors: evaluate_whole(call._replace(tensors=tensors)),
            call.tensors,
            upstream,
            wanted,
        )
        gradients = by_tensor(count, wanted, found)
    elif wanted == ctx.written:
        gradients = _rescaled(call, by_tensor(count, wanted, saved[count:]), expected, upstream)
    else:
        gradients = by_tensor(
            count, wanted, torch.ops.gpuloss.heads_backward(*call, upstream, wanted)
        )
    return (None, like_tensors(gradients, call.tensors), *[None] * len(call))


_library = torch.library.Library("gpuloss", "FRAGMENT")
for _name, _own, _kernel, _allocate in (
    # Returns the loss, then the `wanted` gradients for an upstream gradient of `expected`.
    ("heads_loss", "Tensor? expected", _forward, _trace_forward),
    ("heads_backward", "Tensor upstream", _backward, _allocate_backward),
):
    _library.define(
        f"{_name}({_CALL}, {_own}, int wanted) -> Tensor[]", tags=[torch.Tag.pt2_compliant_tag]
    )
    _library.impl(_name, _kernel, "CompositeExplicitAutograd")
    _library.impl(_name, _allocate, "Meta")
torch.library.register_autograd(
    "gpuloss::heads_loss", _differentiate, setup_context=_save, lib=_library
)
