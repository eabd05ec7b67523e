"""The losses on all pairs. Each takes the inputs in any order that gpuloss.h allows, and the mask.
It returns the terms, and what each counts in a mean if that is not 1."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from gpuloss import _dtypes
from gpuloss.reference.common import largest_of, reject

_SHORTEST_ROW = 1e-12  # as in F.normalize

_Terms = tuple[Tensor, Tensor | None]


def _with_axes(inputs: Sequence[Tensor], axes: int) -> list[Tensor]:
    return [tensor for tensor in inputs if tensor.dim() == axes]


def _sides(inputs: Sequence[Tensor], kept: Tensor | None) -> list[Tensor]:
    """A masked anchor that nothing else ranks becomes zero, lest a NaN in it spread."""
    left, *right = _with_axes(inputs, 2)
    if right and kept is not None:
        left = torch.where(kept.unsqueeze(-1), left, 0.0)
    return [left, *right]


def _dot_products(left: Tensor, right: Tensor) -> Tensor:
    if not _dtypes.autocast_is_on(left.device.type):
        return left @ right.T
    with torch.autocast(left.device.type, enabled=False):
        return left @ right.T


def _logits(left: Tensor, right: Tensor, inputs: Sequence[Tensor], scale: float) -> Tensor:
    numbers = _with_axes(inputs, 0)
    return _dot_products(left, right) * (numbers[0] * scale if numbers else scale)


def _normalized(embeddings: Tensor) -> Tensor:
    """A zero row stays at the origin and gets no gradient."""
    squares = embeddings.square().sum(1, keepdim=True)
    unit = embeddings * squares.clamp_min(_SHORTEST_ROW**2).rsqrt()
    return torch.where((embeddings == 0).all(1, keepdim=True), 0.0, unit)


def _diagonal(scores: Tensor) -> Tensor:
    rows, columns = (torch.arange(size, device=scores.device) for size in scores.shape)
    return rows[:, None] == columns


def comparable(labels: Tensor, others: Tensor) -> tuple[Tensor, Tensor]:
    """As in the core, labels are compared as integers if all are, and otherwise as float64."""
    floating = labels.is_floating_point() or others.is_floating_point()
    dtype = torch.float64 if floating else torch.int64
    return labels.to(dtype), others.to(dtype)


def _relations(inputs: Sequence[Tensor], own: float) -> tuple[Tensor, Tensor]:
    """Which are pairs, and which of those are positives."""
    vectors = _with_axes(inputs, 1)
    labels, others = vectors[0], vectors[-1]
    if labels.dtype != others.dtype:
        labels, others = comparable(labels, others)
    same = labels[:, None] == others
    paired = ~_diagonal(same) if own or len(vectors) == 1 else torch.ones_like(same)
    return paired, same & paired


def _logsumexp_of(logits: Tensor, chosen: Tensor) -> tuple[Tensor, Tensor]:
    """As a constant peak and the rest, which is 0 for a row with nothing chosen."""
    logits = torch.where(chosen, logits, -torch.inf)
    any_chosen = chosen.any(1, keepdim=True)
    peak = torch.where(any_chosen, largest_of(logits), 0.0)
    return peak, torch.where(any_chosen, (logits - peak).exp().sum(1, keepdim=True), 1.0).log()


def _counting_nan(terms: Tensor, counts: Tensor, logits: Tensor) -> _Terms:
    """An anchor that meets a NaN counts, also if it has no positive."""
    poisoned = logits.isnan().any(1)
    counts = torch.where(poisoned, counts.clamp_min(1), counts)
    return terms * torch.where(poisoned, torch.nan, 1.0), counts


def fast_ap(
    inputs: Sequence[Tensor], kept: Tensor | None, num_bins: float, centers: float, own: float
) -> _Terms:
    """Uses the cells of csrc/losses/fast_ap.h."""
    units = [_normalized(side) for side in _sides(inputs, kept)]
    lengths = [unit.square().sum(1) for unit in units]
    distances = lengths[0][:, None] + lengths[-1] - 2 * _dot_products(units[0], units[-1])
    bins, first = int(num_bins), int(centers)
    position = distances.clamp(0, 4) * (bins / 4) + first / 2
    cell = position.detach().nan_to_num().floor().clamp_max(bins - 1 + first)
    upper = position - cell
    paired, positive = _relations(inputs, own)

    entry = 2 * cell.long() + positive
    table = position.new_zeros(position.shape[0], 2 * (bins + 2))
    table = table.scatter_add(1, entry, (1 - upper) * paired)
    table = table.scatter_add(1, entry + 2, upper * paired)
    negatives, positives = table.unflatten(1, (bins + 2, 2))[:, first : bins + 1].unbind(2)

    eps = 1e-10 if centers else 0.0
    seen = (negatives + positives).cumsum(1) + eps
    area = (positives * positives.cumsum(1) / torch.where(seen == 0, 1.0, seen)).sum(1)
    mass = positives.sum(1) + eps
    counted = (mass != 0) | area.isnan()
    terms = torch.where(counted, 1 - area / torch.where(counted, mass, 1.0), 0.0)
    return terms, None if centers else counted


def _cosine_logits(inputs: Sequence[Tensor], kept: Tensor | None, scale: float) -> Tensor:
    units = [_normalized(side) for side in _sides(inputs, kept)]
    return _logits(units[0], units[-1], inputs, scale)


def supcon(inputs: Sequence[Tensor], kept: Tensor | None, scale: float, own: float) -> _Terms:
    logits = _cosine_logits(inputs, kept, scale)
    paired, positive = _relations(inputs, own)
    peak, rest = _logsumexp_of(logits, paired)
    shares = torch.where(positive, (peak - logits) + rest, 0.0).sum(1)
    counted = positive.any(1) & (paired & ~positive).any(1)
    terms = torch.where(counted, shares / positive.sum(1).clamp_min(1), 0.0)
    return _counting_nan(terms, counted.long(), logits)


def nt_xent(inputs: Sequence[Tensor], kept: Tensor | None, scale: float, own: float) -> _Terms:
    logits = _cosine_logits(inputs, kept, scale)
    paired, positive = _relations(inputs, own)
    negative = paired & ~positive
    peak, rest = _logsumexp_of(logits, negative)
    shares = -F.logsigmoid((logits - peak) - rest)
    terms = torch.where(positive & negative.any(1, keepdim=True), shares, 0.0).sum(1)
    return _counting_nan(terms, positive.sum(1), logits)


def info_nce(
    inputs: Sequence[Tensor], kept: Tensor | None, scale: float, symmetric: float
) -> _Terms:
    queries, keys = _sides(inputs, None if symmetric else kept)
    logits = _logits(queries, keys, inputs, scale)
    targets = _with_axes(inputs, 1)
    if not targets:
        terms = -logits.log_softmax(1).diagonal()
        return (terms - logits.log_softmax(0).diagonal()) / 2 if symmetric else terms, None
    target = targets[0].long() if kept is None else torch.where(kept, targets[0].long(), 0)
    outside = (target < 0) | (target >= keys.shape[0])
    reject(outside, IndexError, "An index in target is out of bounds for the keys")
    return -logits.log_softmax(1).gather(1, target[:, None]).squeeze(1), None


def siglip(inputs: Sequence[Tensor], kept: Tensor | None, scale: float, bias: float) -> _Terms:
    queries, keys = _sides(inputs, kept)
    numbers = _with_axes(inputs, 0)
    logits = _logits(queries, keys, inputs, scale) + (numbers[1] + bias if numbers[1:] else bias)
    return -F.logsigmoid(torch.where(_diagonal(logits), logits, -logits)).sum(1), None
