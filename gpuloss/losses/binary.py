"""Binary classification: losses of two classes."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from gpuloss._runtime import checks, dtypes, torch_functions
from gpuloss._runtime.dispatch import as_tensor, run
from gpuloss._runtime.formulas import logistic_loss, product, softplus
from gpuloss._runtime.keywords import Keywords, Step, Unpack
from gpuloss._runtime.loss import OFF_THE_CPU, Loss, declare
from gpuloss._runtime.modules import DropIn
from gpuloss._runtime.public import public
from gpuloss._runtime.torch_functions import native

__all__ = [
    "BCELoss",
    "BCEWithLogitsLoss",
    "MultiLabelSoftMarginLoss",
    "SoftMarginLoss",
    "binary_cross_entropy",
    "binary_cross_entropy_with_logits",
    "multilabel_soft_margin_loss",
    "soft_margin_loss",
]


def _bce_op(
    reduction: int, _: Sequence[float], input: Tensor, target: Tensor, weight: Tensor | None = None
) -> Any:
    weight = None if weight is None else weight.expand(target.shape)
    return native.binary_cross_entropy(input, target, weight, reduction)


def _bce_with_logits_op(
    reduction: int, _: Sequence[float], input: Tensor, target: Tensor, weight: Tensor | None = None
) -> Tensor:
    return torch.binary_cross_entropy_with_logits(input, target, weight, None, reduction)


def _balanced_bce_with_logits_op(
    reduction: int,
    _: Sequence[float],
    input: Tensor,
    target: Tensor,
    pos_weight: Tensor,
    weight: Tensor | None = None,
) -> Tensor:
    return torch.binary_cross_entropy_with_logits(input, target, weight, pos_weight, reduction)


def _soft_margin_op(reduction: int, _: Sequence[float], input: Tensor, target: Tensor) -> Any:
    return None if target.requires_grad else native.soft_margin_loss(input, target, reduction)


_multilabel_soft_margin_loss: Any = torch_functions.unpatched("multilabel_soft_margin_loss")


def _multilabel_soft_margin_op(
    reduction: int, _: Sequence[float], input: Tensor, target: Tensor, weight: Tensor | None = None
) -> Any:
    """torch has this one in Python alone."""
    name = ("none", "mean", "sum")[reduction]
    return _multilabel_soft_margin_loss(input, target, weight, reduction=name)


def _bce_terms(probability: Tensor, target: Tensor) -> Tensor:
    """torch's op, whose derivatives have floors of their own."""
    terms: Tensor = _bce_op(0, (), *torch.broadcast_tensors(probability, target))
    return terms


def _bce_with_logits_terms(logit: Tensor, target: Tensor) -> Tensor:
    return logistic_loss(logit, 1 - target, target)


def _balanced_bce_with_logits_terms(logit: Tensor, target: Tensor, pos_weight: Tensor) -> Tensor:
    return logistic_loss(logit, 1 - target, product(target, pos_weight))


def _soft_margin_terms(logit: Tensor, sign: Tensor) -> Tensor:
    return softplus(-logit * sign)


def _multilabel_soft_margin_terms(
    logits: Tensor, target: Tensor, weight: Tensor | None, factor: float
) -> Tensor:
    terms = _bce_with_logits_terms(logits, target)
    return factor * (terms if weight is None else terms * weight).mean(-1)


_OF_LOGITS = {"result_dtype": dtypes.second, "floating": (0, 1), "nestings": ("(1)",)}
BCE = declare(
    "bce",
    _bce_terms,
    result_dtype=dtypes.first_two,
    torch_op=_bce_op,
    floating=(0, 1),
    nestings=("(0)",),
)
BCE_WITH_LOGITS = declare(
    "bce_with_logits", _bce_with_logits_terms, torch_op=_bce_with_logits_op, **_OF_LOGITS
)
BALANCED_BCE_WITH_LOGITS = declare(
    "balanced_bce_with_logits",
    _balanced_bce_with_logits_terms,
    torch_op=_balanced_bce_with_logits_op,
    **_OF_LOGITS,
)
SOFT_MARGIN = declare(
    "soft_margin",
    _soft_margin_terms,
    result_dtype=dtypes.first,
    torch_op=_soft_margin_op,
    floating=(0,),
    nestings=("(0)",),
)
MULTILABEL_SOFT_MARGIN = declare(
    "multilabel_soft_margin",
    _multilabel_soft_margin_terms,
    result_dtype=dtypes.promoted,
    torch_op=_multilabel_soft_margin_op,
    autocast=OFF_THE_CPU,
    floating=(0,),
)


def _weighted_pair(loss: Loss, *arguments: Tensor | None) -> tuple[Tensor, ...]:
    inputs = checks.tensors(loss, *arguments)
    input, target = inputs[0], inputs[1]
    if target.shape != input.shape:
        raise ValueError(
            f"Target size ({target.shape}) must be the same as input size ({input.shape})"
        )
    for index in range(2, len(inputs)):
        checks.broadcasts_to_input(loss.input_names[index], inputs[index], input)
        checks.constant(loss.input_names[index], inputs[index])
    return inputs


@public
def binary_cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    **keywords: Unpack[Keywords],
) -> Tensor:
    """-(target log(input) + (1 - target) log(1 - input)), as in torch.

    `input` holds probabilities, and each logarithm has a floor of -100. `target` has the input's
    shape, and the factor `weight` broadcasts to it. It raises under CUDA's autocast.
    """
    code = checks.reduction(reduction, size_average, reduce)
    inputs = _weighted_pair(BCE, input, target, weight)
    if input.is_cuda and torch.is_autocast_enabled("cuda"):
        raise RuntimeError(
            "As in torch, binary_cross_entropy and BCELoss are unsafe to autocast: half "
            "probabilities round to 0 and 1. Pass the logits to binary_cross_entropy_with_logits."
        )
    return run(BCE, inputs, (), code, keywords)


@public
def binary_cross_entropy_with_logits(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    pos_weight: Tensor | None = None,
    **keywords: Unpack[Keywords],
) -> Tensor:
    """`binary_cross_entropy` of sigmoid(input) without its floor, as in torch.

    `target` has the input's shape, and the result has the target's dtype. `weight` multiplies a
    term, and `pos_weight` its positive part. Both broadcast to the input.
    """
    code = checks.reduction(reduction, size_average, reduce)
    if pos_weight is None:
        loss, inputs = BCE_WITH_LOGITS, _weighted_pair(BCE_WITH_LOGITS, input, target, weight)
    else:
        loss = BALANCED_BCE_WITH_LOGITS
        inputs = _weighted_pair(loss, input, target, pos_weight, weight)
    return run(loss, inputs, (), code, keywords)


@public
def soft_margin_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    **keywords: Unpack[Keywords],
) -> Tensor:
    """log(1 + exp(-target * input)), as in torch.

    `target` holds 1 or -1, and broadcasts to the input.
    """
    code = checks.reduction(reduction, size_average, reduce)
    inputs = checks.tensors(SOFT_MARGIN, input, target)
    checks.broadcasts_to_input("target", target, input)
    return run(SOFT_MARGIN, inputs, (), code, keywords)


@public
def multilabel_soft_margin_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    **keywords: Unpack[Keywords],
) -> Tensor:
    """The mean over the last axis of the cross-entropy of sigmoid(input), as in torch.

    `input` and `target` are [N, C], with 0 or 1 in `target`. `weight` [C] has a factor per class.
    """
    code = checks.reduction(reduction, size_average, reduce)
    loss = MULTILABEL_SOFT_MARGIN
    if isinstance(weight, (int, float)):
        weight = as_tensor(weight, dtypes.arithmetic(input.dtype), input.device)
    inputs = checks.tensors(loss, input, target, weight)
    if input.dim() == 0:
        raise IndexError("input needs an axis of classes, but has no dimensions")
    dim, factor = -1, 1.0
    if weight is not None or not checks.same_shape(target.shape, input.shape):
        # torch takes the axis and the number of classes from the input as it was given.
        shape = checks.broadcast_shape(loss.input_names, inputs)
        dim = input.dim() - 1 - len(shape)
        if shape[dim] != input.shape[-1]:
            factor = shape[dim] / input.shape[-1] if input.shape[-1] else math.nan
    return run(loss, inputs, checks.parameters(loss, factor=factor), code, keywords, dim)


class BCELoss(DropIn, nn.BCELoss):
    """torch's class, fused. See `gpuloss.functional.binary_cross_entropy`."""

    def __init__(
        self,
        weight: Tensor | None = None,
        size_average: bool | None = None,
        reduce: bool | None = None,
        reduction: str = "mean",
        *,
        out_dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(weight, size_average, reduce, reduction)
        self.out_dtype = out_dtype

    def forward(
        self,
        input: Tensor,
        target: Tensor,
        **step: Unpack[Step],
    ) -> Tensor:
        return binary_cross_entropy(
            input,
            target,
            weight=self.weight,
            reduction=self.reduction,
            out_dtype=self.out_dtype,
            **step,
        )


class BCEWithLogitsLoss(DropIn, nn.BCEWithLogitsLoss):
    """torch's class, fused. See `gpuloss.functional.binary_cross_entropy_with_logits`."""

    def __init__(
        self,
        weight: Tensor | None = None,
        size_average: bool | None = None,
        reduce: bool | None = None,
        reduction: str = "mean",
        pos_weight: Tensor | None = None,
        *,
        out_dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(weight, size_average, reduce, reduction, pos_weight)
        self.out_dtype = out_dtype

    def forward(
        self,
        input: Tensor,
        target: Tensor,
        **step: Unpack[Step],
    ) -> Tensor:
        return binary_cross_entropy_with_logits(
            input,
            target,
            weight=self.weight,
            reduction=self.reduction,
            pos_weight=self.pos_weight,
            out_dtype=self.out_dtype,
            **step,
        )


class SoftMarginLoss(DropIn, nn.SoftMarginLoss):
    """torch's class, fused. See `gpuloss.functional.soft_margin_loss`."""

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
        return soft_margin_loss(
            input,
            target,
            reduction=self.reduction,
            out_dtype=self.out_dtype,
            **step,
        )


class MultiLabelSoftMarginLoss(DropIn, nn.MultiLabelSoftMarginLoss):
    """torch's class, fused. See `gpuloss.functional.multilabel_soft_margin_loss`."""

    def __init__(
        self,
        weight: Tensor | None = None,
        size_average: bool | None = None,
        reduce: bool | None = None,
        reduction: str = "mean",
        *,
        out_dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(weight, size_average, reduce, reduction)
        self.out_dtype = out_dtype

    def forward(
        self,
        input: Tensor,
        target: Tensor,
        **step: Unpack[Step],
    ) -> Tensor:
        return multilabel_soft_margin_loss(
            input,
            target,
            weight=self.weight,
            reduction=self.reduction,
            out_dtype=self.out_dtype,
            **step,
        )
