"""Fused losses for the reducers, miners, regularizers and wrappers of pytorch-metric-learning.

Each takes the arguments of the library's class of the same name.
"""

import math
from numbers import Real
from typing import Any

import torch
import torch.nn.functional as F
from pytorch_metric_learning import distances, losses, reducers
from torch import Tensor

from gpuloss import functional
from gpuloss._runtime import checks, dtypes
from gpuloss._runtime.extension import core
from gpuloss._runtime.formulas import reject
from gpuloss._runtime.loss import Loss
from gpuloss._runtime.pairs import Reduction
from gpuloss.integrations._metric_learning import (
    VERSION_2,
    Adapter,
    Call,
    PairAdapter,
    Rows,
    as_all_pairs,
    gap_in_distance,
    indexing,
    per_anchor,
    records,
)
from gpuloss.losses.metric import FAST_AP, NT_XENT, SUPCON
from gpuloss.losses.mining import MULTI_SIMILARITY

__all__ = [
    "ArcFaceLoss",
    "CosFaceLoss",
    "FastAPLoss",
    "MultiSimilarityLoss",
    "NTXentLoss",
    "SupConLoss",
]


def _gap_in_number(name: str, value: Any, low: float = 1e-18, high: float = 1e18) -> str | None:
    # torch.compile shows a NumPy number as a 0-d array.
    is_number = isinstance(value, Real) or getattr(value, "ndim", None) == 0
    fits = is_number and not isinstance(value, Tensor) and low <= float(value) <= high
    return None if fits else f"{name} is not a number from {low:g} to {high:g}"


class FastAPLoss(Adapter, losses.FastAPLoss):  # type: ignore[misc]
    """Unlike the library's, it also takes a gallery: `ref_emb` and `ref_labels`.

    As there, a miner's result weights each anchor by how often it appears.
    """

    def _has_shortcut(self, reducer: Any, call: Call) -> bool:
        is_weighted = call.indices_tuple is not None and not call.has_gallery
        return not is_weighted and super()._has_shortcut(reducer, call)

    def _rows(self, call: Call) -> Rows | str:
        distance = self.distance
        settings = (type(distance), distance.normalize_embeddings, distance.p, distance.power)
        if settings != (distances.LpDistance, True, 2, 2):
            return "distance is not the squared Euclidean one"
        if records(distance) and not call.has_gallery:  # the library would refuse a gallery
            return "distance has collect_stats"
        rows = Rows.of(call)
        if call.indices_tuple is None or not rows.gallery:
            return rows
        paired = as_all_pairs(rows, call.indices_tuple)
        if paired is None:
            raise ValueError(
                "indices_tuple must be None with ref_emb, or list all pairs: FastAP ranks the "
                "whole gallery, and cannot leave out the pairs that a miner does"
            )
        return paired

    def _reduced(self, rows: Rows, reduction: str) -> Tensor:
        if not rows.gallery:
            return functional.fast_ap_loss(*rows[:2], self.num_bins, reduction=reduction)
        gap = _gap_in_number("num_bins", self.num_bins, 1, core.MAX_BINS)
        options = (float(self.num_bins), 0.0)
        return rows.run(FAST_AP, options, Reduction(checks.reduction(reduction)), gap)

    def _terms(self, rows: Rows, call: Call) -> Any:
        terms = self._reduced(rows, "none")
        anchors = ((rows.count_positives() > 0) | terms.isnan()).nonzero()[:, 0]
        if VERSION_2 and len(anchors) == 0:
            return self.zero_losses()
        mined = None if rows.gallery else call.indices_tuple
        weights = indexing.convert_to_weights(mined, rows.labels, dtype=terms.dtype)
        return per_anchor(terms * weights, anchors)


class _TemperatureAdapter(PairAdapter):
    def _gap(self) -> str | None:
        if isinstance(self.temperature, Tensor):
            return None if self.temperature.numel() == 1 else "temperature is not one number"
        return _gap_in_number("temperature", self.temperature)

    def _scale(self, rows: Rows) -> Tensor | float:
        if not isinstance(self.temperature, Tensor):
            return 1 / float(self.temperature)
        reject(self.temperature <= 0, ValueError, "temperature must be positive")
        wide = dtypes.of_matrices(rows.embeddings, rows.others[0])
        return self.temperature.reshape(()).to(rows.embeddings.device, wide).reciprocal()

    def _run(self, loss: Loss, rows: Rows, reduction: str, divisor: int | None = None) -> Tensor:
        scale, reducing = self._scale(rows), Reduction(checks.reduction(reduction), None, divisor)
        if isinstance(scale, Tensor):
            return rows.run(loss, (1.0,), reducing, temperature=scale)
        return rows.run(loss, (scale,), reducing)


class NTXentLoss(_TemperatureAdapter, losses.NTXentLoss):  # type: ignore[misc]
    """Fused for the reducers that need no more than the sum of each anchor's terms."""

    def _has_shortcut(self, reducer: Any, call: Call) -> bool:
        if type(reducer) is reducers.PerAnchorReducer:
            module = reducers.per_anchor_reducer
            return not VERSION_2 or reducer.aggregation_func is module.aggregation_func
        is_weighted = type(reducer) is reducers.ClassWeightedReducer
        return is_weighted or super()._has_shortcut(reducer, call)

    def _shortcut(self, rows: Rows, reducer: Any) -> Any:
        if type(reducer) in (reducers.MeanReducer, reducers.SumReducer):
            return super()._shortcut(rows, reducer)
        sums, positives = self._reduced(rows, "none"), rows.count_positives()
        anchors = positives.nonzero()[:, 0]
        if len(anchors) == 0:
            return sums.sum()
        if type(reducer) is reducers.ClassWeightedReducer:
            sums = sums * len(anchors) / positives.sum()  # its mean is over the pairs
        elif VERSION_2:
            sums = sums / positives.clamp_min(1)
            anchors = torch.arange(len(sums), device=sums.device)
        elif reducer.aggregation == "mean":
            sums = sums / positives.clamp_min(1)
        return reducer(per_anchor(sums, anchors), rows.embeddings, rows.labels)

    def _reduced(self, rows: Rows, reduction: str) -> Tensor:
        return self._run(NT_XENT, rows, reduction)

    def _terms(self, rows: Rows, call: Call) -> str:
        return "a term is needed for each positive pair"


class SupConLoss(_TemperatureAdapter, losses.SupConLoss):  # type: ignore[misc]
    """As in the library, an anchor without a negative counts, and a term can round to 0."""

    def _lacks_negatives(self, rows: Rows) -> bool:
        """Whether some anchors may have none, and yet have a term in the library."""
        if rows.pairs_per_anchor < 2 or (VERSION_2 and not rows.gallery):
            return False
        others = rows.others[1]
        is_one_class = (others == others[0]).all()
        return bool(is_one_class & (rows.labels != others[0]).any() if VERSION_2 else is_one_class)

    def _terms_without_negatives(self, rows: Rows) -> Tensor:
        """The kernel skips such an anchor. So it is told of a single positive, whose logit is then
        exchanged for the mean of all."""
        embeddings, ref_emb = rows.embeddings, rows.others[0]
        columns = torch.arange(len(ref_emb), device=ref_emb.device)
        chosen = torch.arange(1, len(embeddings) + 1, device=ref_emb.device) % len(ref_emb)
        relabelled = Rows(embeddings, chosen, (ref_emb, columns), rows.skips_diagonal)
        terms = self._run(SUPCON, relabelled, "none")
        units, ref_units = (F.normalize(x.to(terms.dtype)) for x in (embeddings, ref_emb))
        totals = ref_units.sum(0) - (ref_units[: len(units)] if rows.skips_diagonal else 0)
        excess = (units * (ref_units[chosen] - totals / rows.pairs_per_anchor)).sum(1)
        return (terms + excess * self._scale(rows)) * (rows.count_positives() > 0)

    def _unreduced(self, rows: Rows) -> Tensor:
        lacks = self._lacks_negatives(rows)
        terms = self._terms_without_negatives(rows) if lacks else self._run(SUPCON, rows, "none")
        # The library takes the log of 1 plus about the term, and its reducer drops a 0.
        return terms - torch.where(terms <= torch.finfo(terms.dtype).eps / 2, terms.detach(), 0)

    def _has_shortcut(self, reducer: Any, call: Call) -> bool:
        return type(reducer) is reducers.AvgNonZeroReducer or super()._has_shortcut(reducer, call)

    def _shortcut(self, rows: Rows, reducer: Any) -> Tensor:
        if type(reducer) is not reducers.AvgNonZeroReducer:
            return super()._shortcut(rows, reducer)
        terms = self._unreduced(rows)
        kept = terms != 0 if VERSION_2 else terms > 0  # only version 2 shows a NaN
        return torch.where(kept, terms, 0).sum() / kept.sum().clamp_min(1)

    def _reduced(self, rows: Rows, reduction: str) -> Tensor:
        count = len(rows.labels) if VERSION_2 and reduction == "mean" else None
        if not self._lacks_negatives(rows):
            return self._run(SUPCON, rows, reduction, count)
        total = self._terms_without_negatives(rows).sum()
        if reduction == "sum":
            return total
        return total / (count or rows.count_positives().count_nonzero().clamp_min(1))

    def _terms(self, rows: Rows, call: Call) -> Any:
        positives = rows.count_positives()
        if not VERSION_2:
            return per_anchor(self._unreduced(rows), positives.nonzero()[:, 0])
        if positives.any() & (positives < rows.pairs_per_anchor).any():
            return per_anchor(self._unreduced(rows))
        return self.zero_losses()


class MultiSimilarityLoss(PairAdapter, losses.MultiSimilarityLoss):  # type: ignore[misc]
    """Fused for all pairs. The pairs of a miner run the library's own code."""

    def _gap(self) -> str | None:
        gap = _gap_in_number("alpha", self.alpha) or _gap_in_number("beta", self.beta)
        return gap or _gap_in_number("base", self.base, -1e18)

    def _reduced(self, rows: Rows, reduction: str) -> Tensor:
        """Every anchor has a pair here, so the means of both versions are over all."""
        options = (float(self.alpha), float(self.beta), float(self.base), 0.0, 0.0)
        return rows.run(MULTI_SIMILARITY, options, Reduction(checks.reduction(reduction)))

    def _terms(self, rows: Rows, call: Call) -> dict[str, Any]:
        terms = self._reduced(rows, "none")
        # Version 2 gives a column, which changes what class weights do.
        return per_anchor(terms[:, None] if VERSION_2 else terms)


class _MarginAdapter(Adapter):
    """As in the library, a miner's result weights each row by how often it appears."""

    _replaces = (
        "get_angles",
        "get_cosine",
        "get_target_mask",
        "modify_cosine_of_target_classes",
        "scale_logits",
        "target_margins",
    )

    def _function(self, *arguments: Any, **keywords: Any) -> Tensor:
        raise NotImplementedError

    def _gap(self, embeddings: Tensor) -> str | None:
        if VERSION_2:
            inner = self.cross_entropy
            is_plain = type(inner) is torch.nn.CrossEntropyLoss and inner.weight is None
            if not is_plain or inner.label_smoothing or inner.ignore_index >= 0:
                return "cross_entropy has been changed"
        may_cast = VERSION_2 or dtypes.autocast_is_on(embeddings.device.type)
        if not may_cast and self.weight.dtype != embeddings.dtype:
            return "weight and embeddings differ in dtype"
        if records(self):
            return "the loss has collect_stats"
        gap = _gap_in_number("margin", self.margin, 0, math.pi / 2)
        return gap or _gap_in_number("scale", self.scale) or gap_in_distance(self.distance)

    def _has_shortcut(self, reducer: Any, call: Call) -> bool:
        return call.indices_tuple is None and super()._has_shortcut(reducer, call)

    def _rows(self, call: Call) -> Rows | str | None:
        if call.labels is None or call.has_gallery or len(call.embeddings) == 0:
            return None  # the library raises for the first two
        return self._gap(call.embeddings) or Rows.of(call)

    def _reduced(self, rows: Rows, reduction: str) -> Tensor:
        if VERSION_2:
            self.cast_types(rows.embeddings.dtype, rows.embeddings.device)
        weight = self.W.T if VERSION_2 else self.weight
        numbers = float(self.margin), float(self.scale)  # by now also version 2 holds radians
        return self._function(rows.embeddings, weight, rows.labels, *numbers, reduction=reduction)

    def _weight_penalty(self) -> dict[str, Any]:
        """Version 2 counts it among the loss's own terms."""
        penalty: dict[str, Any] = {}
        if VERSION_2:
            self.add_weight_regularization_to_loss_dict(penalty, self.W.T)
        return penalty

    def _penalties(self, embeddings: Tensor) -> dict[str, Any]:
        return self._weight_penalty() | super()._penalties(embeddings)

    def _terms(self, rows: Rows, call: Call) -> dict[str, Any]:
        terms = self._reduced(rows, "none")
        weights = indexing.convert_to_weights(call.indices_tuple, rows.labels, dtype=terms.dtype)
        return per_anchor(terms * weights) | self._weight_penalty()


class ArcFaceLoss(_MarginAdapter, losses.ArcFaceLoss):  # type: ignore[misc]
    """As in the library, `margin` is in degrees in version 2, and in radians from version 3 on."""

    _function = staticmethod(functional.arcface_loss)


class CosFaceLoss(_MarginAdapter, losses.CosFaceLoss):  # type: ignore[misc]
    """The library's loss, without its matrix of logits."""

    _function = staticmethod(functional.cosface_loss)
