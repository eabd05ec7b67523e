"""What is timed: each workload's inputs, and its loss by gpuloss, in torch ops and by peers."""

import importlib.util
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor

from gpuloss import functional as G

Function = Callable[..., Tensor]


@dataclass(frozen=True)
class Loss:
    fused: Function
    plain: Function  # takes `reduction`
    make: Callable[[int, int], list[Tensor]]
    peers: dict[str, Function] = field(default_factory=dict)


def _normal(rows: int, columns: int) -> Tensor:
    return torch.randn(rows, columns, device="cuda")


def _two_normals(rows: int, columns: int) -> list[Tensor]:
    return [_normal(rows, columns), _normal(rows, columns)]


def _distances_and_signs(rows: int, columns: int) -> list[Tensor]:
    return [_normal(rows, columns).abs(), _normal(rows, columns).sign()]


def _log_rates_and_counts(rows: int, columns: int) -> list[Tensor]:
    return [_normal(rows, columns), torch.poisson(_normal(rows, columns).abs() * 3)]


def _embeddings_and_labels(rows: int, columns: int) -> list[Tensor]:
    labels = torch.randint(rows // 8, (rows,), device="cuda")
    return [_normal(rows, columns) + 0.5 * _normal(rows // 8, columns)[labels], labels]


def _value(values: Tensor, returns: Tensor, reduction: str = "mean") -> Tensor:
    return F.mse_loss(values, returns.expand_as(values), reduction=reduction)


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


LOSSES = {
    "value": Loss(G.value_loss, _value, _two_normals),
    "Poisson": Loss(G.poisson_nll_loss, F.poisson_nll_loss, _log_rates_and_counts),
    "hinge": Loss(G.hinge_embedding_loss, F.hinge_embedding_loss, _distances_and_signs),
    "chi-square": Loss(G.chi_square_divergence, _chi_square, _two_normals),
    "FastAP": Loss(G.fast_ap_loss, _fast_ap, _embeddings_and_labels, _fast_ap_peers()),
}


@dataclass(frozen=True)
class Workload:
    group: str  # what bounds it: "small" the host, "large" the memory, "products" the tensor cores
    loss: str
    rows: int
    columns: int
    dtype: torch.dtype = torch.float32
    variant: str = ""  # "mask", or "broadcast" for a second input of one row

    @property
    def name(self) -> str:
        dtype = str(self.dtype).removeprefix("torch.")
        return f"{self.loss} {self.rows}x{self.columns} {dtype} {self.variant}".strip()

    def inputs(self) -> list[Tensor]:
        torch.manual_seed(0)
        made = LOSSES[self.loss].make(self.rows, self.columns)
        first, second = (x.to(self.dtype) if x.is_floating_point() else x for x in made)
        if self.variant == "mask":
            return [first, second, torch.rand(first.shape, device="cuda") < 0.9]
        return [first, second[0].clone() if self.variant == "broadcast" else second]

    def functions(self) -> tuple[Function, Function]:
        """gpuloss's and the plain one, each over `inputs()`."""
        loss = LOSSES[self.loss]
        if self.variant != "mask":
            return loss.fused, loss.plain

        def fused(first: Tensor, second: Tensor, mask: Tensor) -> Tensor:
            return loss.fused(first, second, mask=mask)

        def plain(first: Tensor, second: Tensor, mask: Tensor) -> Tensor:
            terms = loss.plain(first, second, reduction="none")
            return torch.where(mask, terms, 0.0).sum() / mask.sum()

        return fused, plain


_MEMORY_BOUND = ("value", "Poisson", "hinge", "chi-square")

WORKLOADS = [
    *(Workload("small", loss, 4096, 512) for loss in _MEMORY_BOUND),
    *(Workload("large", loss, 16384, 16384) for loss in _MEMORY_BOUND),
    *(Workload("large", loss, 16384, 16384, torch.bfloat16) for loss in _MEMORY_BOUND),
    Workload("large", "Poisson", 16384, 16384, variant="broadcast"),
    Workload("large", "Poisson", 16384, 16384, variant="mask"),
    Workload("large", "chi-square", 65536, 4096),
    Workload("large", "chi-square", 4096, 50257),
    Workload("products", "FastAP", 256, 128),
    Workload("products", "FastAP", 4096, 512),
    Workload("products", "FastAP", 16384, 512),
]
