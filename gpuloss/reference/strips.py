import torch
from torch import Tensor

from gpuloss import _dtypes

_SHORTEST_ROW = 1e-12  # as in F.normalize


def _squared_distances(embeddings: Tensor) -> Tensor:
    """Between the normalised rows. A zero row stays at the origin and gets no gradient."""
    squares = embeddings.square().sum(1, keepdim=True)
    unit = embeddings * squares.clamp_min(_SHORTEST_ROW**2).rsqrt()
    unit = torch.where((embeddings == 0).all(1, keepdim=True), 0.0, unit)
    lengths = unit.square().sum(1)
    if _dtypes.autocast_is_on(unit.device.type):
        with torch.autocast(unit.device.type, enabled=False):
            scores = unit @ unit.T
    else:
        scores = unit @ unit.T
    return lengths[:, None] + lengths - 2 * scores


def fast_ap(
    embeddings: Tensor, labels: Tensor, num_bins: float, centers: float
) -> tuple[Tensor, Tensor | None]:
    """Uses the cells of csrc/losses/fast_ap.h."""
    rows, bins, first = embeddings.shape[0], int(num_bins), int(centers)
    position = _squared_distances(embeddings).clamp(0, 4) * (bins / 4) + first / 2
    cell = position.detach().nan_to_num().floor().clamp_max(bins - 1 + first)
    upper = position - cell
    other = ~torch.eye(rows, dtype=torch.bool, device=embeddings.device)

    entry = 2 * cell.long() + (labels[:, None] == labels)
    table = position.new_zeros(rows, 2 * (bins + 2))
    table = table.scatter_add(1, entry, (1 - upper) * other).scatter_add(
        1, entry + 2, upper * other
    )
    negatives, positives = table.unflatten(1, (bins + 2, 2))[:, first : bins + 1].unbind(2)

    eps = 1e-10 if centers else 0.0
    seen = (negatives + positives).cumsum(1) + eps
    area = (positives * positives.cumsum(1) / torch.where(seen == 0, 1.0, seen)).sum(1)
    mass = positives.sum(1) + eps
    counted = (mass != 0) | area.isnan()
    terms = torch.where(counted, 1 - area / torch.where(counted, mass, 1.0), 0.0)
    return terms, None if centers else counted
