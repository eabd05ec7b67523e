"""Losses of two classes."""

import math

import torch
from torch import Tensor

from gpuloss import _checks, _dtypes
from gpuloss._dispatch import as_tensor, run
from gpuloss._public import public
from gpuloss._table import (
    BALANCED_BCE_WITH_LOGITS,
    BCE,
    BCE_WITH_LOGITS,
    MULTILABEL_SOFT_MARGIN,
    SOFT_MARGIN,
    Loss,
)


def _weighted_pair(loss: Loss, *arguments: Tensor | None) -> tuple[Tensor, ...]:
    inputs = _checks.tensors(loss, *arguments)
    input, target = inputs[0], inputs[1]
    if target.shape != input.shape:
        raise ValueError(
            f"Target size ({target.shape}) must be the same as input size ({input.shape})"
        )
    for index in range(2, len(inputs)):
        _checks.broadcasts_to_input(loss.input_names[index], inputs[index], input)
        _checks.constant(loss.input_names[index], inputs[index])
    return inputs


@public
def binary_cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    *,
    mask: Tensor | None = None,
    divisor: Tensor | float | None = None,
    out_dtype: torch.dtype | None = None,
    expect_grad: Tensor | float | None = None,
) -> Tensor:
    """The cross-entropy of probabilities, with torch's floor of -100 on each logarithm."""
    code = _checks.reduction(reduction, size_average, reduce)
    inputs = _weighted_pair(BCE, input, target, weight)
    if input.is_cuda and torch.is_autocast_enabled("cuda"):
        raise RuntimeError(
            "As in torch, binary_cross_entropy and BCELoss are unsafe to autocast: half "
            "probabilities round to 0 and 1. Pass the logits to binary_cross_entropy_with_logits."
        )
    return run(BCE, inputs, (), code, mask, divisor, out_dtype, expect_grad)


@public
def binary_cross_entropy_with_logits(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    pos_weight: Tensor | None = None,
    *,
    mask: Tensor | None = None,
    divisor: Tensor | float | None = None,
    out_dtype: torch.dtype | None = None,
    expect_grad: Tensor | float | None = None,
) -> Tensor:
    """The cross-entropy of sigmoid(input), as in torch. The result has the target's dtype."""
    code = _checks.reduction(reduction, size_average, reduce)
    if pos_weight is None:
        loss, inputs = BCE_WITH_LOGITS, _weighted_pair(BCE_WITH_LOGITS, input, target, weight)
    else:
        loss = BALANCED_BCE_WITH_LOGITS
        inputs = _weighted_pair(loss, input, target, pos_weight, weight)
    return run(loss, inputs, (), code, mask, divisor, out_dtype, expect_grad)


@public
def soft_margin_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    *,
    mask: Tensor | None = None,
    divisor: Tensor | float | None = None,
    out_dtype: torch.dtype | None = None,
    expect_grad: Tensor | float | None = None,
) -> Tensor:
    """log(1 + exp(-target * input)), as in torch."""
    code = _checks.reduction(reduction, size_average, reduce)
    inputs = _checks.tensors(SOFT_MARGIN, input, target)
    _checks.broadcasts_to_input("target", target, input)
    return run(SOFT_MARGIN, inputs, (), code, mask, divisor, out_dtype, expect_grad)


@public
def multilabel_soft_margin_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    *,
    mask: Tensor | None = None,
    divisor: Tensor | float | None = None,
    out_dtype: torch.dtype | None = None,
    expect_grad: Tensor | float | None = None,
) -> Tensor:
    """The mean over the last axis of the cross-entropy of sigmoid(input), as in torch."""
    code = _checks.reduction(reduction, size_average, reduce)
    loss = MULTILABEL_SOFT_MARGIN
    if isinstance(weight, (int, float)):
        weight = as_tensor(weight, _dtypes.arithmetic(input.dtype), input.device)
    inputs = _checks.tensors(loss, input, target, weight)
    if input.dim() == 0:
        raise IndexError("input needs an axis of classes, but has no dimensions")
    dim, factor = -1, 1.0
    if weight is not None or not _checks.same_shape(target.shape, input.shape):
        # torch takes the axis and the number of classes from the input as it was given.
        shape = _checks.broadcast_shape(loss.input_names, inputs)
        dim = input.dim() - 1 - len(shape)
        if shape[dim] != input.shape[-1]:
            factor = shape[dim] / input.shape[-1] if input.shape[-1] else math.nan
    return run(loss, inputs, (factor,), code, mask, divisor, out_dtype, expect_grad, dim)
