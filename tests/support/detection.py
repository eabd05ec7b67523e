"""Cases whose shapes the table's tests cannot vary: boxes, and a class for each row of sigmoids."""

import math
from functools import partial

import torch
import torch.nn.functional as F
from table import Case, normal, positive, probabilities, sigmoid_focal

import gpuloss
from gpuloss import functional as G
from gpuloss.integrations import _segmentation


def boxes(shape):
    """As corners. About half of all pairs overlap."""
    low = normal((*shape[:-1], 2)) / 2
    return torch.cat([low, low + positive(low.shape)], -1)


def box_weights(shape):
    return positive(shape[:-1])


def box_loss(kind, boxes1, boxes2, weight=1.0, eps=0.0, reduction=None):
    (x1, y1, x2, y2), (u1, v1, u2, v2) = boxes1.unbind(-1), boxes2.unbind(-1)
    shared = (x2.minimum(u2) - x1.maximum(u1)).relu() * (y2.minimum(v2) - y1.maximum(v1)).relu()
    union = (x2 - x1) * (y2 - y1) + (u2 - u1) * (v2 - v1) - shared
    width, height = x2.maximum(u2) - x1.minimum(u1), y2.maximum(v2) - y1.minimum(v1)
    miss = 1 - shared / (union + eps)
    apart = ((x1 + x2 - u1 - u2) ** 2 + (y1 + y2 - v1 - v2) ** 2) / 4 / (width**2 + height**2 + eps)
    v = 4 / math.pi**2 * (((x2 - x1) / (y2 - y1)).atan() - ((u2 - u1) / (v2 - v1)).atan()) ** 2
    penalties = {
        "plain": 0,
        "generalized": (width * height - union) / (width * height + eps),
        "distance": apart,
        "complete": apart + (v / (miss + v + eps)).detach() * v,
    }
    return (miss + penalties[kind]) * weight


def box_case(kind, function, module, weighted=False, **options):
    makers, named = (boxes, boxes, *[box_weights] * weighted), ("weight",) * weighted
    name, oracle = kind + "_weighted" * weighted, partial(box_loss, kind)
    options["reduction"] = "mean"
    return Case(name, "rowwise", function, module, makers, options, oracle, named=named)


BOXES = [
    box_case("plain", G.box_iou_loss, gpuloss.BoxIoULoss),
    box_case("generalized", G.generalized_box_iou_loss, gpuloss.GeneralizedBoxIoULoss),
    box_case("distance", G.distance_box_iou_loss, gpuloss.DistanceBoxIoULoss, eps=0.01),
    box_case("complete", G.complete_box_iou_loss, gpuloss.CompleteBoxIoULoss),
    box_case("complete", G.complete_box_iou_loss, gpuloss.CompleteBoxIoULoss, True, eps=0.01),
]


def classes_or_background(shape):
    return torch.randint(shape[-1] + 1, shape[:-1])


def indexed_sigmoid_focal(inputs, targets, **options):
    dense = F.one_hot(targets, inputs.shape[-1] + 1)[..., :-1]
    return sigmoid_focal(inputs, dense.to(inputs.dtype), **options)


ANCHORS = Case(
    "anchors",
    "pointwise",
    G.sigmoid_focal_loss,
    gpuloss.SigmoidFocalLoss,
    (normal, classes_or_background),
    {"reduction": "mean"},
    indexed_sigmoid_focal,
)


def soft_focal(inputs, targets, *, signed, gamma=1.5, weight=None, reduction="mean", **keywords):
    rest = (weight, gamma, 0.25, reduction, keywords)
    return _segmentation.sigmoid_focal(inputs, targets, *rest, signed=signed)


def soft_focal_terms(inputs, targets, signed):
    loss = F.binary_cross_entropy_with_logits(inputs, targets, reduction="none")
    miss = (inputs * (1 - 2 * targets)).sigmoid() if signed else 1 - (-loss).exp()
    return (0.75 - targets / 2) * miss**1.5 * loss


# What the adapters for MONAI and segmentation_models_pytorch call.
SOFT_FOCAL = Case(
    "soft_focal",
    "pointwise",
    soft_focal,
    None,
    (normal, probabilities),
    {"signed": True},
    soft_focal_terms,
)
