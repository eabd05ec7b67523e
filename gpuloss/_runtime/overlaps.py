"""The overlap engine in torch ops. Its functions take the descriptors' parameters, in order."""

from collections.abc import Sequence

import torch
from torch import Tensor

from gpuloss._runtime.formulas import check_classes, logistic_loss, product, with_last_axes
from gpuloss._runtime.loss import NONE, SUM

# In the core's order.
ACTIVATIONS = ("softmax", "sigmoid", "none")
INTERSECTIONS = ("min", "product")
ABSENCES = ("keep", "zero", "skip")
SOFTMAX, SIGMOID, _ = range(3)
_KEEP, _, _SKIP = range(3)


def _shares(
    input: Tensor, target: Tensor, kept: Tensor | None, activation: float, ignore_index: float
) -> tuple[Tensor, Tensor]:
    """Each class's target, and whether it is kept. The second may have one entry per pixel."""
    is_dense = target.dim() == input.dim()
    if is_dense:
        counted = target != ignore_index
        counted = counted.all(1, keepdim=True) if activation == SOFTMAX else counted
    else:
        target = target.long().unsqueeze(1)
        counted = target != min(int(ignore_index), 2**63 - 1)
    if kept is not None:
        counted = counted & kept.expand(input.shape[:1] + input.shape[2:]).unsqueeze(1)
    if not is_dense:
        check_classes(torch.where(counted, target, 0), input.shape[1], IndexError)
        target = target == _along_classes(torch.arange(input.shape[1], device=input.device), input)
    return torch.where(counted, target.to(input.dtype), 0.0), counted


def _along_classes(vector: Tensor, input: Tensor) -> Tensor:
    return with_last_axes(vector, input.dim() - 2)


def _lesser(p: Tensor, y: Tensor) -> Tensor:
    """At a tie, its derivatives are y."""
    at_a_tie = y.detach() * (1 + (p - p.detach()) + (y - y.detach()))
    return torch.where(p == y, at_a_tie, torch.minimum(p, y))


def sums(inputs: Sequence[Tensor], kept: Tensor | None, *options: float, surprise: bool) -> Tensor:
    """I, P and Y. With `surprise`, also the cross-entropy's sum and count, at class 0."""
    input, target, *weight = inputs
    activation, ignore_index, is_product, squared, batch = options[:5]
    is_dense = target.dim() == input.dim()
    y, counted = _shares(input, target, kept, activation, ignore_index)
    if activation != SOFTMAX and not surprise and options[5:6] == (0,):  # without the background
        counted = counted & _along_classes(torch.arange(input.shape[1], device=y.device) > 0, y)
    x = torch.where(counted, input, 0.0)
    p = x.softmax(1) if activation == SOFTMAX else x.sigmoid() if activation == SIGMOID else x
    p = torch.where(counted, p, 0.0)

    def total(values: Tensor) -> Tensor:
        by_image = values.unsqueeze(-1).sum(tuple(range(2, values.dim() + 1)), dtype=x.dtype)
        return by_image.sum(0) if batch else by_image

    both = _lesser(p, y) if is_dense and not is_product else p * y
    found = [total(both), *(total(each * each if squared else each) for each in (p, y))]
    if not surprise:
        return torch.stack(found)
    factor = _along_classes(weight[0], x) if weight else x.new_ones(())
    if activation == SIGMOID:
        surprises = torch.where(counted, factor * logistic_loss(x, 1 - y, y), 0.0)
        counts = counted.expand(x.shape)
    else:
        surprises = product(factor * y, -x.log_softmax(1))
        counts = counted if is_dense else factor * y
    further = torch.stack([total(surprises).sum(-1), total(counts).sum(-1)]).unsqueeze(-1)
    return torch.cat([torch.stack(found), torch.nn.functional.pad(further, (0, x.shape[1] - 1))])


def _mean(total: Tensor, count: Tensor, divisor: Tensor | float | None = None) -> Tensor:
    denominator = count if divisor is None else divisor + torch.zeros_like(count)
    return torch.where(count == 0, 0.0, total / torch.where(count == 0, 1.0, denominator))


def from_sums(
    found: Tensor,
    weight: Tensor | None,
    code: int,
    divisor: Tensor | float | None,
    *options: float,
    hit: float,
) -> Tensor:
    """The last two options are alpha and beta, or with a cross-entropy the two factors."""
    include_background, absent, smooth, smooth_below, *last = options[5:]
    has_surprise = len(found) > 3
    alpha, beta = last if last and not has_surprise else (1.0, 1.0)
    is_absent = found[2] == 0
    included = torch.arange(found.shape[-1], device=found.device) >= 1 - include_background
    included = included.expand(is_absent.shape)
    scored = included if absent == _KEEP else included & ~is_absent
    both, predicted, actual = torch.where(scored, found[:3], 0.0)
    below = hit * both + alpha * (predicted - both) + beta * (actual - both) + smooth_below
    # An infinite slope by the intersection would make NaN of the pixels that are not in it.
    above = hit * torch.where(below.abs() < 1e-30, both.detach(), both) + smooth
    is_zero = ~scored | ((below == 0) & (above == 0))
    terms = 1 - above / torch.where(is_zero, 1.0, below)
    terms = torch.where(is_zero, 0.0, terms if weight is None else terms * weight)
    if code == NONE:
        return terms
    count = (scored if absent == _SKIP else included).sum(dtype=terms.dtype)
    loss = terms.sum() if code == SUM else _mean(terms.sum(), count, divisor)
    if not has_surprise:
        return loss
    surprise = found[3].sum() if code == SUM else _mean(found[3].sum(), found[4].sum().detach())
    return last[0] * loss + last[1] * surprise
