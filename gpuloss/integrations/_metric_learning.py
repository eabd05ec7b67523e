"""How a fused loss takes the calls of pytorch-metric-learning, in versions 2 and 3."""

import importlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from pytorch_metric_learning import distances, losses, reducers
from torch import Tensor

from gpuloss._distributed.batches import count_matches
from gpuloss._runtime import dispatch, pairs
from gpuloss._runtime.loss import Loss
from gpuloss.losses._labelled import checked_inputs

VERSION_2 = hasattr(losses.BaseMetricLossFunction, "zero_losses")
indexing = importlib.import_module(
    f"pytorch_metric_learning.utils.{'loss_and_miner_utils' if VERSION_2 else 'indexing'}"
)

_PAIRS_AT_ONCE = 2**21  # bounds the memory that checking a tuple takes


class Call(NamedTuple):
    """The arguments of every loss there."""

    embeddings: Tensor
    labels: Any
    indices_tuple: Any
    ref_emb: Any
    ref_labels: Any

    @property
    def has_gallery(self) -> bool:
        """Version 2 passes the batch itself where there is none."""
        is_batch = self.ref_emb is self.embeddings and self.ref_labels is self.labels
        return self.ref_emb is not None and not (VERSION_2 and is_batch)


class Rows(NamedTuple):
    """Anchors, and what each is paired with: all of the gallery, or else the other anchors."""

    embeddings: Tensor
    labels: Tensor
    gallery: tuple[Tensor, ...] = ()  # its embeddings and labels
    own: bool = False  # anchor i is not paired with the gallery's row i

    @classmethod
    def of(cls, call: Call) -> "Rows":
        given = (call.ref_emb, call.ref_labels) if call.has_gallery else (None, None)
        embeddings, labels, *gallery = checked_inputs(call.embeddings, call.labels, *given).values()
        return cls(embeddings, labels, tuple(gallery))

    @property
    def others(self) -> tuple[Tensor, ...]:
        return self.gallery or (self.embeddings, self.labels)

    @property
    def skips_diagonal(self) -> bool:
        return self.own or not self.gallery

    @property
    def pairs_per_anchor(self) -> int:
        return len(self.others[1]) - int(self.skips_diagonal)

    def count_positives(self) -> Tensor:
        return (count_matches(self.labels, self.others[1]) - int(self.skips_diagonal)).clamp_min(0)

    def run(
        self,
        loss: Loss,
        options: tuple[float, ...],
        reduction: pairs.Reduction,
        gap: str | None = None,
        **numbers: Tensor,
    ) -> Tensor:
        inputs = {"embeddings": self.embeddings, "labels": self.labels}
        inputs.update(zip(("ref_emb", "ref_labels"), self.gallery, strict=False))
        return pairs.run(loss, inputs | numbers, (*options, float(self.own)), reduction, gap)


def _tally(rows: Rows, anchors: Tensor, columns: Tensor, same: bool) -> tuple[Tensor, Tensor]:
    """Whether these are distinct pairs of that kind, in the order in which the library lists them.
    If so, also each anchor's number of them and the sum of their columns, as [2, N]."""
    labels, others = rows.labels, rows.others[1]
    edges = torch.arange(len(labels) + 1, device=labels.device)
    valid, totals = edges.new_ones((), dtype=torch.bool), edges.new_zeros(2, len(labels))
    last = edges.new_full((1,), -1)
    for start in range(0, len(anchors), _PAIRS_AT_ONCE):
        given = [x[start : start + _PAIRS_AT_ONCE].long() for x in (anchors, columns)]
        row, column = given[0].clamp(0, len(labels) - 1), given[1].clamp(0, len(others) - 1)
        places = column.add(row, alpha=len(others))
        fits = (row == given[0]) & (column == given[1]) & (places.diff(prepend=last) > 0)
        valid = valid & (fits & ((labels[row] == others[column]) == same)).all()
        ends, last = torch.searchsorted(row, edges), places[-1:]
        totals = totals + torch.stack([ends, F.pad(column.cumsum(0), (1, 0))[ends]]).diff()
    return valid, totals


def as_all_pairs(rows: Rows, indices_tuple: Any) -> Rows | None:
    """The rows whose pairs are exactly the tuple's, if there are such.

    The library's wrappers list every pair, or all but each anchor's with its own copy. A miner's
    result can be as long, so every entry is checked, which waits for the GPU once.
    """
    ref_emb, ref_labels = rows.others
    count, size, device = len(rows.labels), len(ref_labels), ref_labels.device
    if not isinstance(indices_tuple, Sequence) or len(indices_tuple) != 4:
        return None
    for x in indices_tuple:
        is_index = isinstance(x, Tensor) and x.dtype in (torch.int32, torch.int64)
        if not (is_index and x.dim() == 1 and x.device == device):
            return None
    lengths = [len(x) for x in indices_tuple]
    missing = count * size - lengths[0] - lengths[2]
    if lengths[::2] != lengths[1::2] or missing not in (0, count) or (missing and count > size):
        return None

    positives_fit, positives = _tally(rows, indices_tuple[0], indices_tuple[1], same=True)
    negatives_fit, negatives = _tally(rows, indices_tuple[2], indices_tuple[3], same=False)
    valid, order = positives_fit & negatives_fit, torch.arange(size, device=device)
    if missing:
        listed, column_sums = positives + negatives
        # The one column that an anchor lacks is what its sum is short of.
        own = (size * (size - 1) // 2 - column_sums).clamp(0, size - 1)
        order = torch.full_like(order, count).scatter(0, own, order[:count]).argsort(stable=True)
        are_copies = (order[:count] == own) & (ref_labels[own] == rows.labels)
        valid = valid & ((listed == size - 1) & are_copies).all()
    if not valid:
        return None
    # A copy even if the order stays, since a memory may be overwritten before backward.
    gallery = (ref_emb.index_select(0, order), ref_labels[order])
    return rows._replace(gallery=gallery, own=missing > 0)


def per_anchor(terms: Tensor, anchors: Tensor | None = None) -> dict[str, Any]:
    """What a reducer takes. `anchors` are those that have a term, by default all."""
    if anchors is None:
        anchors = torch.arange(len(terms), device=terms.device)
    else:
        terms = terms[anchors]
    return {"loss": {"losses": terms, "indices": anchors, "reduction_type": "element"}}


def records(module: Any) -> bool:
    return bool(getattr(module, "collect_stats", False))


def gap_in_distance(distance: Any) -> str | None:
    is_product = type(distance) in (distances.CosineSimilarity, distances.DotProductSimilarity)
    is_cosine = is_product and distance.normalize_embeddings and distance.p == 2
    if not is_cosine or distance.power != 1:
        return "distance is not the cosine similarity"
    return "distance has collect_stats" if records(distance) else None


class Adapter(losses.BaseMetricLossFunction):  # type: ignore[misc]
    """Goes before the library's class among the bases, and leaves it what is not fused."""

    # The library's methods that the kernels stand in for, and a subclass may have changed.
    _replaces: tuple[str, ...] = ()

    def _rows(self, call: Call) -> Rows | str | None:
        """Or why the kernels cannot run the call, or None if the library has nothing to compute."""
        raise NotImplementedError

    def _reduced(self, rows: Rows, reduction: str) -> Tensor:
        """What the library gives with its reducer for the "mean" or the "sum"."""
        raise NotImplementedError

    def _terms(self, rows: Rows, call: Call) -> dict[str, Any] | str:
        """What the library hands to its reducer, or why the kernels cannot."""
        raise NotImplementedError

    def _shortcut(self, rows: Rows, reducer: Any) -> Tensor:
        return self._reduced(rows, "sum" if type(reducer) is reducers.SumReducer else "mean")

    def _has_shortcut(self, reducer: Any, call: Call) -> bool:
        return type(reducer) in (reducers.MeanReducer, reducers.SumReducer)

    def _penalties(self, embeddings: Tensor) -> dict[str, Any]:
        penalties: dict[str, Any] = {}
        if VERSION_2:
            self.add_embedding_regularization_to_loss_dict(penalties, embeddings)
        else:
            penalties = self.regularization_terms(embeddings)
        return penalties

    def _overridden(self, names: Sequence[str]) -> str | None:
        """By the object, or by any base but the adapter and its own, wherever that is listed."""
        kinds = type(self).__mro__
        adapter = next(kind for kind in kinds if kind.__module__.startswith("gpuloss."))
        for owner in (self, *[kind for kind in kinds if not issubclass(adapter, kind)]):
            for name in names:
                if name in owner.__dict__:
                    return name
        return None

    def _covered(self, call: Call) -> Rows | str | None:
        name = self._overridden(self._replaces)
        return f"{name} is overridden" if name else self._rows(call)

    def forward(
        self,
        embeddings: Tensor,
        labels: Any = None,
        indices_tuple: Sequence[Tensor] | None = None,
        ref_emb: Tensor | None = None,
        ref_labels: Tensor | None = None,
        **keywords: Any,
    ) -> Any:
        # The plain reducers are skipped. That spares a product, and waiting for the GPU.
        call = Call(embeddings, labels, indices_tuple, ref_emb, ref_labels)
        reducer = self.reducer
        if type(reducer) is reducers.MultipleReducers:
            reducer = dict(reducer.reducers).get("loss", reducer.default_reducer)
        is_watched = records(reducer) or self._overridden(("compute_loss", "objective_terms"))
        adds = any(value is not None for value in keywords.values())
        skips = not (adds or is_watched) and self._has_shortcut(reducer, call)
        rows = self._covered(call) if skips else None
        if not isinstance(rows, Rows):
            return super().forward(*call, **keywords)
        loss, penalties = self._shortcut(rows, reducer), self._penalties(embeddings)
        if reducer is self.reducer and not penalties:
            return loss
        term = {"losses": loss, "indices": None, "reduction_type": "already_reduced"}
        return self.reducer({"loss": term, **penalties}, embeddings, rows.labels)

    def compute_loss(
        self,
        embeddings: Tensor,
        labels: Tensor | None,
        indices_tuple: Sequence[Tensor] | None,
        ref_emb: Tensor | None,
        ref_labels: Tensor | None,
        **keywords: Any,
    ) -> Any:
        call = Call(embeddings, labels, indices_tuple, ref_emb, ref_labels)
        rows = "mat is given" if keywords.get("mat") is not None else self._covered(call)
        terms = self._terms(rows, call) if isinstance(rows, Rows) else rows
        if isinstance(terms, dict):
            return terms
        if terms is not None:
            dispatch.refuse_if_native(type(self).__name__, terms)
        return super().compute_loss(*call, **keywords)


class PairAdapter(Adapter):
    """For the losses that take the pairs of an `indices_tuple`, or else all."""

    _replaces = (
        ("_compute_loss", "mat_based_loss", "pair_based_loss")
        if VERSION_2
        else ("pair_loss", "pair_masks", "pair_values")
    )

    def _gap(self) -> str | None:
        """Among the loss's own settings."""
        raise NotImplementedError

    def _rows(self, call: Call) -> Rows | str | None:
        gap = gap_in_distance(self.distance) or self._gap()
        if gap:
            return gap
        if call.labels is None or (call.ref_emb is None) != (call.ref_labels is None):
            return "a side has no labels"
        if call.ref_labels is call.labels:  # version 2 compares them after it has moved each
            call = call._replace(ref_labels=call.labels.to(call.embeddings.device))
        given = Rows.of(call)
        rows: Rows | None = given
        if call.indices_tuple is not None:
            rows = as_all_pairs(given, call.indices_tuple)
        elif VERSION_2 and given.gallery and call.ref_labels is call.labels:
            rows = given._replace(own=True)
        if rows is None:
            return "indices_tuple is a choice among the pairs"
        total = len(rows.labels) * rows.pairs_per_anchor
        if VERSION_2 and total <= 2:  # it gives 0 unless there are two pairs of one kind
            return rows if total == 2 and rows.count_positives().sum() != 1 else None
        return rows if total else None
