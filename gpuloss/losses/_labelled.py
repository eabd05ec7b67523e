"""What the losses on labelled embeddings share: their inputs, their pairs, and several ranks."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._compile import _disable_dynamo

from gpuloss._distributed.batches import Batch, count_matches
from gpuloss._runtime import pairs
from gpuloss._runtime.formulas import largest_of
from gpuloss._runtime.keywords import PairStep, Unpack
from gpuloss._runtime.loss import Loss
from gpuloss._runtime.modules import PairLoss
from gpuloss._runtime.pairs import Reduction

_SHORTEST_ROW = 1e-12  # as in F.normalize
_LARGEST_TO_SQUARE = 1e12

# What each anchor counts in a mean, from its numbers of positives and of negatives.
Count = Callable[[Tensor, Tensor], Tensor]


def has_positive(positives: Tensor, _negatives: Tensor) -> Tensor:
    return positives > 0


def has_both(positives: Tensor, negatives: Tensor) -> Tensor:
    return (positives > 0) & (negatives > 0)


def normalized(embeddings: Tensor) -> Tensor:
    """A zero row stays at the origin and gets no gradient."""
    largest = largest_of(embeddings.abs())
    embeddings = embeddings / torch.where(largest > _LARGEST_TO_SQUARE, largest, 1.0)
    squares = embeddings.square().sum(1, keepdim=True)
    unit = embeddings * squares.clamp_min(_SHORTEST_ROW**2).rsqrt()
    return torch.where((embeddings == 0).all(1, keepdim=True), 0.0, unit)


def root(squares: Tensor, is_unit: bool = True) -> Tensor:
    """0 has no slope. Nor has what is only the rounding of two parallel unit rows."""
    vanishes = squares <= (64 * torch.finfo(squares.dtype).eps ** 2 if is_unit else 0)
    return torch.where(vanishes, 0.0, torch.where(vanishes, 1.0, squares).sqrt())


def relations(inputs: Sequence[Tensor], own: float) -> tuple[Tensor, Tensor]:
    """Which are pairs, and which of those are positives."""
    vectors = pairs.with_axes(inputs, 1)
    labels, others = vectors[0], vectors[-1]
    if labels.dtype != others.dtype:
        labels, others = pairs.comparable(labels, others)
    same = labels[:, None] == others
    paired = ~pairs.diagonal(same) if own or len(vectors) == 1 else torch.ones_like(same)
    return paired, same & paired


def counting_nan(terms: Tensor, counts: Tensor, logits: Tensor) -> pairs.Terms:
    """An anchor that meets a NaN counts, also if it has no positive."""
    poisoned = logits.isnan().any(1)
    counts = torch.where(poisoned, counts.clamp_min(1), counts)
    return terms * torch.where(poisoned, torch.nan, 1.0), counts


def cosine_logits(inputs: Sequence[Tensor], kept: Tensor | None, scale: float) -> Tensor:
    units = [normalized(side) for side in pairs.sides(inputs, kept)]
    return pairs.logits_of(units[0], units[-1], inputs, scale)


def checked_inputs(
    embeddings: Tensor, labels: Tensor, ref_emb: Tensor | None, ref_labels: Tensor | None
) -> dict[str, Tensor]:
    if (ref_emb is None) != (ref_labels is None):
        missing = "ref_emb" if ref_emb is None else "ref_labels"
        raise ValueError(f"ref_emb and ref_labels go together, but {missing} is None")
    gallery = {} if ref_emb is None else {"ref_emb": ref_emb}
    pairs.check_matrices(embeddings=embeddings, **gallery)
    labels = pairs.one_per_row("labels", labels, "embeddings", embeddings)
    if ref_emb is not None:
        gallery["ref_labels"] = pairs.one_per_row("ref_labels", ref_labels, "ref_emb", ref_emb)
    return {"embeddings": embeddings, "labels": labels, **gallery}


def refuse_mined(indices_tuple: object) -> None:
    if indices_tuple is not None:
        raise ValueError(
            "indices_tuple must be None, since this loss takes all pairs. The losses of "
            "gpuloss.integrations.pytorch_metric_learning take a miner's result."
        )


@_disable_dynamo
def _run_on_ranks(
    group: object,
    loss: Loss,
    inputs: dict[str, Tensor],
    options: tuple[float, ...],
    reduction: Reduction,
    count: Count | None,
    gap: str | None,
) -> Tensor:
    own, labels = "ref_emb" not in inputs, inputs["labels"]
    rows = inputs.get("ref_emb", inputs["embeddings"])
    batch = Batch(group, (rows, *inputs.values()), (loss.name, *options, *reduction.settings()))
    row_labels = inputs.get("ref_labels", labels)
    all_labels = batch.gather(row_labels if row_labels.is_floating_point() else row_labels.long())
    gathered = {**inputs, "ref_emb": batch.gather(rows), "ref_labels": all_labels}

    def count_by(rule: Count) -> Tensor:
        positives = (count_matches(labels, all_labels) - int(own)).clamp_min(0)
        return rule(positives, len(all_labels) - int(own) - positives)

    counts = None if count is None else partial(count_by, count)
    return batch.run(loss, gathered, (*options, float(own)), reduction, counts, gap)


def run(
    loss: Loss,
    inputs: dict[str, Tensor],
    options: tuple[float, ...],
    reduction: Reduction,
    group: object,
    count: Count | None = None,
    gap: str | None = None,
) -> Tensor:
    """`options` are the parameters before `own`. Without a `count` each anchor counts 1."""
    if group is None:
        return pairs.run(loss, inputs, (*options, 0.0), reduction, gap)
    result: Tensor = _run_on_ranks(group, loss, inputs, options, reduction, count, gap)
    return result


class LabelledLoss(PairLoss):
    """The base of a class whose `settings` are all its function's options."""

    def _function(self, *arguments: Any, **keywords: Any) -> Tensor:
        raise NotImplementedError

    def forward(
        self,
        embeddings: Tensor,
        labels: Tensor,
        indices_tuple: None = None,
        ref_emb: Tensor | None = None,
        ref_labels: Tensor | None = None,
        **step: Unpack[PairStep],
    ) -> Tensor:
        """`indices_tuple` must be None, since the loss takes all pairs."""
        refuse_mined(indices_tuple)
        return self._function(
            embeddings, labels, ref_emb=ref_emb, ref_labels=ref_labels, **self.settings(), **step
        )
