"""One line per loss and option set. Every test that takes `case` runs on all of them.

The oracles are torch's own functions, or the documented formula written out. They share no code
with gpuloss.reference, which they also check.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

import pytest
import torch
import torch.nn.functional as F

import gpuloss
from gpuloss import functional as G


def normal(shape):
    return torch.randn(shape, dtype=torch.float64)


def positive(shape):
    return torch.rand(shape, dtype=torch.float64) * 2 + 0.05


def signs(shape):
    return torch.randint(2, shape).double() * 2 - 1


def counts(shape):
    # Off the integers, because Stirling's term starts with a step at 1.
    return torch.poisson(torch.full(shape, 2.0)).double() * 1.25


def classes(shape):
    return torch.randint(max(1, shape[0] // 3), shape[:1])


def squared_error(values, returns):
    return (values - returns).square()


def chi_square(p, q, eps=1e-8, dim=-1):
    p, q = p.softmax(dim), q.softmax(dim)
    return ((p - q).square() / (q + eps)).sum(dim)


def has_positive(_embeddings, labels):
    return (labels[:, None] == labels).sum(1) > 1


def fast_ap(embeddings, labels, num_bins=10, binning="edges"):
    unit = F.normalize(embeddings, dim=1, eps=1e-12)
    lengths = unit.square().sum(1)
    distance = lengths[:, None] + lengths - 2 * unit @ unit.T
    other = ~torch.eye(len(labels), dtype=torch.bool, device=labels.device)
    same = (labels[:, None] == labels) & other
    width = 4 / num_bins
    centers = [(k + 0.5) * width for k in range(num_bins)]
    area = positives = seen = 0
    for center in centers if binning == "centers" else [k * width for k in range(num_bins + 1)]:
        weight = (1 - (distance - center).abs() / width).relu()
        here = (weight * same).sum(1)
        positives, seen = positives + here, seen + (weight * other).sum(1)
        guarded = seen + 1e-10 if binning == "centers" else torch.where(seen > 0, seen, 1)
        area = area + here * positives / guarded
    if binning == "centers":
        return 1 - area / (positives + 1e-10)
    return torch.where(same.any(1), 1 - area / same.sum(1).clamp_min(1), 0)


def poisson(input, target, full=False, **options):
    """torch's, but for the NaN that its unused Stirling term gives a zero count's gradient."""
    large = target > 1
    stirling = F.poisson_nll_loss(
        input, torch.where(large, target, 2), full=full, reduction="none", **options
    )
    return torch.where(
        large, stirling, F.poisson_nll_loss(input, target, reduction="none", **options)
    )


def unreduced(function):
    return lambda *inputs, **options: function(*inputs, reduction="none", **options)


@dataclass(frozen=True)
class Case:
    name: str
    engine: str
    function: Callable
    module: type
    oracle: Callable  # the terms
    makers: tuple[Callable, ...]  # one per input, from a shape
    options: dict = field(default_factory=dict)
    counted: Callable | None = None  # the terms that a mean counts, if not all

    @property
    def in_torch(self):
        return hasattr(F, self.function.__name__)

    def __call__(self, *inputs, **keywords):
        return self.function(*inputs, **self.options, **keywords)

    def inputs(self, shape=(7, 12), dtype=torch.float32, device="cpu"):
        made = (make(shape) for make in self.makers)
        return [x.to(device, dtype if x.is_floating_point() else x.dtype) for x in made]

    def term_shape(self, shape=(7, 12)):
        return shape if self.engine == "pointwise" else shape[:-1]

    def expected(self, *inputs, reduction="mean", mask=None, divisor=None):
        terms = self.oracle(*inputs, **self.options)
        kept = None if self.counted is None else self.counted(*inputs)
        if mask is not None:
            mask = (mask != 0).expand(terms.shape)
            terms, kept = torch.where(mask, terms, 0), mask if kept is None else mask & kept
        if reduction != "mean":
            return terms if reduction == "none" else terms.sum()
        if divisor is not None:
            return terms.sum() / divisor
        return terms.mean() if kept is None else terms.sum() / kept.sum().clamp_min(1)


HINGE = ("pointwise", G.hinge_embedding_loss, gpuloss.HingeEmbeddingLoss)
POISSON = ("pointwise", G.poisson_nll_loss, gpuloss.PoissonNLLLoss, poisson)
FAST_AP = ("strips", G.fast_ap_loss, gpuloss.FastAPLoss, fast_ap, (normal, classes))
CHI_SQUARE = ("rowwise", G.chi_square_divergence, gpuloss.ChiSquareDivergence, chi_square)

CASES = [
    Case("value", "pointwise", G.value_loss, gpuloss.ValueLoss, squared_error, (normal, normal)),
    Case("hinge", *HINGE, unreduced(F.hinge_embedding_loss), (positive, signs), {"margin": 1.3}),
    Case("poisson", *POISSON, (normal, counts)),
    Case("poisson_full", *POISSON, (normal, counts), {"full": True}),
    Case("poisson_rate", *POISSON, (positive, counts), {"log_input": False, "eps": 1e-3}),
    Case("chi_square", *CHI_SQUARE, (normal, normal)),
    Case("fast_ap", *FAST_AP, counted=has_positive),
    Case("fast_ap_centers", *FAST_AP, {"num_bins": 7, "binning": "centers"}),
]
BY_NAME = {case.name: case for case in CASES}


def cases(*engines):
    """Parametrises `case` over the table, or over the lines of some engines."""
    chosen = [case for case in CASES if not engines or case.engine in engines]
    return pytest.mark.parametrize("case", chosen, ids=lambda case: case.name)
