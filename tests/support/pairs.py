"""The losses on all pairs, written out: oracles that share no code with gpuloss's references."""

import math

import torch
import torch.nn.functional as F


def related(embeddings, labels, ref_emb=None, ref_labels=None):
    """The unit rows of both sides, and the positive and the negative pairs."""
    same = labels[:, None] == (labels if ref_emb is None else ref_labels)
    paired = torch.ones_like(same)
    if ref_emb is None:
        ref_emb = embeddings
        paired.fill_diagonal_(False)
    units = (F.normalize(side, dim=1, eps=1e-12) for side in (embeddings, ref_emb))
    return *units, same & paired, ~same & paired


def positive_pairs(*inputs):
    return related(*inputs[:4] if len(inputs) > 3 else inputs[:2])[2].sum(1)


def every_anchor(embeddings, labels, *_):
    return torch.ones_like(labels, dtype=torch.bool)


def has_positive(*inputs):
    return positive_pairs(*inputs) > 0


def has_both(*inputs):
    *_, positive, negative = related(*inputs[:4] if len(inputs) > 3 else inputs[:2])
    return positive.any(1) & negative.any(1)


def fast_ap(embeddings, labels, num_bins=10, binning="edges", **gallery):
    unit, others, same, different = related(embeddings, labels, **gallery)
    distance = unit.square().sum(1)[:, None] + others.square().sum(1) - 2 * unit @ others.T
    width = 4 / num_bins
    centers = [(k + 0.5) * width for k in range(num_bins)]
    area = positives = seen = 0
    for center in centers if binning == "centers" else [k * width for k in range(num_bins + 1)]:
        weight = (1 - (distance - center).abs() / width).relu()
        here = (weight * same).sum(1)
        positives, seen = positives + here, seen + (weight * (same | different)).sum(1)
        guarded = seen + 1e-10 if binning == "centers" else torch.where(seen > 0, seen, 1)
        area = area + here * positives / guarded
    if binning == "centers":
        return 1 - area / (positives + 1e-10)
    return torch.where(same.any(1), 1 - area / same.sum(1).clamp_min(1), 0)


def supcon(embeddings, labels, temperature=0.1, **gallery):
    unit, others, positive, negative = related(embeddings, labels, **gallery)
    logits = (unit @ others.T / temperature).masked_fill(~(positive | negative), -1e4)
    terms = -(logits.log_softmax(1) * positive).sum(1) / positive.sum(1).clamp_min(1)
    return terms * negative.any(1)


def nt_xent(embeddings, labels, temperature=0.07, **gallery):
    unit, others, positive, negative = related(embeddings, labels, **gallery)
    logits = unit @ others.T / temperature
    rivals = logits.masked_fill(~negative, -1e4).logsumexp(1, keepdim=True)
    return (F.softplus(rivals - logits, threshold=50) * positive).sum(1)


def info_nce(queries, keys, target=None, scale=20.0, symmetric=False):
    logits = scale * queries @ keys.T
    own = torch.arange(len(queries), device=queries.device)
    target = own if target is None else target.long()
    terms = F.cross_entropy(logits, target, reduction="none")
    if not symmetric:
        return terms
    return (terms + F.cross_entropy(logits.T[target], own, reduction="none")) / 2


def siglip(queries, keys, scale, bias):
    logits = scale * queries @ keys.T + bias
    signs = 2 * torch.eye(*logits.shape, device=logits.device, dtype=logits.dtype) - 1
    return -F.logsigmoid(signs * logits).sum(1)


def multi_similarity(embeddings, labels, alpha=2.0, beta=50.0, base=0.5, epsilon=None, **gallery):
    unit, others, positive, negative = related(embeddings, labels, **gallery)
    cosines = unit @ others.T
    if epsilon is not None:
        nearest = cosines.masked_fill(~negative, -1e4).amax(1, keepdim=True)
        farthest = cosines.masked_fill(~positive, 1e4).amin(1, keepdim=True)
        positive, negative = (
            positive & (cosines - epsilon < nearest),
            negative & (cosines + epsilon > farthest),
        )

    def share(sharpness, chosen):
        exponents = (sharpness * (cosines - base)).masked_fill(~chosen, -1e4)
        return F.softplus(exponents.logsumexp(1), threshold=50) / abs(sharpness)

    return share(-alpha, positive) + share(beta, negative)


def batch_hard(embeddings, labels, margin=0.05, normalize=True, soft=False, **gallery):
    unit, others, positive, negative = related(embeddings, labels, **gallery)
    if not normalize:
        unit, others = embeddings, gallery.get("ref_emb", embeddings)
    if len(others) == 0:
        return unit.sum(1) * 0
    squares = others.square().sum(1) - 2 * unit @ others.T
    farthest = others[squares.masked_fill(~positive, -torch.inf).argmax(1)]
    nearest = others[squares.masked_fill(~negative, torch.inf).argmin(1)]
    excess = (unit - farthest).norm(dim=1) - (unit - nearest).norm(dim=1) + margin
    return (F.softplus(excess, threshold=50) if soft else excess.relu()) * (
        positive.any(1) & negative.any(1)
    )


def _with_margin(embeddings, weight, labels, scale, change):
    cosines = F.normalize(embeddings, dim=1) @ F.normalize(weight, dim=1).T
    own = labels.long()[:, None]
    logits = scale * cosines.scatter(1, own, change(cosines.gather(1, own)))
    return F.cross_entropy(logits, labels.long(), reduction="none")


def arcface(embeddings, weight, labels, margin=0.5, scale=64.0):
    def turned(cosine):
        angle = cosine.acos()
        return torch.where(
            angle > math.pi - margin, cosine - margin * math.sin(margin), (angle + margin).cos()
        )

    return _with_margin(embeddings, weight, labels, scale, turned)


def cosface(embeddings, weight, labels, margin=0.35, scale=64.0):
    return _with_margin(embeddings, weight, labels, scale, lambda cosine: cosine - margin)
