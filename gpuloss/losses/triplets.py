"""Triplets: margin losses of an anchor, a positive and a negative."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from gpuloss._runtime import checks, dtypes
from gpuloss._runtime.dispatch import reduce_terms, refuse_if_native, run
from gpuloss._runtime.formulas import hinge
from gpuloss._runtime.keywords import Keywords, Step, Unpack
from gpuloss._runtime.loss import OFF_THE_CPU, Loss, declare
from gpuloss._runtime.modules import DropIn
from gpuloss._runtime.public import public
from gpuloss.losses.margins import BROADCAST_FEATURES

__all__ = [
    "TripletMarginLoss",
    "TripletMarginWithDistanceLoss",
    "triplet_margin_loss",
    "triplet_margin_with_distance_loss",
]


def _triplet_hinge(near: Tensor, far: Tensor, swapped: Tensor | None, margin: float) -> Tensor:
    return hinge(margin + (near - (far if swapped is None else torch.minimum(far, swapped))))


def _triplet_margin_terms(
    anchor: Tensor,
    positive: Tensor,
    negative: Tensor,
    margin: float,
    p: float,
    eps: float,
    swap: float,
) -> Tensor:
    def distance(first: Tensor, second: Tensor) -> Tensor:
        norm: Tensor = torch.linalg.vector_norm(first - second + eps, p, -1)
        return norm

    swapped = distance(positive, negative) if swap else None
    return _triplet_hinge(distance(anchor, positive), distance(anchor, negative), swapped, margin)


def _triplet_margin_op(
    reduction: int, numbers: Sequence[float], anchor: Tensor, positive: Tensor, negative: Tensor
) -> Tensor:
    margin, p, eps, swap = numbers
    return torch.triplet_margin_loss(
        anchor, positive, negative, margin, p, eps, bool(swap), reduction
    )


def _triplet_with_distance_op(reduction: int, numbers: Sequence[float], *inputs: Tensor) -> Tensor:
    """Autocast leaves this one alone on the CPU."""
    with torch.autocast("cpu", enabled=False):
        return _triplet_margin_op(reduction, numbers, *inputs)


TRIPLET_MARGIN = declare(
    "triplet_margin",
    _triplet_margin_terms,
    result_dtype=dtypes.promoted,
    torch_op=_triplet_margin_op,
)
TRIPLET_WITH_DISTANCE = replace(
    TRIPLET_MARGIN, autocast=OFF_THE_CPU, torch_op=_triplet_with_distance_op
)


def _check_triplet(anchor: Tensor, positive: Tensor, negative: Tensor, margin: float) -> None:
    checks.tensors(TRIPLET_MARGIN, anchor, positive, negative)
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
    keywords: Keywords,
) -> Tensor:
    if inputs[0].dim() == 0:
        inputs = tuple(tensor[None] for tensor in inputs)
    widths = [tensor.shape[-1] for tensor in inputs]
    gap = BROADCAST_FEATURES if widths.count(1) == 2 else None
    return run(loss, inputs, parameters, code, keywords, gap=gap)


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
    **keywords: Unpack[Keywords],
) -> Tensor:
    """max(0, margin + d(anchor, positive) - d(anchor, negative)), as in torch.

    d(x, y) is the p-norm of x - y + eps along the last axis. With `swap`, d(positive, negative)
    replaces the second distance where it is smaller. The three inputs are [..., D], with the same
    number of axes, and `margin` must be positive.
    """
    code = checks.reduction(reduction, size_average, reduce)
    margin = checks.number("margin", margin)
    _check_triplet(anchor, positive, negative, margin)
    parameters = checks.parameters(TRIPLET_MARGIN, margin=margin, p=p, eps=eps, swap=bool(swap))
    return _run_triplet(TRIPLET_MARGIN, (anchor, positive, negative), parameters, code, keywords)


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
    **keywords: Unpack[Keywords],
) -> Tensor:
    """`triplet_margin_loss` with `distance_function` as d, as in torch.

    It is fused for the default, which is the Euclidean distance, and for a plain
    `torch.nn.PairwiseDistance`. Any other distance runs in torch ops.
    """
    code = checks.reduction(reduction)
    learned = isinstance(margin, Tensor)
    margin = margin if learned else checks.number("margin", margin)
    _check_triplet(anchor, positive, negative, margin)
    norm = _norm_of(distance_function)
    if norm is not None and not learned:
        inputs, (p, eps) = (anchor, positive, negative), norm
        parameters = checks.parameters(TRIPLET_MARGIN, margin=margin, p=p, eps=eps, swap=bool(swap))
        return _run_triplet(TRIPLET_WITH_DISTANCE, inputs, parameters, code, keywords)

    reason = "its margin is a tensor" if learned else "it has its own distance_function"
    refuse_if_native("triplet_margin_with_distance", reason)
    if distance_function is None:
        distance_function = torch.pairwise_distance
    near, far = distance_function(anchor, positive), distance_function(anchor, negative)
    terms = _triplet_hinge(
        near, far, distance_function(positive, negative) if swap else None, margin
    )
    return reduce_terms(terms, code, keywords)


class TripletMarginLoss(DropIn, nn.TripletMarginLoss):
    """torch's class, fused. See `gpuloss.functional.triplet_margin_loss`."""

    def __init__(
        self,
        margin: float = 1.0,
        p: float = 2.0,
        eps: float = 1e-06,
        swap: bool = False,
        size_average: bool | None = None,
        reduce: bool | None = None,
        reduction: str = "mean",
        *,
        out_dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(margin, p, eps, swap, size_average, reduce, reduction)
        self.out_dtype = out_dtype

    def forward(
        self,
        anchor: Tensor,
        positive: Tensor,
        negative: Tensor,
        **step: Unpack[Step],
    ) -> Tensor:
        return triplet_margin_loss(
            anchor,
            positive,
            negative,
            margin=self.margin,
            p=self.p,
            eps=self.eps,
            swap=self.swap,
            reduction=self.reduction,
            out_dtype=self.out_dtype,
            **step,
        )


class TripletMarginWithDistanceLoss(DropIn, nn.TripletMarginWithDistanceLoss):
    """torch's class, fused for its pairwise distance. See
    `gpuloss.functional.triplet_margin_with_distance_loss`."""

    def __init__(
        self,
        *,
        distance_function: Callable[[Tensor, Tensor], Tensor] | None = None,
        margin: float = 1.0,
        swap: bool = False,
        reduction: str = "mean",
        out_dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(
            distance_function=distance_function, margin=margin, swap=swap, reduction=reduction
        )
        self.out_dtype = out_dtype

    def forward(
        self,
        anchor: Tensor,
        positive: Tensor,
        negative: Tensor,
        **step: Unpack[Step],
    ) -> Tensor:
        return triplet_margin_with_distance_loss(
            anchor,
            positive,
            negative,
            distance_function=self.distance_function,
            margin=self.margin,
            swap=self.swap,
            reduction=self.reduction,
            out_dtype=self.out_dtype,
            **step,
        )
