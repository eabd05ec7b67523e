"""PPO: the value and policy losses of proximal policy optimisation.

In torch ops they are written so that a branch that is not taken has no gradient at all.
"""

import math
from dataclasses import replace
from typing import Any, Literal, NamedTuple, overload

import torch
from torch import Tensor

from gpuloss._runtime import checks, dtypes
from gpuloss._runtime.dispatch import run
from gpuloss._runtime.formulas import (
    OPEN_BOUNDS,
    product,
)
from gpuloss._runtime.keywords import Keywords, Settings, Step, Unpack
from gpuloss._runtime.loss import declare
from gpuloss._runtime.modules import OwnLoss
from gpuloss._runtime.public import public
from gpuloss.losses.regression import L1, SMOOTH_L1, mse_terms, smooth_l1_terms

__all__ = [
    "PPOPolicyLoss",
    "PPOPolicyStats",
    "ValueLoss",
    "ValueStats",
    "ppo_policy_loss",
    "value_loss",
]

# In the order of their codes in gpuloss.h.
_DISTANCES = ("l2", "l1", "smooth_l1")


def _distance(error: Tensor, code: float) -> Tensor:
    name = _DISTANCES[int(code)]
    if name == "smooth_l1":
        return smooth_l1_terms(error, error.new_zeros(()), 1.0)
    return error.square() if name == "l2" else error.abs()


def _policy_terms(
    log_prob: Tensor, old: Tensor, advantage: Tensor, low: float, high: float, dual: float
) -> Tensor:
    log_ratio = log_prob - old
    ratio, negative = log_ratio.detach().exp(), advantage < 0
    bounded = torch.where(negative, ratio.clamp(low, dual), ratio.clamp(max=high))
    clipped = (ratio < bounded) | (ratio > bounded)
    used = torch.where(clipped, bounded, torch.where(clipped, 0.0, log_ratio).exp())
    # torch's minimum gives each side of a tie half the gradient.
    used = torch.where(negative & (ratio == dual), (used + bounded) / 2, used)
    if OPEN_BOUNDS:
        used = torch.where((ratio == low) | (ratio == high), (used + bounded) / 2, used)
    even = (advantage == 0) & ratio.isfinite()
    own = torch.where(even, torch.where(even, log_ratio, 0.0).exp(), ratio)
    used = torch.where(advantage == 0, (own + own.clamp(low, high)) / 2, used)
    return -product(advantage, used)


def _clipped_value_terms(
    value: Tensor, target: Tensor, old: Tensor, clip: float, pessimistic: float, distance: float
) -> Tensor:
    step = (value - old).detach()
    unclipped = value + torch.where(step.isnan(), step, 0.0)
    stopped = step.abs() >= clip if OPEN_BOUNDS else step.abs() > clip
    clipped = torch.where(stopped, old + step.clamp(-clip, clip), unclipped) - target
    if not pessimistic:
        return _distance(clipped, distance)
    error = value - target
    # These two differ only in a tie, where torch's maximum gives each side half the gradient.
    first = torch.where(error.abs() > clipped.abs(), error, clipped)
    second = torch.where(error.abs() >= clipped.abs(), error, clipped)
    return _distance(first, distance) / 2 + _distance(second, distance) / 2


def _policy_statistics(
    log_prob: Tensor, old: Tensor, _advantage: Tensor, low: float, high: float, _dual: float
) -> list[Tensor]:
    log_ratio = log_prob - old
    ratio = log_ratio.exp()
    # Near 0, expm1 leaves too few digits of the difference.
    series = log_ratio / 7
    for power in range(6, 1, -1):
        series = (1 + series) * log_ratio / power
    near = log_ratio.abs() < torch.finfo(log_ratio.dtype).eps ** (1 / 6)
    far = torch.where(ratio.isinf(), ratio, log_ratio.expm1() - log_ratio)
    return [
        ((ratio < low) | (ratio > high)).to(ratio.dtype),
        torch.where(near, log_ratio * series, far),
    ]


def _value_statistics(
    value: Tensor, _target: Tensor, old: Tensor, clip: float, *_rest: float
) -> list[Tensor]:
    return [((value - old).abs() > clip).to(value.dtype)]


VALUE = declare("value", mse_terms)
CLIPPED_VALUE = declare("clipped_value", _clipped_value_terms, statistics=_value_statistics)
PPO_POLICY = declare("ppo_policy", _policy_terms, statistics=_policy_statistics)
_UNCLIPPED = {
    "l2": (VALUE, ()),
    "l1": (replace(VALUE, name=L1.name), ()),
    "smooth_l1": (replace(VALUE, name=SMOOTH_L1.name), (1.0,)),
}


class ValueStats(NamedTuple):
    """What `gpuloss.functional.value_loss` returns with `return_stats`.

    `clip_fraction` is the share of the kept values that moved by more than `clip`, and 0 without
    clipping. Only `loss` has a gradient.
    """

    loss: Tensor
    clip_fraction: Tensor


class PPOPolicyStats(NamedTuple):
    """What `gpuloss.functional.ppo_policy_loss` returns with `return_stats`.

    Of the kept ratios r, `clip_fraction` is the share outside their range, and `approx_kl` the mean
    of r - 1 - log r. Only `loss` has a gradient.
    """

    loss: Tensor
    clip_fraction: Tensor
    approx_kl: Tensor


def _clip(name: str, value: Any) -> float:
    clip = checks.number(name, value)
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
    **keywords: Unpack[Keywords],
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
    **keywords: Unpack[Keywords],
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
    **keywords: Unpack[Keywords],
) -> Tensor | ValueStats:
    """d(values, returns), where `distance` is "l2" (with no factor of a half), "l1" or "smooth_l1".

    With `old_values` and `clip`, let moved = old_values + clamp(values - old_values, -clip, clip).
    The loss is then d(moved, returns), or if `pessimistic` the larger of the two distances.

    Shapes that differ only by axes of size 1, such as (N, 1) and (N,), pair element by element, and
    the terms have the shape of `values`. Nothing is broadcast. With `return_stats` the result is a
    `gpuloss.ValueStats`.
    """
    keywords["mask"] = checks.paired_mask(
        keywords.get("mask"), checks.require_tensor("values", values)
    )
    reducing = (checks.reduction(reduction), keywords)
    if not isinstance(distance, str) or distance not in _DISTANCES:
        raise ValueError(f"distance must be 'l2', 'l1' or 'smooth_l1', not {distance!r}")
    if old_values is None and clip is None:
        unclipped, beta = _UNCLIPPED[distance]
        loss = run(unclipped, checks.paired(unclipped, values, returns), beta, *reducing)
        if not return_stats:
            return loss
        real = dtypes.arithmetic(loss.dtype, values.dtype, returns.dtype)
        return ValueStats(loss, loss.new_zeros((), dtype=real))
    if old_values is None or clip is None:
        missing = "clip" if clip is None else "old_values"
        raise ValueError(f"Clipping needs both old_values and clip, but {missing} is None")
    inputs = checks.paired(CLIPPED_VALUE, values, returns, old_values)
    numbers = checks.parameters(
        CLIPPED_VALUE, clip=clip, pessimistic=bool(pessimistic), distance=_DISTANCES.index(distance)
    )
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
    **keywords: Unpack[Keywords],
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
    **keywords: Unpack[Keywords],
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
    **keywords: Unpack[Keywords],
) -> Tensor | PPOPolicyStats:
    """-min(r A, clamp(r, 1 - clip, 1 + clip_high) A), with r = exp(log_probs - old_log_probs).

    `clip_high` defaults to `clip`. Where the advantage A is negative, `dual_clip` caps the loss at
    -dual_clip A.

    The terms have the shape of `log_probs`. The other inputs broadcast to it, as advantages of
    shape (sequences, 1) do, or differ from it only by axes of size 1. With `return_stats` the
    result is a `gpuloss.PPOPolicyStats`.
    """
    inputs = checks.paired(PPO_POLICY, log_probs, old_log_probs, advantages, broadcasts=True)
    keywords["mask"] = checks.paired_mask(keywords.get("mask"), log_probs)
    reducing = (checks.reduction(reduction), keywords)
    below = _clip("clip", clip)
    above = below if clip_high is None else _clip("clip_high", clip_high)
    dual = math.inf if dual_clip is None else checks.number("dual_clip", dual_clip)
    if not dual > 1:
        raise ValueError(f"dual_clip must be above 1, but is {dual}")
    statistics: list[Tensor] | None = [] if return_stats else None
    parameters = checks.parameters(PPO_POLICY, low=1 - below, high=1 + above, dual=dual)
    loss = run(PPO_POLICY, inputs, parameters, *reducing, statistics=statistics)
    return loss if statistics is None else PPOPolicyStats(loss, *statistics)


class ValueLoss(OwnLoss):
    """The error of a value function. See `gpuloss.functional.value_loss`."""

    def __init__(
        self,
        *,
        clip: float | None = None,
        pessimistic: bool = True,
        distance: str = "l2",
        return_stats: bool = False,
        **settings: Unpack[Settings],
    ) -> None:
        super().__init__(**settings)
        self.clip = clip
        self.pessimistic = pessimistic
        self.distance = distance
        self.return_stats: Any = return_stats  # decides forward's type

    def forward(
        self,
        values: Tensor,
        returns: Tensor,
        *,
        old_values: Tensor | None = None,
        **step: Unpack[Step],
    ) -> Any:
        return value_loss(
            values,
            returns,
            old_values=old_values,
            clip=self.clip,
            pessimistic=self.pessimistic,
            distance=self.distance,
            return_stats=self.return_stats,
            **self.settings(),
            **step,
        )


class PPOPolicyLoss(OwnLoss):
    """The clipped surrogate objective, negated. See `gpuloss.functional.ppo_policy_loss`."""

    def __init__(
        self,
        *,
        clip: float = 0.2,
        clip_high: float | None = None,
        dual_clip: float | None = None,
        return_stats: bool = False,
        **settings: Unpack[Settings],
    ) -> None:
        super().__init__(**settings)
        self.clip = clip
        self.clip_high = clip_high
        self.dual_clip = dual_clip
        self.return_stats: Any = return_stats  # decides forward's type

    def forward(
        self,
        log_probs: Tensor,
        old_log_probs: Tensor,
        advantages: Tensor,
        **step: Unpack[Step],
    ) -> Any:
        return ppo_policy_loss(
            log_probs,
            old_log_probs,
            advantages,
            clip=self.clip,
            clip_high=self.clip_high,
            dual_clip=self.dual_clip,
            return_stats=self.return_stats,
            **self.settings(),
            **step,
        )
