"""ArcFace and CosFace: cross-entropies of the cosines to a weight's classes, with a margin for the
own class."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch._compile import _disable_dynamo
from torch.nn.functional import pad

from gpuloss._distributed import shards
from gpuloss._distributed.ranks import gathered
from gpuloss._distributed.sharded_heads import SharedInput
from gpuloss._runtime import checks, dispatch, pairs
from gpuloss._runtime.extension import core
from gpuloss._runtime.formulas import check_classes, kept_by, softplus
from gpuloss._runtime.keywords import PairKeywords, PairStep, Settings, Unpack
from gpuloss._runtime.loss import NONE, Loss
from gpuloss._runtime.modules import HoldsGroup, OwnLoss
from gpuloss._runtime.pairs import Reduction
from gpuloss._runtime.public import public
from gpuloss.losses._labelled import normalized, root

__all__ = ["ArcFaceLoss", "CosFaceLoss", "arcface_loss", "cosface_loss"]

# From the normalised rows, their own classes' and the margin, to the cosines with that margin.
_WithMargin = Callable[[Tensor, Tensor, float], Tensor]


def _turned(rows: Tensor, classes: Tensor, margin: float) -> Tensor:
    cosines = (rows * classes).sum(1)
    # A cosine near 1 has lost the sine. Rows that were too short to normalise have only that.
    are_units = rows.square().sum(1) * classes.square().sum(1) > 0.9999
    across = (classes - cosines[:, None] * rows).square().sum(1)
    sines = root(torch.where(are_units, across, 1 - cosines.square()))
    turned = cosines * math.cos(margin) - sines * math.sin(margin)
    return torch.where(cosines < -math.cos(margin), cosines - margin * math.sin(margin), turned)


def _lowered(rows: Tensor, classes: Tensor, margin: float) -> Tensor:
    return (rows * classes).sum(1) - margin


def _own_cosines(with_margin: _WithMargin, rows: Tensor, classes: Tensor, margin: float) -> Tensor:
    """In float64, as in the core, since normalising in float32 would lose a small angle."""
    wide = torch.float32 if rows.is_mps else torch.float64
    return with_margin(normalized(rows.to(wide)), normalized(classes.to(wide)), margin)


def _reference(with_margin: _WithMargin) -> Callable[..., pairs.Terms]:
    def terms(inputs: Sequence[Tensor], kept: Tensor | None, *parameters: float) -> pairs.Terms:
        margin, scale, _, is_shard = parameters
        embeddings, weight = pairs.sides(inputs, kept)
        rows, classes = normalized(embeddings), normalized(weight)
        labels, count = pairs.with_axes(inputs, 1)[0].long(), classes.shape[0]
        labels = labels if kept is None else torch.where(kept, labels, 0)
        check_classes(labels + int(is_shard), count + int(is_shard), IndexError)
        is_own = labels[:, None] == torch.arange(count, device=labels.device)
        logits = torch.where(is_own, -torch.inf, pairs.dot_products(rows, classes) * scale)
        lowest = torch.finfo(logits.dtype).min / 2  # a rival for a row that has none
        rivals = pad(logits, (1, 0), value=lowest).logsumexp(1)
        if is_shard:
            return rivals, None
        own = scale * _own_cosines(with_margin, embeddings, weight[labels], margin)
        return softplus(rivals - own.to(rivals.dtype)), None

    return terms


_WITH_MARGIN: dict[str, _WithMargin] = {"arcface": _turned, "cosface": _lowered}
ARCFACE, COSFACE = (pairs.declare(name, _reference(own)) for name, own in _WITH_MARGIN.items())


def _run_whole(
    loss: Loss,
    inputs: dict[str, Tensor],
    options: tuple[float, float],
    reduction: Reduction,
    is_shard: bool = False,
) -> Tensor:
    """Autocast spares the weight a copy: the core rounds it as it normalises."""
    dtype = pairs.autocast_dtype(loss, (inputs["embeddings"], inputs["weight"]))
    if dtype is not None:
        inputs = {**inputs, "embeddings": inputs["embeddings"].to(dtype)}
    flags = (0.0 if dtype is None else 1.0, 1.0 if is_shard else 0.0)
    return pairs.run_as_given(loss, inputs, (*options, *flags), reduction)


@_disable_dynamo
def _run_on_shards(
    shard: shards.Vocabulary,
    loss: Loss,
    inputs: dict[str, Tensor],
    options: tuple[float, float],
    reduction: Reduction,
) -> Tensor:
    """Each rank finds the logsumexp of its rivals, and the logits of the classes that it owns."""
    (embeddings, weight, labels), (code, mask, divisor, _) = inputs.values(), reduction
    dtype, wide = pairs.result_dtype(loss, inputs, reduction)
    if mask is not None:
        checks.mask(mask, labels.shape)
    kept = torch.ones_like(labels, dtype=torch.bool) if mask is None else kept_by(mask)
    trains = embeddings.requires_grad and torch.is_grad_enabled()
    settings = (*options, loss is ARCFACE, trains, weight.shape[1])
    columns = shards.own_columns(shard, labels, kept.expand(labels.shape), len(weight), settings)
    embeddings = SharedInput.apply(embeddings, shard.group)
    own_inputs = {"embeddings": embeddings, "weight": weight, "labels": columns}
    rivals = _run_whole(loss, own_inputs, options, Reduction(NONE, mask, None, wide), is_shard=True)
    owns = columns >= 0
    rows, classes = (
        torch.where(owns[:, None], x, 0) for x in (embeddings, weight[columns.clamp_min(0)])
    )
    logits = options[1] * _own_cosines(_WITH_MARGIN[loss.name], rows, classes, options[0])
    own = torch.stack([rivals, torch.where(owns, logits, 0.0).to(wide)])
    every = gathered(own.detach(), shard.group).double()
    all_rivals = every[:, 0].clamp_min(torch.finfo(wide).min)
    gaps = all_rivals.logsumexp(0) - every[:, 1].sum(0)
    shares = torch.stack([all_rivals.softmax(0)[shard.group.rank()], -torch.ones_like(gaps)])
    slopes = torch.where(kept, shares * gaps.sigmoid(), 0.0)
    terms = core.attach(softplus(gaps), [own], [slopes], None, 0)
    return dispatch.reduce_terms(terms, code, {"mask": mask, "divisor": divisor}).to(dtype)


def _run(
    loss: Loss,
    given: tuple[Tensor, Tensor, Tensor],
    margin: float,
    scale: float,
    reduction: Reduction,
    shard: shards.Vocabulary | None,
) -> Tensor:
    embeddings, weight, labels = given
    pairs.check_matrices(embeddings=embeddings, weight=weight)
    labels = pairs.indices_per_row("labels", labels, "embeddings", embeddings, "classes")
    inputs = {"embeddings": embeddings, "weight": weight, "labels": labels}
    margin, scale, *_ = checks.parameters(loss, margin=margin, scale=scale, narrows=0, shard=0)
    if shard is None:
        return _run_whole(loss, inputs, (margin, scale), reduction)
    result: Tensor = _run_on_shards(shard, loss, inputs, (margin, scale), reduction)
    return result


@public
def arcface_loss(
    embeddings: Tensor,
    weight: Tensor,
    labels: Tensor,
    margin: float = 0.5,
    scale: float = 64.0,
    *,
    reduction: str = "mean",
    vocab_group: "torch.distributed.ProcessGroup | None" = None,
    vocab_start: int | None = None,
    **keywords: Unpack[PairKeywords],
) -> Tensor:
    """ArcFace (Deng et al., 2019): the cross-entropy of `scale` times the cosines between
    `embeddings` [N, D] and `weight` [C, D]. It normalises both.

    The class in `labels` [N] has cos(angle + margin), in radians. Past pi - margin it has
    cos(angle) - margin * sin(margin). With `vocab_group`, `weight` holds this rank's classes, from
    `vocab_start` on, and every rank has the same embeddings and labels.
    """
    reducing = Reduction(checks.reduction(reduction), **keywords)
    shard = shards.vocabulary(vocab_group, vocab_start)
    return _run(ARCFACE, (embeddings, weight, labels), margin, scale, reducing, shard)


@public
def cosface_loss(
    embeddings: Tensor,
    weight: Tensor,
    labels: Tensor,
    margin: float = 0.35,
    scale: float = 64.0,
    *,
    reduction: str = "mean",
    vocab_group: "torch.distributed.ProcessGroup | None" = None,
    vocab_start: int | None = None,
    **keywords: Unpack[PairKeywords],
) -> Tensor:
    """CosFace (Wang et al., 2018). As `arcface_loss`, but the own class has cos(angle) - margin."""
    reducing = Reduction(checks.reduction(reduction), **keywords)
    shard = shards.vocabulary(vocab_group, vocab_start)
    return _run(COSFACE, (embeddings, weight, labels), margin, scale, reducing, shard)


class _AngularLoss(OwnLoss, HoldsGroup):
    margin: float

    def _function(self, *arguments: Any, **keywords: Any) -> Tensor:
        raise NotImplementedError

    def __init__(
        self,
        num_classes: int,
        embedding_size: int,
        margin: float | None = None,
        scale: float = 64.0,
        *,
        vocab_group: "torch.distributed.ProcessGroup | None" = None,
        vocab_start: int | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        **settings: Unpack[Settings],
    ) -> None:
        """With `vocab_group`, `num_classes` counts this rank's. `margin` defaults as the
        function's does."""
        super().__init__(**settings)
        self.margin = self.margin if margin is None else margin
        self.scale, self.vocab_group, self.vocab_start = scale, vocab_group, vocab_start
        self.weight = nn.Parameter(
            torch.empty(num_classes, embedding_size, device=device, dtype=dtype)
        )
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Short rows turn faster, since only their direction counts."""
        nn.init.normal_(self.weight, std=0.01)

    def forward(self, embeddings: Tensor, labels: Tensor, **step: Unpack[PairStep]) -> Tensor:
        return self._function(
            embeddings,
            self.weight,
            labels,
            self.margin,
            self.scale,
            vocab_group=self.vocab_group,
            vocab_start=self.vocab_start,
            **self.settings(),
            **step,
        )


class ArcFaceLoss(_AngularLoss):
    """ArcFace with its classes. See `gpuloss.functional.arcface_loss`.

    It owns `weight` [num_classes, embedding_size], so the optimizer needs its parameters. `margin`
    defaults to 0.5. With `vocab_group`, `num_classes` counts this rank's classes.
    """

    _function, margin = staticmethod(arcface_loss), 0.5


class CosFaceLoss(_AngularLoss):
    """CosFace with its classes. See `gpuloss.functional.cosface_loss`.

    It owns `weight` [num_classes, embedding_size], so the optimizer needs its parameters. `margin`
    defaults to 0.35. With `vocab_group`, `num_classes` counts this rank's classes.
    """

    _function, margin = staticmethod(cosface_loss), 0.35
