"""Margin losses of distances, rankings and embeddings."""

from collections.abc import Callable

import torch
from torch import Tensor

from gpuloss import _checks
from gpuloss._dispatch import reduce_terms, refuse_if_native, run
from gpuloss._public import public
from gpuloss._table import (
    COSINE_EMBEDDING,
    HINGE_EMBEDDING,
    MARGIN_RANKING,
    TRIPLET_MARGIN,
    TRIPLET_WITH_DISTANCE,
    Loss,
)
from gpuloss.reference.rowwise import triplet_hinge

_BROADCAST_FEATURES = "torch takes a norm before it broadcasts the last axis"


@public
def hinge_embedding_loss(
    input: Tensor,
    target: Tensor,
    margin: float = 1.0,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    *,
    mask: Tensor | None = None,
    divisor: Tensor | float | None = None,
    out_dtype: torch.dtype | None = None,
    expect_grad: Tensor | float | None = None,
) -> Tensor:
    """`input` where the target is 1, and max(0, margin - input) where it is -1, as in torch."""
    code = _checks.reduction(reduction, size_average, reduce)
    inputs = _checks.tensors(HINGE_EMBEDDING, input, target)
    parameters = (_checks.number("margin", margin),)
    return run(HINGE_EMBEDDING, inputs, parameters, code, mask, divisor, out_dtype, expect_grad)


@public
def margin_ranking_loss(
    input1: Tensor,
    input2: Tensor,
    target: Tensor,
    margin: float = 0,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    *,
    mask: Tensor | None = None,
    divisor: Tensor | float | None = None,
    out_dtype: torch.dtype | None = None,
    expect_grad: Tensor | float | None = None,
) -> Tensor:
    """max(0, margin - target * (input1 - input2)), as in torch."""
    code = _checks.reduction(reduction, size_average, reduce)
    inputs = _checks.tensors(MARGIN_RANKING, input1, input2, target)
    if not input1.dim() == input2.dim() == target.dim():
        raise RuntimeError(
            "margin_ranking_loss : All input tensors should have same dimension, but input1 has "
            f"shape {list(input1.shape)}, input2 {list(input2.shape)} and "
            f"target {list(target.shape)}"
        )
    return run(
        MARGIN_RANKING,
        inputs,
        (_checks.number("margin", margin),),
        code,
        mask,
        divisor,
        out_dtype,
        expect_grad,
    )


@public
def cosine_embedding_loss(
    input1: Tensor,
    input2: Tensor,
    target: Tensor,
    margin: float = 0,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    *,
    mask: Tensor | None = None,
    divisor: Tensor | float | None = None,
    out_dtype: torch.dtype | None = None,
    expect_grad: Tensor | float | None = None,
) -> Tensor:
    """1 - cos where the target is 1, max(0, cos - margin) where it is -1, else 0, as in torch."""
    code = _checks.reduction(reduction, size_average, reduce)
    _checks.tensors(COSINE_EMBEDDING, input1, input2, target)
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
        rows, _ = _checks.broadcast_shape(("a column of input1", "of input2", "target"), columns)
        input1 = input1.expand(rows, -1)
    inputs = (input1, input2, target.detach() if target.requires_grad else target)
    gap = _BROADCAST_FEATURES if shape[-1] != input2.shape[-1] else None
    parameters = (_checks.number("margin", margin),)
    return run(
        COSINE_EMBEDDING, inputs, parameters, code, mask, divisor, out_dtype, expect_grad, gap=gap
    )


def _check_triplet(anchor: Tensor, positive: Tensor, negative: Tensor, margin: float) -> None:
    _checks.tensors(TRIPLET_MARGIN, anchor, positive, negative)
    if margin <= 0:
        raise ValueError(f"margin must be greater than 0, got {margin}")
    if not anchor.dim() == positive.dim() == negative.dim():
        raise RuntimeError(
            "The anchor, positive, and negative tensors are expected to have the same number of "
            f"dimensions, but got: anchor {anchor.dim()}D, positive {positive.dim()}D, and "
            f"negative {negative.dim()}D inputs"
        )


def _run_triplet(
    loss: Loss,
    inputs: tuple[Tensor, ...],
    parameters: tuple[float, ...],
    code: int,
    mask: Tensor | None,
    divisor: Tensor | float | None,
    out_dtype: torch.dtype | None,
    expect_grad: Tensor | float | None,
) -> Tensor:
    if inputs[0].dim() == 0:
        inputs = tuple(tensor[None] for tensor in inputs)
    widths = [tensor.shape[-1] for tensor in inputs]
    gap = _BROADCAST_FEATURES if widths.count(1) == 2 else None
    return run(loss, inputs, parameters, code, mask, divisor, out_dtype, expect_grad, gap=gap)


@public
def triplet_margin_loss(
    anchor: Tensor,
    positive: Tensor,
    negative: Tensor,
    margin: float = 1.0,
    p: float = 2,
    eps: float = 1e-6,
    swap: bool = False,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    *,
    mask: Tensor | None = None,
    divisor: Tensor | float | None = None,
    out_dtype: torch.dtype | None = None,
    expect_grad: Tensor | float | None = None,
) -> Tensor:
    """max(0, margin + d(anchor, positive) - d(anchor, negative)), as in torch.

    d(x, y) is the p-norm of x - y + eps along the last axis. With `swap`, d(positive, negative)
    replaces the second distance where it is smaller.
    """
    code = _checks.reduction(reduction, size_average, reduce)
    margin = _checks.number("margin", margin)
    _check_triplet(anchor, positive, negative, margin)
    parameters = (margin, _checks.number("p", p), _checks.number("eps", eps), 1.0 if swap else 0.0)
    return _run_triplet(
        TRIPLET_MARGIN,
        (anchor, positive, negative),
        parameters,
        code,
        mask,
        divisor,
        out_dtype,
        expect_grad,
    )


def _norm_of(distance: Callable[[Tensor, Tensor], Tensor] | None) -> tuple[float, float] | None:
    """p and eps, if the distance is torch's pairwise one."""
    if distance is None or distance is torch.pairwise_distance:
        return 2.0, 1e-6
    if type(distance) is not torch.nn.PairwiseDistance or distance.keepdim:
        return None
    hooked = distance._forward_hooks or distance._forward_pre_hooks or distance._backward_hooks
    return None if hooked else (float(distance.norm), float(distance.eps))


@public
def triplet_margin_with_distance_loss(
    anchor: Tensor,
    positive: Tensor,
    negative: Tensor,
    *,
    distance_function: Callable[[Tensor, Tensor], Tensor] | None = None,
    margin: float = 1.0,
    swap: bool = False,
    reduction: str = "mean",
    mask: Tensor | None = None,
    divisor: Tensor | float | None = None,
    out_dtype: torch.dtype | None = None,
    expect_grad: Tensor | float | None = None,
) -> Tensor:
    """`triplet_margin_loss` with any distance. It is fused for torch's pairwise distance."""
    code = _checks.reduction(reduction)
    learned = isinstance(margin, Tensor)
    margin = margin if learned else _checks.number("margin", margin)
    _check_triplet(anchor, positive, negative, margin)
    norm = _norm_of(distance_function)
    if norm is not None and not learned:
        inputs, parameters = (anchor, positive, negative), (margin, *norm, 1.0 if swap else 0.0)
        return _run_triplet(
            TRIPLET_WITH_DISTANCE, inputs, parameters, code, mask, divisor, out_dtype, expect_grad
        )

    reason = "its margin is a tensor" if learned else "it has its own distance_function"
    refuse_if_native("triplet_margin_with_distance", reason)
    if distance_function is None:
        distance_function = torch.pairwise_distance
    near, far = distance_function(anchor, positive), distance_function(anchor, negative)
    terms = triplet_hinge(
        near, far, distance_function(positive, negative) if swap else None, margin
    )
    return reduce_terms(terms, code, mask, divisor, out_dtype, expect_grad)
