"""Margins of classes: hinges of each class's score against the others'."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from gpuloss._runtime import checks, dtypes
from gpuloss._runtime.dispatch import run
from gpuloss._runtime.formulas import (
    at_classes,
    check_classes,
    product,
    weights_at,
)
from gpuloss._runtime.keywords import Keywords, Step, Unpack
from gpuloss._runtime.loss import declare
from gpuloss._runtime.modules import DropIn
from gpuloss._runtime.public import public
from gpuloss._runtime.torch_functions import native
from gpuloss.losses.classes import not_indices

__all__ = ["MultiLabelMarginLoss", "MultiMarginLoss", "multi_margin_loss", "multilabel_margin_loss"]


def _multi_margin_terms(
    scores: Tensor, classes: Tensor, weight: Tensor | None, p: float, margin: float
) -> Tensor:
    check_classes(classes, scores.shape[-1], RuntimeError)
    own = torch.arange(scores.shape[-1], device=scores.device) == classes.unsqueeze(-1)
    shortfall = margin - at_classes(scores, classes).unsqueeze(-1) + scores
    hinges = torch.where(own, 0.0, shortfall).relu()
    terms = (hinges.square() if p == 2 else hinges).mean(-1)
    return terms if weight is None else terms * weights_at(weight, classes)


def _multilabel_margin_terms(scores: Tensor, lists: Tensor) -> Tensor:
    """Counts each score's active pairs by sorting, since all pairs would take C^2 numbers a row."""
    width = scores.shape[-1]
    in_list = (lists < 0).cumsum(-1) == 0
    classes = torch.where(in_list, lists, 0)
    check_classes(classes, width, RuntimeError)
    listed = torch.zeros_like(classes).scatter_add(-1, classes, in_list.long()) > 0
    others = torch.where(listed, -math.inf, scores).contiguous()
    floors = torch.where(in_list, scores.gather(-1, classes) - 1, math.inf).contiguous()
    below = torch.searchsorted(floors.detach().sort().values, others.detach())
    above = width - torch.searchsorted(others.detach().sort().values, floors.detach(), right=True)

    center = scores.detach().nan_to_num(0, 0, 0).mean(-1, keepdim=True)  # limits cancellation
    gained = product(below.to(scores.dtype) / width, others - center)
    lost = product(above.to(scores.dtype) / width, floors - center)
    has_pair = in_list[..., 0] & ~listed.all(-1)
    return torch.where(has_pair, (gained - lost).sum(-1), 0.0)


def _multi_margin_op(
    reduction: int,
    numbers: Sequence[float],
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
) -> Any:
    if target.numel() == 0:
        return None  # torch leaves the result unwritten
    return native.multi_margin_loss(input, target, int(numbers[0]), numbers[1], weight, reduction)


def _multilabel_margin_op(reduction: int, _: Sequence[float], input: Tensor, target: Tensor) -> Any:
    return None if target.numel() == 0 else native.multilabel_margin_loss(input, target, reduction)


MULTI_MARGIN = declare(
    "multi_margin",
    _multi_margin_terms,
    result_dtype=dtypes.first,
    torch_op=_multi_margin_op,
    floating=(0,),
)
MULTILABEL_MARGIN = declare(
    "multilabel_margin",
    _multilabel_margin_terms,
    result_dtype=dtypes.first,
    torch_op=_multilabel_margin_op,
    floating=(0,),
)


def _check_scores(shape: torch.Size) -> None:
    if len(shape) > 2 or (shape and shape[-1] == 0):
        raise RuntimeError(
            "Expected non-empty vector or matrix with optional 0-dim batch size, but got: "
            f"{list(shape)} as input"
        )


@public
def multi_margin_loss(
    input: Tensor,
    target: Tensor,
    p: int = 1,
    margin: float = 1.0,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    **keywords: Unpack[Keywords],
) -> Tensor:
    """sum(max(0, margin - input[target] + input[i])^p) / C over the other classes, as in torch.

    `input` is [N, C] or [C], and `target` has an int64 class for each row. `p` is 1 or 2. With
    `weight` [C], a row is multiplied by its class's.
    """
    code = checks.reduction(reduction, size_average, reduce)
    inputs = checks.tensors(MULTI_MARGIN, input, target, weight)
    if p != 1 and p != 2:
        raise ValueError(f"only p == 1 and p == 2 supported, but p is {p}")
    if weight is not None and weight.dim() != 1:
        raise ValueError(f"weight must be one-dimensional, but has shape {list(weight.shape)}")
    shape = input.shape
    _check_scores(shape)
    if len(shape) != 2 or target.shape != (shape[0],):
        rows = shape[0] if len(shape) == 2 else 1
        if target.dim() > 1 or target.numel() != rows:
            # In the words of both older and newer versions of torch.
            raise RuntimeError(
                f"inconsistent target size, expected {rows} but got {list(target.shape)}: the "
                "target tensor should be 1-D with size equal to the batch's. "
                f"Expected target size [{rows}], but got {list(target.shape)}"
            )
        inputs = (input.reshape(*target.shape, -1), *inputs[1:])
    if weight is not None:
        classes = inputs[0].shape[-1]
        if weight.shape[0] != classes:
            raise RuntimeError(
                f"inconsistent weight size, expected {classes} but got {list(weight.shape)}"
            )
        checks.constant("weight", weight)
    if target.dtype != torch.int64:
        raise not_indices(target)
    parameters = checks.parameters(MULTI_MARGIN, p=p, margin=margin)
    return run(MULTI_MARGIN, inputs, parameters, code, keywords)


@public
def multilabel_margin_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    **keywords: Unpack[Keywords],
) -> Tensor:
    """sum(max(0, 1 - input[j] + input[i])) / C over listed j and unlisted i, as in torch.

    `input` is [N, C] or [C]. `target` is int64 in that shape, and each of its rows lists classes,
    up to its first -1.
    """
    code = checks.reduction(reduction, size_average, reduce)
    inputs = checks.tensors(MULTILABEL_MARGIN, input, target)
    shape = input.shape
    _check_scores(shape)
    if len(shape) < 2 and target.dim() < 2 and target.numel() == input.numel():
        inputs = (input.reshape(-1), target.reshape(-1))
    elif target.shape != shape:
        raise RuntimeError(
            f"inconsistent target size: {list(target.shape)} for input of size: {list(shape)}"
        )
    if target.dtype != torch.int64:
        raise not_indices(target)
    return run(MULTILABEL_MARGIN, inputs, (), code, keywords)


class MultiMarginLoss(DropIn, nn.MultiMarginLoss):
    """torch's class, fused. See `gpuloss.functional.multi_margin_loss`."""

    def __init__(
        self,
        p: int = 1,
        margin: float = 1.0,
        weight: Tensor | None = None,
        size_average: bool | None = None,
        reduce: bool | None = None,
        reduction: str = "mean",
        *,
        out_dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(p, margin, weight, size_average, reduce, reduction)
        self.out_dtype = out_dtype

    def forward(
        self,
        input: Tensor,
        target: Tensor,
        **step: Unpack[Step],
    ) -> Tensor:
        return multi_margin_loss(
            input,
            target,
            p=self.p,
            margin=self.margin,
            weight=self.weight,
            reduction=self.reduction,
            out_dtype=self.out_dtype,
            **step,
        )


class MultiLabelMarginLoss(DropIn, nn.MultiLabelMarginLoss):
    """torch's class, fused. See `gpuloss.functional.multilabel_margin_loss`."""

    def __init__(
        self,
        size_average: bool | None = None,
        reduce: bool | None = None,
        reduction: str = "mean",
        *,
        out_dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(size_average, reduce, reduction)
        self.out_dtype = out_dtype

    def forward(
        self,
        input: Tensor,
        target: Tensor,
        **step: Unpack[Step],
    ) -> Tensor:
        return multilabel_margin_loss(
            input,
            target,
            reduction=self.reduction,
            out_dtype=self.out_dtype,
            **step,
        )
