"""Divergences of two softmaxes.

They take p - q from log(p / q) where the two nearly agree, so that it keeps its digits.
"""

import math

import torch
from torch import Tensor

from gpuloss.reference.common import below_largest, scaled_for_softmax

_NEAR = 0.25  # the largest |log(p / q)| at which p - q is taken from it


def _log_softmaxes(
    p_logits: Tensor, q_logits: Tensor, scale: float
) -> tuple[Tensor, Tensor, Tensor]:
    """log p, log q and log(p / q). The last is 0 where both logits are -inf."""
    first, second = below_largest(p_logits) * scale, below_largest(q_logits) * scale
    p_sum, q_sum = first.logsumexp(-1, keepdim=True), second.logsumexp(-1, keepdim=True)
    neither = (first == -math.inf) & (second == -math.inf)
    log_ratio = torch.where(neither, 0.0, (first - second) - (p_sum - q_sum))
    return first - p_sum, second - q_sum, log_ratio


def _difference(first: Tensor, second: Tensor, log_ratio: Tensor) -> Tensor:
    near = log_ratio.abs() < _NEAR
    return torch.where(near, second * torch.where(near, log_ratio, 0.0).expm1(), first - second)


def chi_square(p_logits: Tensor, q_logits: Tensor, scale: float, eps: float) -> Tensor:
    p, q = (scaled_for_softmax(x, scale).softmax(-1) for x in (p_logits, q_logits))
    # Without eps, a class that both sides rule out would be 0 / 0.
    denominator = q + eps if eps > 0 else torch.where((p == 0) & (q == 0), 1.0, q)
    return ((p - q).square() / denominator).sum(-1)


def kl_divergence(p_logits: Tensor, q_logits: Tensor, scale: float) -> Tensor:
    log_p, log_q, log_ratio = _log_softmaxes(p_logits, q_logits, scale)
    p = log_p.exp()
    shares = p * torch.where(p == 0, 0.0, log_ratio) - _difference(p, log_q.exp(), log_ratio)
    return shares.sum(-1)


def _log_mixture_over_own(log_ratio: Tensor, own: float, other: float) -> Tensor:
    """log(own + other * exp(log_ratio)), where the two weights add up to 1."""
    near = log_ratio.abs() < _NEAR
    far = torch.logaddexp(log_ratio + math.log(other), torch.full_like(log_ratio, math.log(own)))
    return torch.where(near, (other * torch.where(near, log_ratio, 0.0).expm1()).log1p(), far)


def js_divergence(p_logits: Tensor, q_logits: Tensor, scale: float, beta: float) -> Tensor:
    log_p, log_q, log_ratio = _log_softmaxes(p_logits, q_logits, scale)
    log_ratio = log_ratio.clamp(-60, 60)  # past this, the smaller probability adds nothing
    by_p = beta * log_p.exp() * _log_mixture_over_own(-log_ratio, beta, 1 - beta)
    by_q = (1 - beta) * log_q.exp() * _log_mixture_over_own(log_ratio, 1 - beta, beta)
    return -(by_p + by_q).sum(-1)


def total_variation(p_logits: Tensor, q_logits: Tensor, scale: float) -> Tensor:
    log_p, log_q, log_ratio = _log_softmaxes(p_logits, q_logits, scale)
    return _difference(log_p.exp(), log_q.exp(), log_ratio).abs().sum(-1) / 2


def hellinger(p_logits: Tensor, q_logits: Tensor, scale: float) -> Tensor:
    log_p, log_q, log_ratio = _log_softmaxes(p_logits, q_logits, scale)
    return _difference((log_p / 2).exp(), (log_q / 2).exp(), log_ratio / 2).square().sum(-1) / 2
