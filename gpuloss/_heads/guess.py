"""The upstream gradient that forward computes the gradients for. Backward scales them to the real
one, which is free if the two are equal."""

import torch
from torch import Tensor

from gpuloss import _dtypes
from gpuloss._heads.call import Call
from gpuloss._table import (
    BY_NAME,
    CHI_SQUARE,
    CROSS_ENTROPY,
    KL_DIVERGENCE,
    SOFT_CROSS_ENTROPY,
    SUM,
)

# float16 logits' gradients are scaled to stay under this. The format ends at eight times as much.
FLOAT16_CEILING = 8192.0
_LARGEST_LOGSUMEXP = 1000.0


def _largest(values: Tensor) -> Tensor:
    """At least 1. What is not finite is either dropped, or spoils the gradient anyway."""
    return torch.cat(
        [values.detach().float().abs().nan_to_num(0, 0), values.new_ones(1).float()]
    ).max()


def cross_entropy_slope(mass: Tensor | float, parameters: list[float]) -> Tensor | float:
    z_loss, scale = parameters[-3:-1]
    return scale * (mass + 2 * z_loss * _LARGEST_LOGSUMEXP)


def _steepest_slope(call: Call, wanted: int) -> Tensor | float | None:
    """A bound on a term's derivative by a logit, if there is one."""
    loss = BY_NAME[call.name]
    if loss is CROSS_ENTROPY or loss is SOFT_CROSS_ENTROPY:
        target, *weight = call.others()
        mass = _largest(weight[0]) if weight else 1.0
        if loss is SOFT_CROSS_ENTROPY:
            mass = mass * _largest(torch.linalg.vector_norm(target.detach(), 1, -1))
        return cross_entropy_slope(mass, call.parameters)
    by_p = any(wanted >> index & 1 for index in call.places()[0])
    return None if loss is CHI_SQUARE or (loss is KL_DIVERGENCE and by_p) else call.parameters[0]


def _denominator(call: Call) -> Tensor | float:
    if call.reduction == SUM:
        return 1.0
    if call.divisor is not None:
        return call.divisor.float()
    kept, others = call.kept(), call.others()
    rows = call.tensors[0].shape[0]
    if kept is None:
        return rows
    if call.name != CROSS_ENTROPY.name or len(others) < 2 or others[1].numel() == 0:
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
    one = call.tensors[0].new_ones((), dtype=_dtypes.arithmetic(call.dtype))
    if all(head.dtype(call.autocast) != torch.float16 for head in call.heads()):
        return one if guess is None else _usable(guess, call, one)
    slope = _steepest_slope(call, wanted)
    if slope is None:
        return None
    expected = (one.double() * _denominator(call) * (FLOAT16_CEILING / slope)).to(one.dtype)
    return torch.where((expected != 0) & expected.isfinite(), expected, one)
