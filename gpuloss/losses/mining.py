"""Mining: losses on labelled embeddings that look for each anchor's hardest pairs."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from gpuloss._runtime import checks, pairs
from gpuloss._runtime.formulas import softplus, widened
from gpuloss._runtime.keywords import PairKeywords, Settings, Unpack
from gpuloss._runtime.pairs import Reduction
from gpuloss._runtime.public import public
from gpuloss.losses import _labelled as labelled

__all__ = [
    "BatchHardTripletLoss",
    "MultiSimilarityLoss",
    "batch_hard_triplet_loss",
    "multi_similarity_loss",
]


def _among(hardness: Tensor, chosen: Tensor) -> Tensor:
    """With a first column that stands for none."""
    return pad(torch.where(chosen, hardness, -torch.inf), (1, 0), value=-torch.inf)


def _log_of_one_plus(exponents: Tensor) -> Tensor:
    """log(1 + sum(exp(exponents))), which keeps the digits of a small sum."""
    peak = exponents.detach().amax(1).clamp_min(0)
    total = (exponents - peak[:, None]).exp().sum(1)
    return peak + (total + (-peak).expm1()).log1p()


def _multi_similarity_terms(
    inputs: Sequence[Tensor], kept: Tensor | None, *parameters: float
) -> pairs.Terms:
    alpha, beta, base, epsilon, mines, own = parameters
    cosines = labelled.cosine_logits(inputs, kept, 1.0)
    paired, positive = labelled.relations(inputs, own)
    negative = paired & ~positive
    if mines:
        nearest = _among(cosines, negative).amax(1, keepdim=True)
        farthest = -_among(-cosines, positive).amax(1, keepdim=True)
        positive = positive & ~(cosines >= nearest + epsilon)
        negative = negative & ~(cosines <= farthest - epsilon)
    pulls = _log_of_one_plus(_among(alpha * (base - cosines), positive)) / alpha
    pushes = _log_of_one_plus(_among(beta * (cosines - base), negative)) / beta
    return labelled.counting_nan(pulls + pushes, torch.ones_like(pulls, dtype=torch.int64), cosines)


def _batch_hard_terms(
    inputs: Sequence[Tensor], kept: Tensor | None, *parameters: float
) -> pairs.Terms:
    margin, normalize, soft, own = parameters
    # Float32, or a product, would lose the order and the distances of rows that lie close together.
    given = pairs.sides(inputs, kept)
    sides = [labelled.normalized(x) if normalize else x for x in widened(*given)]
    anchors, others = sides[0], sides[-1]
    farness = torch.cdist(
        anchors.detach(), others.detach(), compute_mode="donot_use_mm_for_euclid_dist"
    )
    paired, positive = labelled.relations(inputs, own)
    negative, padded = paired & ~positive, pad(others, (0, 0, 1, 0))

    def distance_to(hardness: Tensor, chosen: Tensor) -> Tensor:
        partners = padded[_among(hardness, chosen).argmax(1)]
        return labelled.root((anchors - partners).square().sum(1), bool(normalize))

    excess = distance_to(farness, positive) - distance_to(-farness, negative) + margin
    terms, counted = softplus(excess) if soft else excess.relu(), positive.any(1) & negative.any(1)
    terms = torch.where(counted, terms, 0.0).to(given[0].dtype)
    return labelled.counting_nan(terms, counted.long(), farness)


MULTI_SIMILARITY = pairs.declare("multi_similarity", _multi_similarity_terms)
BATCH_HARD = pairs.declare("batch_hard_triplet", _batch_hard_terms, needs_the_core=True)


@public
def multi_similarity_loss(
    embeddings: Tensor,
    labels: Tensor,
    alpha: float = 2.0,
    beta: float = 50.0,
    base: float = 0.5,
    *,
    epsilon: float | None = None,
    ref_emb: Tensor | None = None,
    ref_labels: Tensor | None = None,
    reduction: str = "mean",
    batch_group: "torch.distributed.ProcessGroup | None" = None,
    **keywords: Unpack[PairKeywords],
) -> Tensor:
    """The multi-similarity loss (Wang et al., 2019) of `embeddings` [N, D].

    With s for a cosine minus `base`, an anchor's term is log(1 + sum(exp(-alpha s))) / alpha over
    its positives, plus log(1 + sum(exp(beta s))) / beta over its negatives. "mean" is over all
    anchors.

    With `epsilon` it mines. A positive then counts if its cosine is under the nearest negative's
    plus `epsilon`, and a negative if its cosine is over the farthest positive's minus `epsilon`.
    See `fast_ap_loss` for `labels`, the gallery, `mask` and `batch_group`.
    """
    reducing = Reduction(checks.reduction(reduction), **keywords)
    inputs = labelled.checked_inputs(embeddings, labels, ref_emb, ref_labels)
    mines = epsilon is not None
    given = {"alpha": alpha, "beta": beta, "base": base, "epsilon": epsilon if mines else 0.0}
    options = checks.parameters(MULTI_SIMILARITY, **given, mines=float(mines), own=0.0)[:-1]
    return labelled.run(MULTI_SIMILARITY, inputs, options, reducing, batch_group)


@public
def batch_hard_triplet_loss(
    embeddings: Tensor,
    labels: Tensor,
    margin: float = 0.05,
    *,
    normalize: bool = True,
    soft: bool = False,
    ref_emb: Tensor | None = None,
    ref_labels: Tensor | None = None,
    reduction: str = "mean",
    batch_group: "torch.distributed.ProcessGroup | None" = None,
    **keywords: Unpack[PairKeywords],
) -> Tensor:
    """The batch-hard triplet loss (Hermans et al., 2017) of `embeddings` [N, D].

    An anchor's term is relu(p - n + margin), or with `soft` its softplus. p is the Euclidean
    distance to its farthest positive, and n that to its nearest negative, between rows of length 1
    if `normalize`. A tie goes to the lowest index. "mean" is over the anchors that have both. See
    `fast_ap_loss` for `labels`, the gallery, `mask` and `batch_group`.
    """
    reducing = Reduction(checks.reduction(reduction), **keywords)
    inputs = labelled.checked_inputs(embeddings, labels, ref_emb, ref_labels)
    flags = {"normalize": 1.0 if normalize else 0.0, "soft": 1.0 if soft else 0.0, "own": 0.0}
    options = checks.parameters(BATCH_HARD, margin=margin, **flags)[:-1]
    return labelled.run(BATCH_HARD, inputs, options, reducing, batch_group, labelled.has_both)


class MultiSimilarityLoss(labelled.LabelledLoss):
    """The multi-similarity loss. See `gpuloss.functional.multi_similarity_loss`."""

    _function = staticmethod(multi_similarity_loss)

    def __init__(
        self,
        alpha: float = 2.0,
        beta: float = 50.0,
        base: float = 0.5,
        *,
        epsilon: float | None = None,
        batch_group: "torch.distributed.ProcessGroup | None" = None,
        **settings: Unpack[Settings],
    ) -> None:
        super().__init__(batch_group=batch_group, **settings)
        self.alpha, self.beta, self.base, self.epsilon = alpha, beta, base, epsilon

    def settings(self) -> dict[str, Any]:
        own = {"alpha": self.alpha, "beta": self.beta, "base": self.base, "epsilon": self.epsilon}
        return {**super().settings(), **own}


class BatchHardTripletLoss(labelled.LabelledLoss):
    """Each anchor's hardest triplet. See `gpuloss.functional.batch_hard_triplet_loss`."""

    _function = staticmethod(batch_hard_triplet_loss)

    def __init__(
        self,
        margin: float = 0.05,
        *,
        normalize: bool = True,
        soft: bool = False,
        batch_group: "torch.distributed.ProcessGroup | None" = None,
        **settings: Unpack[Settings],
    ) -> None:
        super().__init__(batch_group=batch_group, **settings)
        self.margin, self.normalize, self.soft = margin, normalize, soft

    def settings(self) -> dict[str, Any]:
        own = {"margin": self.margin, "normalize": self.normalize, "soft": self.soft}
        return {**super().settings(), **own}
