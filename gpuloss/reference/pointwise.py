import math

import torch
from torch import Tensor


def value(values: Tensor, returns: Tensor) -> Tensor:
    return (values - returns).square()


def hinge_embedding(distance: Tensor, label: Tensor, margin: float) -> Tensor:
    shortfall = margin - distance
    push = torch.where((label == 1) | (shortfall < 0), 0.0, shortfall)
    pull = torch.where(label == -1, 0.0, distance)
    return torch.where(label.isnan(), label, push + pull)


def poisson_nll(input: Tensor, count: Tensor, log_input: float, full: float, eps: float) -> Tensor:
    def log_rate_of(x: Tensor) -> Tensor:
        return x if log_input else (x + eps).log()

    # A zero count cancels an infinite log rate. Its own derivative stays infinite: the second
    # product below is 0, but overflows on the way back.
    unbounded = log_rate_of(input.detach())
    cancelled = (count == 0) & ~unbounded.isfinite() & ~input.isnan()
    product = count * log_rate_of(torch.where(cancelled, 1.0, input))
    largest = torch.where(cancelled, unbounded.nan_to_num(), 0.0)
    product = product + torch.where(cancelled, count, 0.0) * largest * 2

    terms = (input.exp() if log_input else input) - product
    if not full:
        return terms
    large = torch.where(count > 1, count, 1.0)
    stirling = (large + 0.5) * large.log() - large + 0.5 * math.log(2 * math.pi)
    return terms + torch.where(count > 1, stirling, 0.0)


def torch_poisson_nll(
    input: Tensor, target: Tensor, log_input: float, full: float, eps: float, reduction: int
) -> Tensor:
    return torch.poisson_nll_loss(input, target, bool(log_input), bool(full), eps, reduction)
