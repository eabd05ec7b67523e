"""The clipped losses of PPO, written so that a branch that is not taken has no gradient at all."""

import torch
from torch import Tensor

from gpuloss.reference import pointwise
from gpuloss.reference.common import OPEN_BOUNDS, product

# In the order of their codes in gpuloss.h.
DISTANCES = ("l2", "l1", "smooth_l1")


def policy(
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


def policy_statistics(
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


def _distance(error: Tensor, code: float) -> Tensor:
    name = DISTANCES[int(code)]
    if name == "smooth_l1":
        return pointwise.smooth_l1(error, error.new_zeros(()), 1.0)
    return error.square() if name == "l2" else error.abs()


def clipped_value(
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


def value_statistics(
    value: Tensor, _target: Tensor, old: Tensor, clip: float, *_rest: float
) -> list[Tensor]:
    return [((value - old).abs() > clip).to(value.dtype)]
