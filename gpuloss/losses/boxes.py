"""Boxes: 1 - IoU of pairs, alone or with a penalty that has a slope where they are apart."""

import math
from collections.abc import Callable
from typing import ClassVar

import torch
from torch import Tensor

from gpuloss._runtime import checks
from gpuloss._runtime.dispatch import run
from gpuloss._runtime.keywords import Keywords, Step, Unpack
from gpuloss._runtime.loss import declare
from gpuloss._runtime.modules import OwnLoss
from gpuloss._runtime.public import public

__all__ = [
    "BoxIoULoss",
    "CompleteBoxIoULoss",
    "DistanceBoxIoULoss",
    "GeneralizedBoxIoULoss",
    "box_iou_loss",
    "complete_box_iou_loss",
    "distance_box_iou_loss",
    "generalized_box_iou_loss",
]

# As in box_iou.h.
_PLAIN, _GENERALIZED, _DISTANCE, _COMPLETE = range(4)
_CORNERS, _CORNER_AND_SIZE, _CENTRE_AND_SIZE = range(3)
_FORMATS = {"xyxy": _CORNERS, "xywh": _CORNER_AND_SIZE, "cxcywh": _CENTRE_AND_SIZE}


def _ratio(numerator: Tensor, denominator: Tensor) -> Tensor:
    is_zero = denominator == 0
    return torch.where(is_zero, 0.0, numerator / torch.where(is_zero, 1.0, denominator))


def _area(sizes: Tensor) -> Tensor:
    return sizes[..., 0] * sizes[..., 1]


def _ends(boxes: Tensor, format: float) -> tuple[Tensor, Tensor]:
    first, second = boxes[..., :2], boxes[..., 2:]
    low = first - second / 2 if format == _CENTRE_AND_SIZE else first
    return low, second if format == _CORNERS else low + second


def _angle(sizes: Tensor) -> Tensor:
    """atan(width / height), with its slopes for a flat box too."""
    width, height = sizes.unbind(-1)
    sign = torch.where(height < 0, -1.0, 1.0)
    is_point = (width == 0) & (height == 0)
    return torch.atan2(*(torch.where(is_point, i, sign * x) for i, x in enumerate((width, height))))


def _box_iou_terms(
    boxes1: Tensor, boxes2: Tensor, weight: Tensor | None, kind: float, format: float, eps: float
) -> Tensor:
    wide = boxes1.dtype if boxes1.is_mps else torch.float64
    (low1, high1), (low2, high2) = (_ends(boxes.to(wide), format) for boxes in (boxes1, boxes2))
    overlap = torch.minimum(high1, high2) - torch.maximum(low1, low2)
    hull = torch.maximum(high1, high2) - torch.minimum(low1, low2)
    shared = _area(torch.where((overlap > 0).all(-1, keepdim=True), overlap, 0.0))
    joint = _area(high1 - low1) + _area(high2 - low2) - shared
    terms = miss = 1 - _ratio(shared, joint + eps)
    if kind == _GENERALIZED:
        terms = terms + _ratio(_area(hull) - joint, _area(hull) + eps)
    if kind >= _DISTANCE:
        apart = (low1 - low2 + (high1 - high2)) / 2
        terms = terms + _ratio(apart.square().sum(-1), hull.square().sum(-1) + eps)
    if kind == _COMPLETE:
        mismatch = (2 / math.pi * (_angle(high1 - low1) - _angle(high2 - low2))).square()
        terms = terms + _ratio(mismatch, miss + mismatch + eps).detach() * mismatch
    return terms if weight is None else terms * weight[..., 0]


BOX_IOU = declare("box_iou", _box_iou_terms)


def _run(
    kind: int,
    given: tuple[Tensor, Tensor, Tensor | None],
    reduction: str,
    eps: float,
    format: str,
    keywords: Keywords,
) -> Tensor:
    code = checks.reduction(reduction)
    if not isinstance(format, str) or format not in _FORMATS:
        raise ValueError(f"format must be 'xyxy', 'xywh' or 'cxcywh', but is {format!r}")
    parameters = checks.parameters(BOX_IOU, kind=kind, format=_FORMATS[format], eps=eps)
    inputs = checks.tensors(BOX_IOU, *given)
    for name, boxes in zip(BOX_IOU.input_names, inputs[:2], strict=False):
        if boxes.dim() == 0 or boxes.shape[-1] != 4:
            raise ValueError(f"{name} must have the shape [..., 4], but has {list(boxes.shape)}")
    if len(inputs) > 2:
        pairs = checks.broadcast_shape(BOX_IOU.input_names, inputs[:2])[:-1]
        if not checks.fits(inputs[2].shape, pairs):
            raise ValueError(
                f"weight has shape {list(inputs[2].shape)}, which does not broadcast to the "
                f"pairs of boxes, {pairs}"
            )
        checks.same_device("weight", inputs[2], "boxes1", inputs[0])
        inputs = (*inputs[:2], inputs[2].to(inputs[0].device).unsqueeze(-1))
    return run(BOX_IOU, inputs, parameters, code, keywords)


@public
def box_iou_loss(
    boxes1: Tensor,
    boxes2: Tensor,
    reduction: str = "none",
    eps: float = 0.0,
    *,
    format: str = "xyxy",
    weight: Tensor | None = None,
    **keywords: Unpack[Keywords],
) -> Tensor:
    """1 - intersection / union of each box of `boxes1` and its match in `boxes2`, both [..., 4].

    `format` is "xyxy", "xywh" or "cxcywh", as in torchvision. `eps` is added to each denominator,
    and 0 / 0 is 0. `weight` is a factor for each pair, and "mean" divides by the pairs.
    """
    return _run(_PLAIN, (boxes1, boxes2, weight), reduction, eps, format, keywords)


@public
def generalized_box_iou_loss(
    boxes1: Tensor,
    boxes2: Tensor,
    reduction: str = "none",
    eps: float = 0.0,
    *,
    format: str = "xyxy",
    weight: Tensor | None = None,
    **keywords: Unpack[Keywords],
) -> Tensor:
    """`box_iou_loss`, plus the share of the box around both that neither covers."""
    return _run(_GENERALIZED, (boxes1, boxes2, weight), reduction, eps, format, keywords)


@public
def distance_box_iou_loss(
    boxes1: Tensor,
    boxes2: Tensor,
    reduction: str = "none",
    eps: float = 0.0,
    *,
    format: str = "xyxy",
    weight: Tensor | None = None,
    **keywords: Unpack[Keywords],
) -> Tensor:
    """`box_iou_loss`, plus (distance of the centres / diagonal of the box around both)^2."""
    return _run(_DISTANCE, (boxes1, boxes2, weight), reduction, eps, format, keywords)


@public
def complete_box_iou_loss(
    boxes1: Tensor,
    boxes2: Tensor,
    reduction: str = "none",
    eps: float = 0.0,
    *,
    format: str = "xyxy",
    weight: Tensor | None = None,
    **keywords: Unpack[Keywords],
) -> Tensor:
    """`distance_box_iou_loss`, plus a v, where v = (2 / pi (angle1 - angle2))^2.

    A box's angle is atan(width / height), and a point's is 0. The trade-off a = v / (1 - IoU + v)
    is a constant for the gradient.
    """
    return _run(_COMPLETE, (boxes1, boxes2, weight), reduction, eps, format, keywords)


class _BoxLoss(OwnLoss):
    function: ClassVar[Callable[..., Tensor]]

    def __init__(
        self,
        reduction: str = "none",
        eps: float = 0.0,
        *,
        format: str = "xyxy",
        out_dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(reduction=reduction, out_dtype=out_dtype)
        self.eps, self.format = eps, format

    def forward(
        self, boxes1: Tensor, boxes2: Tensor, *, weight: Tensor | None = None, **step: Unpack[Step]
    ) -> Tensor:
        options = {"eps": self.eps, "format": self.format, **self.settings()}
        return type(self).function(boxes1, boxes2, weight=weight, **options, **step)


class BoxIoULoss(_BoxLoss):
    """1 - IoU of pairs of boxes. See `gpuloss.functional.box_iou_loss`."""

    function = staticmethod(box_iou_loss)


class GeneralizedBoxIoULoss(_BoxLoss):
    """The GIoU loss. See `gpuloss.functional.generalized_box_iou_loss`."""

    function = staticmethod(generalized_box_iou_loss)


class DistanceBoxIoULoss(_BoxLoss):
    """The DIoU loss. See `gpuloss.functional.distance_box_iou_loss`."""

    function = staticmethod(distance_box_iou_loss)


class CompleteBoxIoULoss(_BoxLoss):
    """The CIoU loss. See `gpuloss.functional.complete_box_iou_loss`."""

    function = staticmethod(complete_box_iou_loss)
