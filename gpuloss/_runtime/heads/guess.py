"""The upstream gradient that forward computes the gradients for. Backward scales them to the real
one, which is free if the two are equal."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from gpuloss._runtime import dtypes
from gpuloss._runtime.extension import core
from gpuloss._runtime.heads.call import Call
from gpuloss._runtime.loss import BY_NAME, SUM

# float16 logits' gradients are scaled to stay under this. The format ends at eight times as much.
FLOAT16_CEILING = 8192.0


def largest(values: Tensor) -> Tensor:
    """At least 1. What is not finite is either dropped, or spoils the gradient anyway."""
    return torch.cat(
        [values.detach().float().abs().nan_to_num(0, 0), values.new_ones(1).float()]
    ).max()


def softmax_slope(mass: Tensor | float, parameters: Sequence[float]) -> Tensor | float:
    """Of a cross-entropy whose target has at most this mass."""
    z_loss, scale = parameters[-3:-1]
    logsumexp = 65504 * scale + 40  # at most: the largest float16, in the widest row
    return scale * (mass + 2 * z_loss * logsumexp)


def _declared_slope(name: str, head: int, *parameters: float) -> float:
    return core.steepest_slope(name, head, parameters)


# As torch.compiler.assume_constant_result does, which would import the compiler.
vars(_declared_slope)["_dynamo_marked_constant"] = True


def _steepest_slope(call: Call, wanted: int) -> Tensor | float | None:
    """A bound on a term's derivative by a logit, if there is one."""
    loss = BY_NAME[call.name]
    if loss.head_slope:
        return loss.head_slope(call.others(), call.parameters)
    trained = [
        head for head, places in enumerate(call.places()) if any(wanted >> i & 1 for i in places)
    ]
    parameters = call.parameters
    if torch.compiler.is_compiling():
        from torch.fx.experimental.symbolic_shapes import guard_scalar  # loads SymPy

        parameters = [guard_scalar(value) for value in parameters]
    slope = max(
        [
            _declared_slope(loss.name, head, *parameters) * call.transform(head)[0]
            for head in trained
        ]
    )
    return slope if slope < math.inf else None


def _denominator(call: Call) -> Tensor | float:
    if call.reduction == SUM:
        return 1.0
    if call.divisor is not None:
        return call.divisor.float()
    kept, others = call.kept(), call.others()
    rows = call.tensors[0].shape[0]
    if kept is None:
        return rows
    if not BY_NAME[call.name].label_input or len(others) < 2 or others[1].numel() == 0:
        return kept.expand(rows).sum()
    target, weight = others
    return torch.where(kept, weight.double()[target.long().clamp(0, len(weight) - 1)], 0).sum()


def _usable(guess: Tensor | float, call: Call, one: Tensor) -> Tensor:
    """Rounded as the real one will be. From one that is far from 1, scaling could not recover."""
    rounded = (one * guess).detach().to(call.dtype).to(one.dtype)
    return torch.where(rounded.abs().log2().abs() <= 24, rounded, one)


def expected_upstream(call: Call, wanted: int, guess: Tensor | float | None) -> Tensor | None:
    """The user's guess or 1, but in float16 as much as fits: a loss scale arrives too late to
    prevent an underflow. None if nothing is sure to fit, so the gradients must wait for backward.
    """
    one = call.tensors[0].new_ones((), dtype=dtypes.arithmetic(call.dtype))
    if all(head.dtype(call.autocast) != torch.float16 for head in call.heads()):
        return one if guess is None else _usable(guess, call, one)
    slope = _steepest_slope(call, wanted)
    if slope is None:
        return None
    expected = (one.double() * _denominator(call) * (FLOAT16_CEILING / slope)).to(one.dtype)
    return torch.where((expected != 0) & expected.isfinite(), expected, one)
