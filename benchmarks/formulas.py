"""Losses that torch lacks, as they are usually written in its ops."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor


def clipped_value(values: Tensor, returns: Tensor, old_values: Tensor) -> Tensor:
    moved = old_values + (values - old_values).clamp(-0.2, 0.2)
    return torch.maximum((values - returns) ** 2, (moved - returns) ** 2).mean()


def _surrogate(ratio: Tensor, advantages: Tensor) -> Tensor:
    return -torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages).mean()


def ppo_policy(log_probs: Tensor, old_log_probs: Tensor, advantages: Tensor) -> Tensor:
    return _surrogate((log_probs - old_log_probs).exp(), advantages)


def ppo_with_statistics(
    log_probs: Tensor, old_log_probs: Tensor, advantages: Tensor
) -> tuple[Tensor, ...]:
    log_ratio = log_probs - old_log_probs
    ratio = log_ratio.exp()
    excess = ratio.detach() - 1
    clipped = (excess.abs() > 0.2).float().mean()
    return _surrogate(ratio, advantages), clipped, (excess - log_ratio.detach()).mean()


def exact_poisson(log_rate: Tensor, count: Tensor) -> Tensor:
    return (log_rate.exp() - count * log_rate + (count + 1).lgamma()).mean()


def _log_chances(log_mean: Tensor, count: Tensor, log_theta: Tensor) -> tuple[Tensor, Tensor]:
    """Of a zero, and of the count."""
    theta = log_theta.exp()
    log_total = (theta + log_mean.exp()).log()
    of_zero = theta * (log_theta - log_total)
    ways = (count + theta).lgamma() - theta.lgamma() - (count + 1).lgamma()
    return of_zero, of_zero + count * (log_mean - log_total) + ways


def negative_binomial(log_mean: Tensor, count: Tensor, log_theta: Tensor) -> Tensor:
    return -_log_chances(log_mean, count, log_theta)[1].mean()


def zero_inflated(log_mean: Tensor, count: Tensor, log_theta: Tensor, logits: Tensor) -> Tensor:
    of_zero, of_count = _log_chances(log_mean, count, log_theta)
    either = torch.where(count == 0, torch.logaddexp(logits, of_zero), of_count)
    return (F.softplus(logits) - either).mean()


def log_cosh(input: Tensor, target: Tensor) -> Tensor:
    error = input - target
    return (error + F.softplus(-2 * error) - math.log(2)).mean()


def quantile(input: Tensor, target: Tensor) -> Tensor:
    shortfall = target - input
    return torch.maximum(0.9 * shortfall, -0.1 * shortfall).mean()


def dice_cross_entropy(logits: Tensor, target: Tensor) -> Tensor:
    """Of four ways to write it, this one compiles to the fastest step."""
    pixels, wide = tuple(range(2, logits.dim())), logits.float()
    classes = torch.arange(logits.shape[1], device=logits.device).view(-1, *[1] * len(pixels))
    p, y = wide.softmax(1), (target.unsqueeze(1) == classes).float()
    ratio = (2 * (p * y).sum(pixels) + 1e-5) / ((p + y).sum(pixels) + 1e-5)
    return 1 - ratio.mean() + F.cross_entropy(wide, target)
