"""The losses on all pairs in plain torch ops, with their logits widened to float32."""

import torch
import torch.nn.functional as F
from torch import Tensor


def _diagonal(rows: Tensor) -> Tensor:
    return torch.eye(len(rows), dtype=torch.bool, device=rows.device)


def _others_and_positives(labels: Tensor) -> tuple[Tensor, Tensor]:
    other = ~_diagonal(labels)
    return other, (labels[:, None] == labels) & other


def _cosines(embeddings: Tensor) -> Tensor:
    unit = F.normalize(embeddings, dim=1)
    return (unit @ unit.T).float()


def fast_ap(embeddings: Tensor, labels: Tensor, bins: int = 10) -> Tensor:
    unit = F.normalize(embeddings, dim=1)
    other, same = _others_and_positives(labels)
    position = (2 - 2 * unit @ unit.T) * (bins / 4)
    knots = torch.arange(bins + 1, device=labels.device)[:, None, None]
    weights = (1 - (position - knots).abs()).relu()
    positives, seen = (weights * same).sum(2), (weights * other).sum(2).cumsum(0)
    area = (positives * positives.cumsum(0) / torch.where(seen > 0, seen, 1.0)).sum(0)
    count = same.sum(1)
    return torch.where(count > 0, 1 - area / count.clamp_min(1), 0.0).sum() / (count > 0).sum()


def supcon(embeddings: Tensor, labels: Tensor) -> Tensor:
    other, same = _others_and_positives(labels)
    log_p = torch.where(other, _cosines(embeddings) / 0.1, -torch.inf).log_softmax(1)
    count = same.sum(1)
    return -(torch.where(same, log_p, 0.0).sum(1) / count.clamp_min(1)).sum() / (count > 0).sum()


def nt_xent(embeddings: Tensor, labels: Tensor) -> Tensor:
    other, same = _others_and_positives(labels)
    logits = _cosines(embeddings) / 0.07
    rivals = torch.where(other & ~same, logits, -torch.inf).logsumexp(1, keepdim=True)
    return torch.where(same, F.softplus(rivals - logits), 0.0).sum() / same.sum()


def clip(queries: Tensor, keys: Tensor, scale: Tensor) -> Tensor:
    logits, own = (scale * queries @ keys.T).float(), torch.arange(len(keys), device=keys.device)
    return (F.cross_entropy(logits, own) + F.cross_entropy(logits.T, own)) / 2


def siglip(queries: Tensor, keys: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    logits = (scale * queries @ keys.T).float() + bias.float()
    return -F.logsigmoid(torch.where(_diagonal(keys), logits, -logits)).sum() / len(queries)


def info_nce(queries: Tensor, keys: Tensor) -> Tensor:
    own = torch.arange(len(keys), device=keys.device)
    return F.cross_entropy((20 * queries @ keys.T).float(), own)


def multi_similarity(embeddings: Tensor, labels: Tensor) -> Tensor:
    other, same = _others_and_positives(labels)
    excess = _cosines(embeddings) - 0.5
    pulls = torch.where(same, (-2 * excess).exp(), 0.0).sum(1).log1p() / 2
    return (pulls + torch.where(other & ~same, (50 * excess).exp(), 0.0).sum(1).log1p() / 50).mean()


def batch_hard(embeddings: Tensor, labels: Tensor) -> Tensor:
    other, same = _others_and_positives(labels)
    unit, cosines = F.normalize(embeddings, dim=1), _cosines(embeddings.detach())
    farthest = unit[torch.where(same, cosines, 2.0).argmin(1)]
    nearest = unit[torch.where(other & ~same, cosines, -2.0).argmax(1)]
    terms = ((unit - farthest).norm(dim=1) - (unit - nearest).norm(dim=1) + 0.05).relu()
    counted: Tensor = same.any(1)
    return torch.where(counted, terms, 0.0).sum() / counted.sum()


def arcface(embeddings: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    with torch.autocast("cuda", torch.bfloat16):
        cosines = F.linear(F.normalize(embeddings), F.normalize(weight)).float()
    turned = (cosines.gather(1, labels[:, None]).acos() + 0.5).cos()
    is_own = labels[:, None] == torch.arange(len(weight), device=labels.device)
    return F.cross_entropy(64 * torch.where(is_own, turned, cosines), labels)
