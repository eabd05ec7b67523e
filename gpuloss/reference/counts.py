"""Likelihoods of counts. Their terms cancel, so those with a factorial are found in float64."""

import math

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from gpuloss.reference.common import HALF_LOG_TWO_PI, product, reject, softplus

# Outside this range of log theta, the loss is constant or linear in it.
_LOG_RANGE = 300.0
# From here on, four terms of Stirling's series are exact in float64.
_LARGE_THETA = 30.0


def _widened(*tensors: Tensor) -> list[Tensor]:
    return [x if x.is_mps else x.double() for x in tensors]


def _require_counts(count: Tensor) -> None:
    reject(count < 0, ValueError, "target has a negative count")


def _without_factorial(input: Tensor, count: Tensor, log_input: float, eps: float) -> Tensor:
    if log_input:
        return input.exp() - product(count, input)
    # The logarithm's infinite slope at 0 must not meet the zero that cancels it.
    cancelled = (count == 0) & (input + eps <= 0)
    log_rate = (torch.where(cancelled, 1.0, input) + eps).log()
    return input - product(count, torch.where(cancelled, -math.inf, log_rate))


def poisson_nll(input: Tensor, count: Tensor, log_input: float, full: float, eps: float) -> Tensor:
    if not full:
        return _without_factorial(input, count, log_input, eps)
    input, count = _widened(input, count)
    large = torch.where(count > 1, count, 1.0)
    stirling = torch.where(count > 1, (large + 0.5) * large.log() - large + HALF_LOG_TWO_PI, 0.0)
    return _without_factorial(input, count, log_input, eps) + stirling


def exact_poisson_nll(input: Tensor, count: Tensor, log_input: float, eps: float) -> Tensor:
    _require_counts(count)
    input, count = _widened(input, count)
    return _without_factorial(input, count, log_input, eps) + (count + 1).lgamma()


def _stirling_remainder(x: Tensor) -> Tensor:
    inverse = x.reciprocal()
    square = inverse.square()
    return inverse * (1 / 12 - square * (1 / 360 - square * (1 / 1260 - square / 1680)))


def _log_rising_factorial(theta: Tensor, count: Tensor) -> Tensor:
    """lgamma(theta + count) - lgamma(theta), without two huge terms for a large theta."""
    is_large = theta > _LARGE_THETA
    small, large = torch.where(is_large, 1.0, theta), torch.where(is_large, theta, _LARGE_THETA)
    series = (large + count - 0.5) * (count / large).log1p() + count * (large.log() - 1)
    series = series + (_stirling_remainder(large + count) - _stirling_remainder(large))
    return torch.where(is_large, series, (small + count).lgamma() - small.lgamma())


def negative_binomial_nll(log_mean: Tensor, count: Tensor, log_theta: Tensor) -> Tensor:
    _require_counts(count)
    log_mean, count, log_theta = _widened(log_mean, count, log_theta)
    # Unlike a clamp, this lets a NaN reach the gradient.
    bounded = torch.where(log_theta.abs() > _LOG_RANGE, log_theta.sign() * _LOG_RANGE, log_theta)
    below = torch.where((count > 0) & (log_theta < -_LOG_RANGE), -_LOG_RANGE - log_theta, 0.0)
    theta, log_odds = bounded.exp(), log_mean - bounded
    ways = _log_rising_factorial(theta, count) - (count + 1).lgamma()
    return theta * softplus(log_odds) + product(count, softplus(-log_odds)) - ways + below


def zero_inflated_nll(log_mean: Tensor, count: Tensor, log_theta: Tensor, logit: Tensor) -> Tensor:
    zero = count == 0
    plain = negative_binomial_nll(log_mean, torch.where(zero, 0.0, count), log_theta)
    (logit,) = _widened(logit)
    # Each branch gets harmless numbers where the other is taken.
    own_logit = torch.where(zero, logit, 0.0)
    drawn = logsigmoid(-own_logit) - torch.where(zero, plain, 0.0)
    gap = logsigmoid(own_logit) - drawn
    extra_is_likelier = gap > 0
    either = torch.where(extra_is_likelier, logsigmoid(own_logit), drawn)
    gap = torch.where(own_logit == -math.inf, -math.inf, gap)
    either = either + softplus(torch.where(extra_is_likelier, -gap, gap))
    return torch.where(zero, -either, plain + softplus(logit))
