"""Each loss's random inputs, and its value by gpuloss, in torch ops and by peers."""

import importlib.util
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from gpuloss import functional as G

Function = Callable[..., Tensor]
Shape = tuple[int, ...]
Maker = Callable[[Shape], Tensor]


@dataclass(frozen=True)
class Loss:
    fused: Function
    plain: Function  # takes `reduction`
    makers: tuple[Maker, ...]
    trained: tuple[int, ...] = (0,)  # the inputs that get a gradient
    unread: tuple[int, ...] = ()  # the inputs of which it needs only a few elements per row
    peers: dict[str, Function] = field(default_factory=dict)


def _normal(shape: Shape) -> Tensor:
    return torch.randn(shape, device="cuda")


def _positive(shape: Shape) -> Tensor:
    return _normal(shape).abs() + 0.1


def _signs(shape: Shape) -> Tensor:
    return _normal(shape).sign()


def _row_signs(shape: Shape) -> Tensor:
    return _signs(shape[:1])


def _counts(shape: Shape) -> Tensor:
    return torch.poisson(_normal(shape).abs() * 3)


def _probabilities(shape: Shape) -> Tensor:
    return _normal(shape).sigmoid()


def _distributions(shape: Shape) -> Tensor:
    return _normal(shape).softmax(1)


def _log_distributions(shape: Shape) -> Tensor:
    return _normal(shape).log_softmax(1)


def _classes(shape: Shape) -> Tensor:
    return torch.randint(shape[1], (shape[0], *shape[2:]), device="cuda")


def _class_weights(shape: Shape) -> Tensor:
    return _positive(shape[1:2])


def _four_classes(shape: Shape) -> Tensor:
    lists = torch.randint(shape[1], shape, device="cuda")
    lists[:, 4:] = -1
    return lists


def _labels(shape: Shape) -> Tensor:
    seeded = torch.Generator("cuda").manual_seed(1)
    return torch.randint(shape[0] // 8, shape[:1], device="cuda", generator=seeded)


def _clusters(shape: Shape) -> Tensor:
    return _normal(shape) + 0.5 * _normal((shape[0] // 8, shape[1]))[_labels(shape)]


def _chi_square(p: Tensor, q: Tensor, reduction: str = "mean") -> Tensor:
    p, q = p.softmax(-1), q.softmax(-1)
    terms = ((p - q) ** 2 / (q + 1e-8)).sum(-1)
    return terms.mean() if reduction == "mean" else terms


def _fast_ap(embeddings: Tensor, labels: Tensor, bins: int = 10) -> Tensor:
    unit = F.normalize(embeddings, dim=1)
    other = ~torch.eye(len(labels), dtype=torch.bool, device=labels.device)
    same = (labels[:, None] == labels) & other
    position = (2 - 2 * unit @ unit.T) * (bins / 4)
    knots = torch.arange(bins + 1, device=labels.device)[:, None, None]
    weights = (1 - (position - knots).abs()).relu()
    positives, seen = (weights * same).sum(2), (weights * other).sum(2).cumsum(0)
    area = (positives * positives.cumsum(0) / torch.where(seen > 0, seen, 1.0)).sum(0)
    count = same.sum(1)
    return torch.where(count > 0, 1 - area / count.clamp_min(1), 0.0).sum() / (count > 0).sum()


def _fast_ap_peers() -> dict[str, Function]:
    if importlib.util.find_spec("pytorch_metric_learning") is None:
        return {}
    from pytorch_metric_learning.losses import FastAPLoss

    return {"pytorch-metric-learning": FastAPLoss(10)}


def _drop_in(
    name: str,
    *makers: Maker,
    trained: tuple[int, ...] = (0,),
    unread: tuple[int, ...] = (),
    **options: object,
) -> Loss:
    fused, plain = (partial(getattr(space, name), **options) for space in (G, F))
    return Loss(fused, plain, makers, trained, unread)


def _weight_third(function: Function) -> Function:
    return lambda input, target, weight: function(input, target, weight=weight)


_TWO, _THREE = (_normal,) * 2, (_normal,) * 3

LOSSES = {
    "value": Loss(G.value_loss, F.mse_loss, _TWO),
    "Poisson": _drop_in("poisson_nll_loss", _normal, _counts),
    "hinge": _drop_in("hinge_embedding_loss", _positive, _signs),
    "chi-square": Loss(G.chi_square_divergence, _chi_square, _TWO),
    "L1": _drop_in("l1_loss", *_TWO),
    "MSE": _drop_in("mse_loss", *_TWO),
    "weighted MSE": Loss(_weight_third(G.mse_loss), _weight_third(F.mse_loss), (*_TWO, _positive)),
    "smooth L1": _drop_in("smooth_l1_loss", *_TWO),
    "Huber": _drop_in("huber_loss", *_TWO),
    "Gaussian": _drop_in("gaussian_nll_loss", *_TWO, _positive, trained=(0, 2)),
    "BCE": _drop_in("binary_cross_entropy", _probabilities, _probabilities),
    "BCE with logits": _drop_in("binary_cross_entropy_with_logits", _normal, _probabilities),
    "soft margin": _drop_in("soft_margin_loss", _normal, _signs),
    "KL": _drop_in("kl_div", _log_distributions, _distributions, reduction="batchmean"),
    "margin ranking": _drop_in("margin_ranking_loss", *_TWO, _signs, trained=(0, 1)),
    "multilabel soft margin": _drop_in("multilabel_soft_margin_loss", _normal, _probabilities),
    "NLL": _drop_in("nll_loss", _log_distributions, _classes, unread=(0,)),
    "cross-entropy": _drop_in("cross_entropy", _normal, _classes),
    "smoothed cross-entropy": _drop_in("cross_entropy", _normal, _classes, label_smoothing=0.1),
    "weighted, smoothed cross-entropy": _drop_in(
        "cross_entropy", _normal, _classes, _class_weights, label_smoothing=0.1
    ),
    "soft cross-entropy": _drop_in("cross_entropy", _normal, _distributions),
    "multi-margin": _drop_in("multi_margin_loss", _normal, _classes),
    "multilabel margin": _drop_in("multilabel_margin_loss", _normal, _four_classes, unread=(1,)),
    "cosine": _drop_in("cosine_embedding_loss", *_TWO, _row_signs, trained=(0, 1)),
    "triplet": _drop_in("triplet_margin_loss", *_THREE, trained=(0, 1, 2)),
    "triplet, p=1": _drop_in("triplet_margin_loss", *_THREE, trained=(0, 1, 2), p=1),
    "triplet, p=3": _drop_in("triplet_margin_loss", *_THREE, trained=(0, 1, 2), p=3),
    "triplet with distance": _drop_in(
        "triplet_margin_with_distance_loss", *_THREE, trained=(0, 1, 2)
    ),
    "FastAP": Loss(G.fast_ap_loss, _fast_ap, (_clusters, _labels), peers=_fast_ap_peers()),
}
