"""Labelled embeddings: losses on all their pairs."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from gpuloss._runtime import checks, dtypes, pairs
from gpuloss._runtime.extension import core
from gpuloss._runtime.formulas import largest_of, reject
from gpuloss._runtime.keywords import PairKeywords, PairStep, Settings, Unpack
from gpuloss._runtime.loss import Loss
from gpuloss._runtime.modules import PairLoss
from gpuloss._runtime.pairs import Reduction
from gpuloss._runtime.public import public
from gpuloss.losses import _labelled as labelled

__all__ = ["FastAPLoss", "NTXentLoss", "SupConLoss", "fast_ap_loss", "nt_xent_loss", "supcon_loss"]

_MAX_BINS = core.MAX_BINS


def _logsumexp_of(logits: Tensor, chosen: Tensor) -> tuple[Tensor, Tensor]:
    """As a constant peak and the rest, which is 0 for a row with nothing chosen."""
    logits = torch.where(chosen, logits, -torch.inf)
    any_chosen = chosen.any(1, keepdim=True)
    peak = torch.where(any_chosen, largest_of(logits), 0.0)
    return peak, torch.where(any_chosen, (logits - peak).exp().sum(1, keepdim=True), 1.0).log()


def _fast_ap_terms(
    inputs: Sequence[Tensor], kept: Tensor | None, num_bins: float, centers: float, own: float
) -> pairs.Terms:
    """Uses the cells of csrc/formulas/histograms.h."""
    units = [labelled.normalized(side) for side in pairs.sides(inputs, kept)]
    lengths = [unit.square().sum(1) for unit in units]
    distances = lengths[0][:, None] + lengths[-1] - 2 * pairs.dot_products(units[0], units[-1])
    bins, first = int(num_bins), int(centers)
    position = distances.clamp(0, 4) * (bins / 4) + first / 2
    cell = position.detach().nan_to_num().floor().clamp_max(bins - 1 + first)
    upper = position - cell
    paired, positive = labelled.relations(inputs, own)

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


def _supcon_terms(
    inputs: Sequence[Tensor], kept: Tensor | None, scale: float, own: float
) -> pairs.Terms:
    logits = labelled.cosine_logits(inputs, kept, scale)
    paired, positive = labelled.relations(inputs, own)
    peak, rest = _logsumexp_of(logits, paired)
    shares = torch.where(positive, (peak - logits) + rest, 0.0).sum(1)
    counted = positive.any(1) & (paired & ~positive).any(1)
    terms = torch.where(counted, shares / positive.sum(1).clamp_min(1), 0.0)
    return labelled.counting_nan(terms, counted.long(), logits)


def _nt_xent_terms(
    inputs: Sequence[Tensor], kept: Tensor | None, scale: float, own: float
) -> pairs.Terms:
    logits = labelled.cosine_logits(inputs, kept, scale)
    paired, positive = labelled.relations(inputs, own)
    negative = paired & ~positive
    peak, rest = _logsumexp_of(logits, negative)
    shares = -F.logsigmoid((logits - peak) - rest)
    terms = torch.where(positive & negative.any(1, keepdim=True), shares, 0.0).sum(1)
    return labelled.counting_nan(terms, positive.sum(1), logits)


FAST_AP = pairs.declare("fast_ap", _fast_ap_terms, needs_the_core=True)
SUPCON = pairs.declare("supcon", _supcon_terms)
NT_XENT = pairs.declare("nt_xent", _nt_xent_terms)


def _run_at(
    temperature: Tensor | float,
    loss: Loss,
    inputs: dict[str, Tensor],
    reduction: Reduction,
    group: object,
    count: labelled.Count,
) -> Tensor:
    if not isinstance(temperature, Tensor):
        number = checks.positive("temperature", temperature)
        if not torch.compiler.is_compiling():
            return labelled.run(loss, inputs, (1 / number,), reduction, group, count)
        temperature = pairs.varying(number, inputs["embeddings"])
    else:
        reject(temperature <= 0, ValueError, "temperature must be positive")
    wide = dtypes.arithmetic(pairs.result_dtype(loss, inputs, reduction)[1], temperature.dtype)
    inverse = pairs.learned("temperature", temperature).to(wide).reciprocal()
    return labelled.run(loss, {**inputs, "temperature": inverse}, (1.0,), reduction, group, count)


@public
def fast_ap_loss(
    embeddings: Tensor,
    labels: Tensor,
    num_bins: int = 10,
    *,
    binning: str = "edges",
    ref_emb: Tensor | None = None,
    ref_labels: Tensor | None = None,
    reduction: str = "mean",
    batch_group: "torch.distributed.ProcessGroup | None" = None,
    **keywords: Unpack[PairKeywords],
) -> Tensor:
    """1 - average precision for each row of `embeddings` [N, D] as a query against the others.

    This is FastAP (Cakir et al., CVPR 2019), which ranks by soft histograms of the squared
    distances between L2-normalised rows, in `num_bins` steps from 0 to 4. binning="edges" is the
    published loss, averaged over the anchors that have a positive. Prefer it to "centers", which
    averages over all anchors, and can push a close positive pair apart.

    Rows with equal `labels` [N] are positives. With a gallery, `ref_emb` [M, D] and `ref_labels`
    [M], each query ranks all of that instead. `mask` drops a row as an anchor; it is still ranked
    by the others. With `batch_group`, this rank's rows meet those of all ranks.
    """
    reducing = Reduction(checks.reduction(reduction), **keywords)
    inputs = labelled.checked_inputs(embeddings, labels, ref_emb, ref_labels)
    if checks.integer("num_bins", num_bins) < 1:
        raise ValueError(f"num_bins must be at least 1, but is {num_bins}")
    if binning not in ("edges", "centers"):
        raise ValueError(f"binning must be 'edges' or 'centers', not {binning!r}")
    gap = f"num_bins is past the limit of {_MAX_BINS}" if num_bins > _MAX_BINS else None
    options = (float(num_bins), 1.0 if binning == "centers" else 0.0)
    count = None if binning == "centers" else labelled.has_positive
    return labelled.run(FAST_AP, inputs, options, reducing, batch_group, count, gap)


@public
def supcon_loss(
    embeddings: Tensor,
    labels: Tensor,
    temperature: Tensor | float = 0.1,
    *,
    ref_emb: Tensor | None = None,
    ref_labels: Tensor | None = None,
    reduction: str = "mean",
    batch_group: "torch.distributed.ProcessGroup | None" = None,
    **keywords: Unpack[PairKeywords],
) -> Tensor:
    """The supervised contrastive loss (Khosla et al., 2020) of `embeddings` [N, D].

    Each anchor takes a softmax of cosine / `temperature` over the other rows. Its term is minus the
    mean log-probability of those with its label. "mean" is over the anchors that have a positive
    and a negative. `temperature` may be a learned tensor. See `fast_ap_loss` for `labels`, the
    gallery, `mask` and `batch_group`.
    """
    reducing = Reduction(checks.reduction(reduction), **keywords)
    inputs = labelled.checked_inputs(embeddings, labels, ref_emb, ref_labels)
    return _run_at(temperature, SUPCON, inputs, reducing, batch_group, labelled.has_both)


@public
def nt_xent_loss(
    embeddings: Tensor,
    labels: Tensor,
    temperature: Tensor | float = 0.07,
    *,
    ref_emb: Tensor | None = None,
    ref_labels: Tensor | None = None,
    reduction: str = "mean",
    batch_group: "torch.distributed.ProcessGroup | None" = None,
    **keywords: Unpack[PairKeywords],
) -> Tensor:
    """SimCLR's loss (Chen et al., 2020) of `embeddings` [N, D], for any number of positives.

    Each positive pair has the cross-entropy of cosine / `temperature` against its anchor's
    negatives. An anchor's term is the sum over its positives, and "mean" is over the positive
    pairs. `temperature` may be a learned tensor. See `fast_ap_loss` for `labels`, the gallery,
    `mask` and `batch_group`.
    """
    reducing = Reduction(checks.reduction(reduction), **keywords)
    inputs = labelled.checked_inputs(embeddings, labels, ref_emb, ref_labels)
    return _run_at(
        temperature, NT_XENT, inputs, reducing, batch_group, lambda positives, _: positives
    )


class FastAPLoss(labelled.LabelledLoss):
    """A smooth 1 - average precision for metric learning. See `gpuloss.functional.fast_ap_loss`."""

    _function = staticmethod(fast_ap_loss)

    def __init__(
        self,
        num_bins: int = 10,
        *,
        binning: str = "edges",
        batch_group: "torch.distributed.ProcessGroup | None" = None,
        **settings: Unpack[Settings],
    ) -> None:
        super().__init__(batch_group=batch_group, **settings)
        self.num_bins = num_bins
        self.binning = binning

    def settings(self) -> dict[str, Any]:
        return {**super().settings(), "num_bins": self.num_bins, "binning": self.binning}


class _TemperatureLoss(PairLoss):
    temperature: Tensor | float

    def _function(self, *arguments: Any, **keywords: Any) -> Tensor:
        raise NotImplementedError

    def forward(
        self,
        embeddings: Tensor,
        labels: Tensor,
        indices_tuple: None = None,
        ref_emb: Tensor | None = None,
        ref_labels: Tensor | None = None,
        *,
        temperature: Tensor | float | None = None,
        **step: Unpack[PairStep],
    ) -> Tensor:
        """A `temperature` given here, such as a learned one, replaces the constructor's.
        `indices_tuple` must be None."""
        labelled.refuse_mined(indices_tuple)
        return self._function(
            embeddings,
            labels,
            self.temperature if temperature is None else temperature,
            ref_emb=ref_emb,
            ref_labels=ref_labels,
            **self.settings(),
            **step,
        )


class SupConLoss(_TemperatureLoss):
    """The supervised contrastive loss. See `gpuloss.functional.supcon_loss`."""

    _function = staticmethod(supcon_loss)

    def __init__(
        self,
        temperature: Tensor | float = 0.1,
        *,
        batch_group: "torch.distributed.ProcessGroup | None" = None,
        **settings: Unpack[Settings],
    ) -> None:
        super().__init__(batch_group=batch_group, **settings)
        self.temperature = temperature


class NTXentLoss(_TemperatureLoss):
    """SimCLR's loss, for any number of positives. See `gpuloss.functional.nt_xent_loss`."""

    _function = staticmethod(nt_xent_loss)

    def __init__(
        self,
        temperature: Tensor | float = 0.07,
        *,
        batch_group: "torch.distributed.ProcessGroup | None" = None,
        **settings: Unpack[Settings],
    ) -> None:
        super().__init__(batch_group=batch_group, **settings)
        self.temperature = temperature
