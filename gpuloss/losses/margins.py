"""Margins of pairs: hinges of distances, rankings and cosines."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from gpuloss._runtime import checks, dtypes
from gpuloss._runtime.dispatch import run
from gpuloss._runtime.formulas import COSINE_EPS, hinge
from gpuloss._runtime.keywords import Keywords, Step, Unpack
from gpuloss._runtime.loss import declare
from gpuloss._runtime.modules import DropIn
from gpuloss._runtime.public import public

__all__ = [
    "CosineEmbeddingLoss",
    "HingeEmbeddingLoss",
    "MarginRankingLoss",
    "cosine_embedding_loss",
    "hinge_embedding_loss",
    "margin_ranking_loss",
]

BROADCAST_FEATURES = "torch takes a norm before it broadcasts the last axis"


def _hinge_embedding_terms(distance: Tensor, label: Tensor, margin: float) -> Tensor:
    push = torch.where(label == 1, 0.0, hinge(margin - distance))
    pull = torch.where(label == -1, 0.0, distance)
    return push + pull + torch.where(label.isnan(), label.detach(), 0.0)


def _margin_ranking_terms(first: Tensor, second: Tensor, sign: Tensor, margin: float) -> Tensor:
    gap = first - second
    # An infinite gap on the inactive side must not reach the sign's gradient.
    inactive = sign * gap > margin
    return torch.where(inactive, 0.0, hinge(margin - sign * torch.where(inactive, 0.0, gap)))


def _cosine_embedding_terms(first: Tensor, second: Tensor, label: Tensor, margin: float) -> Tensor:
    squares = (first.square().sum(-1) + COSINE_EPS) * (second.square().sum(-1) + COSINE_EPS)
    cosine = (first * second).sum(-1) / squares.sqrt()
    push = torch.where(label == -1, hinge(cosine - margin), 0.0)
    terms = torch.where(label == 1, 1 - cosine, push)
    return torch.where(cosine.isnan() | label.isnan(), math.nan, terms)


def _hinge_embedding_op(
    reduction: int, numbers: Sequence[float], input: Tensor, target: Tensor
) -> Tensor:
    return torch.hinge_embedding_loss(input, target, numbers[0], reduction)


def _margin_ranking_op(
    reduction: int, numbers: Sequence[float], first: Tensor, second: Tensor, target: Tensor
) -> Tensor:
    return torch.margin_ranking_loss(first, second, target, numbers[0], reduction)


def _cosine_embedding_op(
    reduction: int, numbers: Sequence[float], first: Tensor, second: Tensor, target: Tensor
) -> Tensor:
    return torch.cosine_embedding_loss(first, second, target, numbers[0], reduction)


HINGE_EMBEDDING = declare(
    "hinge_embedding",
    _hinge_embedding_terms,
    result_dtype=dtypes.first,
    torch_op=_hinge_embedding_op,
    nestings=("((1)(0)C)",),
)
MARGIN_RANKING = declare(
    "margin_ranking",
    _margin_ranking_terms,
    result_dtype=dtypes.promoted,
    torch_op=_margin_ranking_op,
    nestings=("((2)(01))",),
)
COSINE_EMBEDDING = declare(
    "cosine_embedding",
    _cosine_embedding_terms,
    result_dtype=dtypes.first_two,
    torch_op=_cosine_embedding_op,
)


@public
def hinge_embedding_loss(
    input: Tensor,
    target: Tensor,
    margin: float = 1.0,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    **keywords: Unpack[Keywords],
) -> Tensor:
    """`input` where the target is 1, and max(0, margin - input) where it is -1, as in torch.

    The two broadcast together.
    """
    code = checks.reduction(reduction, size_average, reduce)
    inputs = checks.tensors(HINGE_EMBEDDING, input, target)
    parameters = checks.parameters(HINGE_EMBEDDING, margin=margin)
    return run(HINGE_EMBEDDING, inputs, parameters, code, keywords)


@public
def margin_ranking_loss(
    input1: Tensor,
    input2: Tensor,
    target: Tensor,
    margin: float = 0,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    **keywords: Unpack[Keywords],
) -> Tensor:
    """max(0, margin - target * (input1 - input2)), as in torch.

    `target` is 1 where `input1` should be the larger, and -1 where `input2` should. All three have
    the same number of axes, and broadcast together.
    """
    code = checks.reduction(reduction, size_average, reduce)
    inputs = checks.tensors(MARGIN_RANKING, input1, input2, target)
    if not input1.dim() == input2.dim() == target.dim():
        raise RuntimeError(
            "margin_ranking_loss : All input tensors should have same dimension, but input1 has "
            f"shape {list(input1.shape)}, input2 {list(input2.shape)} and "
            f"target {list(target.shape)}"
        )
    parameters = checks.parameters(MARGIN_RANKING, margin=margin)
    return run(MARGIN_RANKING, inputs, parameters, code, keywords)


@public
def cosine_embedding_loss(
    input1: Tensor,
    input2: Tensor,
    target: Tensor,
    margin: float = 0,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    **keywords: Unpack[Keywords],
) -> Tensor:
    """1 - cos where the target is 1, max(0, cos - margin) where it is -1, else 0, as in torch.

    cos is the cosine of a row of `input1` and its match in `input2`. They are [N, D] with a
    `target` [N], or [D] with a 0-d one.
    """
    code = checks.reduction(reduction, size_average, reduce)
    checks.tensors(COSINE_EMBEDDING, input1, input2, target)
    rank, shape = target.dim(), input1.shape
    if rank > 1:
        raise RuntimeError(
            f"0D or 1D target tensor expected, but it has shape {list(target.shape)}"
        )
    if not len(shape) == input2.dim() == rank + 1:
        raise RuntimeError(
            f"{rank}D target tensor expects {rank + 1}D input tensors, but input1 has shape "
            f"{list(shape)} and input2 {list(input2.shape)}"
        )
    if rank and target.shape[0] != shape[0]:
        columns = (input1[:, :1], input2[:, :1], target[:, None])
        rows, _ = checks.broadcast_shape(("a column of input1", "of input2", "target"), columns)
        input1 = input1.expand(rows, -1)
    inputs = (input1, input2, target.detach() if target.requires_grad else target)
    gap = BROADCAST_FEATURES if shape[-1] != input2.shape[-1] else None
    parameters = checks.parameters(COSINE_EMBEDDING, margin=margin)
    return run(COSINE_EMBEDDING, inputs, parameters, code, keywords, gap=gap)


class HingeEmbeddingLoss(DropIn, nn.HingeEmbeddingLoss):
    """torch's class, fused. See `gpuloss.functional.hinge_embedding_loss`."""

    def __init__(
        self,
        margin: float = 1.0,
        size_average: bool | None = None,
        reduce: bool | None = None,
        reduction: str = "mean",
        *,
        out_dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(margin, size_average, reduce, reduction)
        self.out_dtype = out_dtype

    def forward(
        self,
        input: Tensor,
        target: Tensor,
        **step: Unpack[Step],
    ) -> Tensor:
        return hinge_embedding_loss(
            input,
            target,
            margin=self.margin,
            reduction=self.reduction,
            out_dtype=self.out_dtype,
            **step,
        )


class MarginRankingLoss(DropIn, nn.MarginRankingLoss):
    """torch's class, fused. See `gpuloss.functional.margin_ranking_loss`."""

    def __init__(
        self,
        margin: float = 0.0,
        size_average: bool | None = None,
        reduce: bool | None = None,
        reduction: str = "mean",
        *,
        out_dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(margin, size_average, reduce, reduction)
        self.out_dtype = out_dtype

    def forward(
        self,
        input1: Tensor,
        input2: Tensor,
        target: Tensor,
        **step: Unpack[Step],
    ) -> Tensor:
        return margin_ranking_loss(
            input1,
            input2,
            target,
            margin=self.margin,
            reduction=self.reduction,
            out_dtype=self.out_dtype,
            **step,
        )


class CosineEmbeddingLoss(DropIn, nn.CosineEmbeddingLoss):
    """torch's class, fused. See `gpuloss.functional.cosine_embedding_loss`."""

    def __init__(
        self,
        margin: float = 0.0,
        size_average: bool | None = None,
        reduce: bool | None = None,
        reduction: str = "mean",
        *,
        out_dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(margin, size_average, reduce, reduction)
        self.out_dtype = out_dtype

    def forward(
        self,
        input1: Tensor,
        input2: Tensor,
        target: Tensor,
        **step: Unpack[Step],
    ) -> Tensor:
        return cosine_embedding_loss(
            input1,
            input2,
            target,
            margin=self.margin,
            reduction=self.reduction,
            out_dtype=self.out_dtype,
            **step,
        )
