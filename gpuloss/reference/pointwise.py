import math

import torch
from torch import Tensor

from gpuloss import _torch_ops
from gpuloss.reference.common import HALF_LOG_TWO_PI, hinge, product, reject, softplus


def l1(input: Tensor, target: Tensor) -> Tensor:
    return (input - target).abs()


def mse(input: Tensor, target: Tensor) -> Tensor:
    return (input - target).square()


def huber(input: Tensor, target: Tensor, delta: float) -> Tensor:
    error = input - target
    linear = error.abs() >= delta
    quadratic = 0.5 * torch.where(linear, 0.0, error).square()
    return torch.where(
        linear, delta * (torch.where(linear, error, 0.0).abs() - delta / 2), quadratic
    )


def smooth_l1(input: Tensor, target: Tensor, beta: float) -> Tensor:
    return huber(input, target, beta) / beta


def gaussian_nll(mean: Tensor, target: Tensor, var: Tensor, full: float, eps: float) -> Tensor:
    reject(var < 0, ValueError, "var has negative entry/entries")
    # A variance that is raised to eps still gets the gradient at eps.
    var = torch.where(var < eps, var - var.detach() + eps, var)
    return 0.5 * (var.log() + (mean - target).square() / var) + full * HALF_LOG_TWO_PI


def bce(probability: Tensor, target: Tensor) -> Tensor:
    """torch's op, whose derivatives have floors of their own."""
    terms: Tensor = _torch_ops.bce(0, (), *torch.broadcast_tensors(probability, target))
    return terms


def _logistic(logit: Tensor, no: Tensor, yes: Tensor) -> Tensor:
    return product(no, softplus(logit)) + product(yes, softplus(-logit))


def bce_with_logits(logit: Tensor, target: Tensor) -> Tensor:
    return _logistic(logit, 1 - target, target)


def balanced_bce_with_logits(logit: Tensor, target: Tensor, pos_weight: Tensor) -> Tensor:
    return _logistic(logit, 1 - target, product(target, pos_weight))


def soft_margin(logit: Tensor, sign: Tensor) -> Tensor:
    return softplus(-logit * sign)


def kl_div(log_q: Tensor, target: Tensor, log_target: float) -> Tensor:
    if not log_target:
        return torch.xlogy(target, target) - product(target, log_q)
    ruled_out = (target == -math.inf) & log_q.isinf()
    return product(target.exp(), target - torch.where(ruled_out, 0.0, log_q))


def hinge_embedding(distance: Tensor, label: Tensor, margin: float) -> Tensor:
    push = torch.where(label == 1, 0.0, hinge(margin - distance))
    pull = torch.where(label == -1, 0.0, distance)
    return push + pull + torch.where(label.isnan(), label.detach(), 0.0)


def margin_ranking(first: Tensor, second: Tensor, sign: Tensor, margin: float) -> Tensor:
    gap = first - second
    # An infinite gap on the inactive side must not reach the sign's gradient.
    inactive = sign * gap > margin
    return torch.where(inactive, 0.0, hinge(margin - sign * torch.where(inactive, 0.0, gap)))
