import math
from typing import Any

import torch
from torch import Tensor

from gpuloss.reference.common import (
    hinge,
    is_dtensor,
    largest_of,
    log_softmax,
    product,
    reject,
    scaled_for_softmax,
)
from gpuloss.reference.pointwise import bce_with_logits


def _check_classes(classes: Tensor, width: int, error: type[Exception]) -> None:
    reject((classes < 0) | (classes >= width), error, "A class index in target is out of bounds")


def _at(values: Tensor, classes: Tensor) -> Tensor:
    picked: Any = values.gather(-1, classes.unsqueeze(-1))
    if is_dtensor(picked):  # from sharded classes, it can be summed only once and in this shape
        from torch.distributed.tensor import Replicate

        whole = [Replicate() if place.is_partial() else place for place in picked.placements]
        picked = picked.redistribute(placements=whole)
    return torch.squeeze(picked, -1)


def _weights_at(weight: Tensor, classes: Tensor) -> Tensor:
    return _at(weight.expand(*classes.shape, -1), classes)


def nll(
    log_p: Tensor, classes: Tensor, weight: Tensor | None, ignore_index: float
) -> tuple[Tensor, Tensor]:
    kept = classes.long() != int(ignore_index)
    classes = torch.where(kept, classes.long(), 0)
    _check_classes(classes, log_p.shape[-1], IndexError)
    terms = -_at(log_p, classes)
    if weight is None:
        return torch.where(kept, terms, 0.0), kept
    weights = torch.where(kept, _weights_at(weight, classes), 0.0)
    return torch.where(kept, product(weights, terms), 0.0), weights


def _squashed(logits: Tensor, scale: float, softcap: float) -> tuple[Tensor, float]:
    """Two factors of the scaled and capped logits."""
    return (logits, scale) if softcap == 0 else ((logits * (scale / softcap)).tanh(), softcap)


def _log_softmax_and_z_loss(
    logits: Tensor, z_loss: float, scale: float, softcap: float
) -> tuple[Tensor, Tensor | float]:
    logits, scale = _squashed(logits, scale, softcap)
    log_p = log_softmax(scaled_for_softmax(logits, scale))
    return log_p, 0.0 if z_loss == 0 else z_loss * _logsumexp(logits, scale).square()


def _logsumexp(logits: Tensor, scale: float) -> Tensor:
    """torch's takes its gradient from the rounded result, which is coarse for huge logits."""
    largest = largest_of(logits)
    return largest.squeeze(-1) * scale + ((logits - largest) * scale).logsumexp(-1)


def cross_entropy(
    logits: Tensor,
    classes: Tensor,
    weight: Tensor | None,
    ignore_index: float,
    smoothing: float,
    *options: float,
) -> tuple[Tensor, Tensor]:
    kept = classes.long() != int(ignore_index)
    log_p, rest = _log_softmax_and_z_loss(torch.where(kept.unsqueeze(-1), logits, 0.0), *options)
    terms, counts = nll(log_p, classes, weight, ignore_index)
    if smoothing != 0:
        shares = -log_p if weight is None else product(weight, -log_p)
        rest = rest + (shares * (smoothing / logits.shape[-1])).sum(-1)
    if smoothing < 1:
        rest = rest + (1 - smoothing) * terms
    return torch.where(kept, rest, 0.0), counts


def soft_cross_entropy(
    logits: Tensor, target: Tensor, weight: Tensor | None, smoothing: float, *options: float
) -> Tensor:
    if smoothing != 0:
        target = target * (1 - smoothing) + smoothing / max(logits.shape[-1], 1)
    log_p, z_term = _log_softmax_and_z_loss(logits, *options)
    return product(target if weight is None else product(target, weight), -log_p).sum(-1) + z_term


def token_stats(logits: Tensor, classes: Tensor, ignore_index: float, scale: float) -> Tensor:
    kept = classes.long() != int(ignore_index)
    logits = torch.where(kept.unsqueeze(-1), logits, 0.0)
    log_p = log_softmax(scaled_for_softmax(logits, scale))
    p = log_p.exp()
    stats = (
        -nll(log_p, classes, None, ignore_index)[0],
        -(p * torch.where(p == 0, 0.0, log_p)).sum(-1),
        _logsumexp(logits, scale),
        logits.argmax(-1).to(logits.dtype),
    )
    return torch.where(kept, torch.stack(stats), 0.0)


def shard_sums(
    logits: Tensor, masses: Tensor, classes: Tensor, ignore_index: float, *options: float
) -> Tensor:
    kept = classes != int(ignore_index)
    logits, unit = _squashed(torch.where(kept.unsqueeze(-1), logits, 0.0), *options[-2:])
    masses = torch.where(kept.unsqueeze(-1), masses, 0.0)
    peak = largest_of(logits).clamp_min(torch.finfo(logits.dtype).min)
    gaps = (peak - logits) * unit
    exp_sum = (-gaps).exp().sum(-1)
    empty = exp_sum == 0  # unlike a whole row, a shard may hold nothing but -inf
    sums = (
        _at(gaps, torch.where(kept, classes, 0)),
        torch.where(empty, -math.inf, torch.where(empty, 1.0, exp_sum).log()),
        product(masses, gaps).sum(-1),
        masses.expand_as(gaps).sum(-1),
        peak.squeeze(-1),
    )
    return torch.where(kept, torch.stack(sums), 0.0)


def multilabel_soft_margin(
    logits: Tensor, target: Tensor, weight: Tensor | None, factor: float
) -> Tensor:
    terms = bce_with_logits(logits, target)
    return factor * (terms if weight is None else terms * weight).mean(-1)


def multi_margin(
    scores: Tensor, classes: Tensor, weight: Tensor | None, p: float, margin: float
) -> Tensor:
    _check_classes(classes, scores.shape[-1], RuntimeError)
    own = torch.arange(scores.shape[-1], device=scores.device) == classes.unsqueeze(-1)
    shortfall = margin - _at(scores, classes).unsqueeze(-1) + scores
    hinges = torch.where(own, 0.0, shortfall).relu()
    terms = (hinges.square() if p == 2 else hinges).mean(-1)
    return terms if weight is None else terms * _weights_at(weight, classes)


def multilabel_margin(scores: Tensor, lists: Tensor) -> Tensor:
    """Counts each score's active pairs by sorting, since all pairs would take C^2 numbers a row."""
    width = scores.shape[-1]
    in_list = (lists < 0).cumsum(-1) == 0
    classes = torch.where(in_list, lists, 0)
    _check_classes(classes, width, RuntimeError)
    listed = torch.zeros_like(classes).scatter_add(-1, classes, in_list.long()) > 0
    others = torch.where(listed, -math.inf, scores).contiguous()
    floors = torch.where(in_list, scores.gather(-1, classes) - 1, math.inf).contiguous()
    below = torch.searchsorted(floors.detach().sort().values, others.detach())
    above = width - torch.searchsorted(others.detach().sort().values, floors.detach(), right=True)

    center = scores.detach().nan_to_num(0, 0, 0).mean(-1, keepdim=True)  # limits cancellation
    gained = product(below.to(scores.dtype) / width, others - center)
    lost = product(above.to(scores.dtype) / width, floors - center)
    has_pair = in_list[..., 0] & ~listed.all(-1)
    return torch.where(has_pair, (gained - lost).sum(-1), 0.0)


def cosine_embedding(first: Tensor, second: Tensor, label: Tensor, margin: float) -> Tensor:
    eps = 9.999999960041972e-13  # torch's, a float32
    squares = (first.square().sum(-1) + eps) * (second.square().sum(-1) + eps)
    cosine = (first * second).sum(-1) / squares.sqrt()
    push = torch.where(label == -1, hinge(cosine - margin), 0.0)
    terms = torch.where(label == 1, 1 - cosine, push)
    return torch.where(cosine.isnan() | label.isnan(), math.nan, terms)


def triplet_hinge(near: Tensor, far: Tensor, swapped: Tensor | None, margin: float) -> Tensor:
    return hinge(margin + (near - (far if swapped is None else torch.minimum(far, swapped))))


def triplet_margin(
    anchor: Tensor,
    positive: Tensor,
    negative: Tensor,
    margin: float,
    p: float,
    eps: float,
    swap: float,
) -> Tensor:
    def distance(first: Tensor, second: Tensor) -> Tensor:
        norm: Tensor = torch.linalg.vector_norm(first - second + eps, p, -1)
        return norm

    swapped = distance(positive, negative) if swap else None
    return triplet_hinge(distance(anchor, positive), distance(anchor, negative), swapped, margin)
