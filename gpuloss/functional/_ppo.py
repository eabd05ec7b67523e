"""The value and policy losses of proximal policy optimisation."""

import math
from typing import Any, Literal, NamedTuple, overload

import torch
from torch import Tensor

from gpuloss import _checks, _dtypes
from gpuloss._dispatch import run
from gpuloss._public import public
from gpuloss._table import CLIPPED_VALUE, PPO_POLICY, VALUE, VALUE_L1, VALUE_SMOOTH_L1, Loss
from gpuloss.reference.ppo import DISTANCES

_UNCLIPPED = {"l2": (VALUE, ()), "l1": (VALUE_L1, ()), "smooth_l1": (VALUE_SMOOTH_L1, (1.0,))}


class ValueStats(NamedTuple):
    """A value loss, and the share of the kept values that moved by more than `clip`."""

    loss: Tensor
    clip_fraction: Tensor


class PPOPolicyStats(NamedTuple):
    """A policy loss. Of the kept ratios r, the share outside their range and the mean of
    r - 1 - log r."""

    loss: Tensor
    clip_fraction: Tensor
    approx_kl: Tensor


def _paired(loss: Loss, *given: Tensor, broadcasts: bool = False) -> tuple[Tensor, ...]:
    """The first input decides the terms' shape, so that (N, 1) and (N,) never give N^2 terms."""
    first, *others = _checks.tensors(loss, *given)
    inputs = [first]
    for name, other in zip(loss.input_names[1:], others, strict=True):
        if _checks.same_shape(other.shape, first.shape) or (
            broadcasts and _checks.fits(other.shape, first.shape)
        ):
            inputs.append(other)
        elif _checks.pairs_up(other.shape, first.shape):
            # A 0-d tensor has its own rules for dtype and device.
            inputs.append(other.reshape(first.shape) if other.dim() > 0 else other)
        else:
            raise ValueError(
                f"{loss.input_names[0]} has shape {list(first.shape)} and {name} "
                f"{list(other.shape)}, but they may differ only by axes of size 1"
                + (f", unless {name} broadcasts to that shape" if broadcasts else "")
            )
    return tuple(inputs)


def _paired_mask(mask: Tensor | None, first: Tensor) -> Tensor | None:
    if not isinstance(mask, Tensor) or _checks.fits(mask.shape, first.shape):
        return mask
    return mask.reshape(first.shape) if _checks.pairs_up(mask.shape, first.shape) else mask


def _clip(name: str, value: Any) -> float:
    clip = _checks.number(name, value)
    if not clip >= 0:
        raise ValueError(f"{name} must be at least 0, but is {clip}")
    return clip


@overload
def value_loss(
    values: Tensor,
    returns: Tensor,
    *,
    old_values: Tensor | None = None,
    clip: float | None = None,
    pessimistic: bool = True,
    distance: str = "l2",
    return_stats: Literal[False] = False,
    reduction: str = "mean",
    mask: Tensor | None = None,
    divisor: Tensor | float | None = None,
    out_dtype: torch.dtype | None = None,
    expect_grad: Tensor | float | None = None,
) -> Tensor: ...
@overload
def value_loss(
    values: Tensor,
    returns: Tensor,
    *,
    old_values: Tensor | None = None,
    clip: float | None = None,
    pessimistic: bool = True,
    distance: str = "l2",
    return_stats: Literal[True],
    reduction: str = "mean",
    mask: Tensor | None = None,
    divisor: Tensor | float | None = None,
    out_dtype: torch.dtype | None = None,
    expect_grad: Tensor | float | None = None,
) -> ValueStats: ...
@public
def value_loss(
    values: Tensor,
    returns: Tensor,
    *,
    old_values: Tensor | None = None,
    clip: float | None = None,
    pessimistic: bool = True,
    distance: str = "l2",
    return_stats: bool = False,
    reduction: str = "mean",
    mask: Tensor | None = None,
    divisor: Tensor | float | None = None,
    out_dtype: torch.dtype | None = None,
    expect_grad: Tensor | float | None = None,
) -> Tensor | ValueStats:
    """d(values, returns), where `distance` is "l2" (with no factor of a half), "l1" or "smooth_l1".

    With `old_values` and `clip`, let moved = old_values + clamp(values - old_values, -clip, clip).
    The loss is then d(moved, returns), or if `pessimistic` the larger of the two distances.

    Shapes that differ only by axes of size 1, such as (N, 1) and (N,), pair element by element,
    and the terms have the shape of `values`. Nothing is broadcast.
    """
    mask = _paired_mask(mask, _checks.require_tensor("values", values))
    reducing = (_checks.reduction(reduction), mask, divisor, out_dtype, expect_grad)
    if not isinstance(distance, str) or distance not in DISTANCES:
        raise ValueError(f"distance must be 'l2', 'l1' or 'smooth_l1', not {distance!r}")
    if old_values is None and clip is None:
        unclipped, beta = _UNCLIPPED[distance]
        loss = run(unclipped, _paired(unclipped, values, returns), beta, *reducing)
        if not return_stats:
            return loss
        real = _dtypes.arithmetic(loss.dtype, values.dtype, returns.dtype)
        return ValueStats(loss, loss.new_zeros((), dtype=real))
    if old_values is None or clip is None:
        missing = "clip" if clip is None else "old_values"
        raise ValueError(f"Clipping needs both old_values and clip, but {missing} is None")
    inputs = _paired(CLIPPED_VALUE, values, returns, old_values)
    numbers = (_clip("clip", clip), 1.0 if pessimistic else 0.0, float(DISTANCES.index(distance)))
    statistics: list[Tensor] | None = [] if return_stats else None
    loss = run(CLIPPED_VALUE, inputs, numbers, *reducing, statistics=statistics)
    return loss if statistics is None else ValueStats(loss, *statistics)


@overload
def ppo_policy_loss(
    log_probs: Tensor,
    old_log_probs: Tensor,
    advantages: Tensor,
    *,
    clip: float = 0.2,
    clip_high: float | None = None,
    dual_clip: float | None = None,
    return_stats: Literal[False] = False,
    reduction: str = "mean",
    mask: Tensor | None = None,
    divisor: Tensor | float | None = None,
    out_dtype: torch.dtype | None = None,
    expect_grad: Tensor | float | None = None,
) -> Tensor: ...
@overload
def ppo_policy_loss(
    log_probs: Tensor,
    old_log_probs: Tensor,
    advantages: Tensor,
    *,
    clip: float = 0.2,
    clip_high: float | None = None,
    dual_clip: float | None = None,
    return_stats: Literal[True],
    reduction: str = "mean",
    mask: Tensor | None = None,
    divisor: Tensor | float | None = None,
    out_dtype: torch.dtype | None = None,
    expect_grad: Tensor | float | None = None,
) -> PPOPolicyStats: ...
@public
def ppo_policy_loss(
    log_probs: Tensor,
    old_log_probs: Tensor,
    advantages: Tensor,
    *,
    clip: float = 0.2,
    clip_high: float | None = None,
    dual_clip: float | None = None,
    return_stats: bool = False,
    reduction: str = "mean",
    mask: Tensor | None = None,
    divisor: Tensor | float | None = None,
    out_dtype: torch.dtype | None = None,
    expect_grad: Tensor | float | None = None,
) -> Tensor | PPOPolicyStats:
    """-min(r A, clamp(r, 1 - clip, 1 + clip_high) A), with r = exp(log_probs - old_log_probs).

    `clip_high` defaults to `clip`. Where the advantage A is negative, `dual_clip` caps the loss at
    -dual_clip A.

    The terms have the shape of `log_probs`. The other inputs broadcast to it, as advantages of
    shape (sequences, 1) do, or differ from it only by axes of size 1.
    """
    inputs = _paired(PPO_POLICY, log_probs, old_log_probs, advantages, broadcasts=True)
    mask = _paired_mask(mask, log_probs)
    reducing = (_checks.reduction(reduction), mask, divisor, out_dtype, expect_grad)
    below = _clip("clip", clip)
    above = below if clip_high is None else _clip("clip_high", clip_high)
    dual = math.inf if dual_clip is None else _checks.number("dual_clip", dual_clip)
    if not dual > 1:
        raise ValueError(f"dual_clip must be above 1, but is {dual}")
    statistics: list[Tensor] | None = [] if return_stats else None
    loss = run(PPO_POLICY, inputs, (1 - below, 1 + above, dual), *reducing, statistics=statistics)
    return loss if statistics is None else PPOPolicyStats(loss, *statistics)
