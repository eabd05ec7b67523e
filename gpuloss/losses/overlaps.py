"""Overlaps: losses on how far each class's probabilities cover its target, over an image's
pixels."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from gpuloss._distributed.ranks import summed
from gpuloss._runtime import checks, dtypes, overlaps
from gpuloss._runtime.dispatch import result_dtype, run
from gpuloss._runtime.extension import core
from gpuloss._runtime.keywords import (
    CombinedKeywords,
    CombinedStep,
    Keywords,
    RatioKeywords,
    RatioSettings,
    Step,
    SumKeywords,
    Unpack,
)
from gpuloss._runtime.loss import NONE, Loss, declare
from gpuloss._runtime.modules import HoldsGroup, OwnLoss
from gpuloss._runtime.public import public
from gpuloss.losses.classes import check_class_weight

__all__ = [
    "DiceCrossEntropyLoss",
    "DiceLoss",
    "JaccardLoss",
    "OverlapSums",
    "TverskyLoss",
    "dice_cross_entropy",
    "dice_loss",
    "jaccard_loss",
    "overlap_sums",
    "tversky_loss",
]

_Options = dict[str, Any]


class OverlapSums(NamedTuple):
    """What `gpuloss.functional.overlap_sums` returns: its sums I, P and Y.

    Each is differentiable, and is [N, C], or [C] with `batch`.
    """

    intersection: Tensor
    predicted: Tensor
    actual: Tensor


def _sums(
    inputs: Sequence[Tensor], kept: Tensor | None, *rest: Any, surprise: bool = False
) -> Tensor:
    return overlaps.sums(inputs, kept, *rest[2:], surprise=surprise)


def _ratios(
    inputs: Sequence[Tensor], kept: Tensor | None, *rest: Any, hit: float, surprise: bool = False
) -> Tensor:
    found = _sums(inputs, kept, *rest, surprise=surprise)
    return overlaps.from_sums(found, inputs[2] if len(inputs) > 2 else None, *rest, hit=hit)


def _of_maps(input: Tensor, target: Tensor, *_weight: Tensor) -> torch.dtype:
    return dtypes.arithmetic(input.dtype, target.dtype)


_declare = partial(declare, result_dtype=_of_maps, floating=(0,), bad_data=IndexError)
OVERLAP_SUMS = _declare("overlap_sums", _sums)
COMBINED_SUMS = _declare("dice_cross_entropy_sums", partial(_sums, surprise=True))
_HITS = {"dice": 2.0, "jaccard": 1.0, "tversky": 1.0, "dice_cross_entropy": 2.0}
DICE, JACCARD, TVERSKY, COMBINED = (
    _declare(name, partial(_ratios, hit=hit, surprise=name == "dice_cross_entropy"))
    for name, hit in _HITS.items()
)


def _choice(name: str, options: _Options, choices: tuple[str, ...]) -> float:
    if options[name] not in choices:
        raise ValueError(f"{name} must be one of {choices}, not {options[name]!r}")
    return float(choices.index(options[name]))


def _fitted_target(input: Tensor, target: Tensor) -> Tensor:
    """As the core takes it: in the input's shape, or in that of its pixels."""
    shape, given = list(input.shape), list(target.shape)
    if target.dtype in (torch.uint16, torch.uint32, torch.uint64):
        target = target.int() if target.dtype == torch.uint16 else target.long()
    if checks.same_shape(given, shape):
        return target
    pixels = [shape[0], *shape[2:]]
    has_axis = checks.same_shape(given, [shape[0], 1, *shape[2:]])
    if not (has_axis or checks.same_shape(given, pixels)):
        raise ValueError(
            f"input has shape {shape}, so target must have the same, or hold classes in the shape "
            f"{pixels} or {[shape[0], 1, *shape[2:]]}, but it has {given}"
        )
    if shape[1] == 1:  # the one class's mask
        return target.unsqueeze(1)
    if target.is_floating_point():
        raise TypeError(
            f"target has shape {given} where input has {shape}, so it must hold integer classes, "
            f"but it is {target.dtype}"
        )
    return target.squeeze(1) if has_axis else target


def _maps(loss: Loss, input: Tensor, target: Tensor, options: _Options) -> tuple[Tensor, ...]:
    weights = () if loss is OVERLAP_SUMS else (options["weight"],)
    input, target, *weight = checks.tensors(loss, input, target, *weights)
    if input.dim() < 2 or input.shape[1] == 0:
        raise ValueError(f"input must be [N, C, ...] with classes, but has {list(input.shape)}")
    if input.shape[1] == 1 and options["activation"] == "softmax":
        raise ValueError(
            f"input has shape {list(input.shape)}, and a softmax over one class is always 1. "
            'Use activation="sigmoid"'
        )
    if input.shape[1] == 1 and not options["include_background"]:
        raise ValueError("include_background=False leaves nothing of an input with one class")
    if weight:
        check_class_weight(weight[0], input.shape[1])
    return input, _fitted_target(input, target), *weight


def _of_sums(options: _Options) -> tuple[float, ...]:
    if options["batch_group"] is not None and not options["batch"]:
        raise ValueError("batch_group adds up the whole batch's sums, so it needs batch=True")
    return (
        _choice("activation", options, overlaps.ACTIVATIONS),
        checks.integer("ignore_index", options["ignore_index"]) * 1.0,
        _choice("intersection", options, overlaps.INTERSECTIONS),
        1.0 if options["squared"] else 0.0,
        1.0 if options["batch"] else 0.0,
    )


def _of_ratios(options: _Options) -> tuple[float, ...]:
    smooth = options["smooth"]
    is_pair = isinstance(smooth, tuple | list) and len(smooth) == 2
    above, below = smooth if is_pair else (smooth, smooth)
    return (
        *_of_sums(options),
        1.0 if options["include_background"] else 0.0,
        _choice("absent", options, overlaps.ABSENCES),
        checks.from_zero("smooth", above),
        checks.from_zero("smooth", below),
    )


def _run(
    loss: Loss,
    maps: tuple[Tensor, ...],
    parameters: tuple[float, ...],
    code: int,
    options: _Options,
) -> Tensor:
    input, mask, gap = maps[0], options["mask"], None
    if isinstance(mask, Tensor) and mask.dim() == input.dim() and mask.shape[1] == 1:
        mask = mask.squeeze(1)
    pixels = [input.shape[0], *input.shape[2:]]
    if mask is not None and not checks.fits(checks.require_tensor("mask", mask).shape, pixels):
        raise RuntimeError(
            f"mask has shape {list(mask.shape)}, which does not broadcast to the pixels, {pixels}"
        )
    if input.shape[1] > core.MAX_OVERLAP_CLASSES:
        gap = f"{input.shape[1]} classes are past the limit of {core.MAX_OVERLAP_CLASSES}"
    keywords = cast(Keywords, {**options, "mask": mask})
    return run(loss, maps, parameters, code, keywords, 1 - input.dim(), gap)


def _run_sums(loss: Loss, maps: tuple[Tensor, ...], options: _Options) -> Tensor:
    found = _run(loss, maps, _of_sums(options), NONE, {"mask": options["mask"]})
    group = options["batch_group"]
    return found if group is None else summed(found, group)


def _run_ratios(
    loss: Loss, input: Tensor, target: Tensor, options: _Options, *own: float
) -> Tensor:
    code = checks.reduction(options["reduction"])
    maps, parameters = _maps(loss, input, target, options), (*_of_ratios(options), *own)
    weight, divisor = options["weight"], options.get("divisor")
    is_learned = weight is not None and weight.requires_grad
    if is_learned and loss is COMBINED:
        checks.constant("weight", weight)
    if options["batch_group"] is None and not is_learned:
        result = _run(loss, maps, parameters, code, options)
    else:
        if divisor is not None:
            checks.divisor(divisor, code)
        dtype = result_dtype(loss, maps, input, options["out_dtype"])
        sums, own_maps = (COMBINED_SUMS, maps) if loss is COMBINED else (OVERLAP_SUMS, maps[:2])
        found = _run_sums(sums, own_maps, options)
        found = found.to(dtypes.arithmetic(found.dtype, dtype))
        hit = _HITS[loss.name]
        result = overlaps.from_sums(found, weight, code, divisor, *parameters, hit=hit).to(dtype)
    return result[..., 1:] if code == NONE and not options["include_background"] else result


@public
def overlap_sums(input: Tensor, target: Tensor, **keywords: Unpack[SumKeywords]) -> OverlapSums:
    """For each image and class, the sums over its pixels of min(p, y), of p and of y.

    These are I, P and Y, in a `gpuloss.OverlapSums`. `input` is [N, C, ...]. p is its "softmax" or
    its "sigmoid", by `activation`, or with "none" the input itself. `target` has each y in that
    shape, or integer classes as [N, ...] or [N, 1, ...]. With one class, it is that class's mask.

    `intersection="product"` sums p y, and `squared` sums p^2 and y^2. `batch` adds the images' sums
    too, and with `batch_group` all ranks'. `ignore_index` and `mask` leave pixels out, and
    `include_background=False` class 0.
    """
    options = dict(keywords)
    found = _run_sums(OVERLAP_SUMS, _maps(OVERLAP_SUMS, input, target, options), options)
    return OverlapSums(*(found if options["include_background"] else found[..., 1:]).unbind())


@public
def dice_loss(input: Tensor, target: Tensor, **keywords: Unpack[RatioKeywords]) -> Tensor:
    """1 - (2 I + smooth) / (P + Y + smooth), from the `overlap_sums` of each image and class.

    That function describes the shapes and the sums' keywords. The terms are [N, C], or [C] with
    `batch`, and `weight` [C] has a factor for each class.

    A pair for `smooth` is the numerator's and the denominator's, and 0 / 0 has loss 0. A class with
    Y = 0 counts as any other if `absent` is "keep". With "zero" its loss is 0, and with "skip" it
    also leaves the mean.
    """
    return _run_ratios(DICE, input, target, dict(keywords))


@public
def jaccard_loss(input: Tensor, target: Tensor, **keywords: Unpack[RatioKeywords]) -> Tensor:
    """1 - (I + smooth) / (P + Y - I + smooth). See `dice_loss`."""
    return _run_ratios(JACCARD, input, target, dict(keywords))


@public
def tversky_loss(
    input: Tensor,
    target: Tensor,
    alpha: float = 0.5,
    beta: float = 0.5,
    **keywords: Unpack[RatioKeywords],
) -> Tensor:
    """1 - (I + smooth) / (I + alpha (P - I) + beta (Y - I) + smooth). See `dice_loss`.

    `alpha` weighs the false positives, and `beta` the false negatives.
    """
    own = checks.from_zero("alpha", alpha), checks.from_zero("beta", beta)
    return _run_ratios(TVERSKY, input, target, dict(keywords), *own)


@public
def dice_cross_entropy(
    input: Tensor,
    target: Tensor,
    lambda_dice: float = 1.0,
    lambda_ce: float = 1.0,
    **keywords: Unpack[CombinedKeywords],
) -> Tensor:
    """lambda_dice times `dice_loss`, plus lambda_ce times the pixels' cross-entropy, each reduced.

    After a sigmoid that is the binary one. It has the same `weight` and leaves out the same pixels,
    but always includes the background. `reduction` and `activation` cannot be "none".
    """
    options = dict(keywords)
    if options["activation"] == "none":
        raise ValueError('dice_cross_entropy takes logits, so activation cannot be "none"')
    if options["reduction"] == "none":
        raise ValueError(
            "Dice has a term per class and cross-entropy per pixel, so reduction cannot be 'none'"
        )
    own = checks.from_zero("lambda_dice", lambda_dice), checks.from_zero("lambda_ce", lambda_ce)
    return _run_ratios(COMBINED, input, target, options, *own)


class _OverlapLoss(OwnLoss, HoldsGroup):
    weight: Tensor | None

    def __init__(self, **settings: Unpack[RatioSettings]) -> None:
        super().__init__()
        self.register_buffer("weight", settings.pop("weight"))
        for name, value in settings.items():
            setattr(self, name, value)

    def settings(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in RatioSettings.__annotations__}


class DiceLoss(_OverlapLoss):
    """1 - the Dice coefficient. See `gpuloss.functional.dice_loss`."""

    def forward(self, input: Tensor, target: Tensor, **step: Unpack[Step]) -> Tensor:
        return dice_loss(input, target, **self.settings(), **step)


class JaccardLoss(_OverlapLoss):
    """1 - intersection / union. See `gpuloss.functional.jaccard_loss`."""

    def forward(self, input: Tensor, target: Tensor, **step: Unpack[Step]) -> Tensor:
        return jaccard_loss(input, target, **self.settings(), **step)


class TverskyLoss(_OverlapLoss):
    """1 - the Tversky index. See `gpuloss.functional.tversky_loss`."""

    def __init__(
        self, alpha: float = 0.5, beta: float = 0.5, **settings: Unpack[RatioSettings]
    ) -> None:
        super().__init__(**settings)
        self.alpha, self.beta = alpha, beta

    def forward(self, input: Tensor, target: Tensor, **step: Unpack[Step]) -> Tensor:
        return tversky_loss(input, target, self.alpha, self.beta, **self.settings(), **step)


class DiceCrossEntropyLoss(_OverlapLoss):
    """Dice plus cross-entropy. See `gpuloss.functional.dice_cross_entropy`."""

    def __init__(
        self, lambda_dice: float = 1.0, lambda_ce: float = 1.0, **settings: Unpack[RatioSettings]
    ) -> None:
        super().__init__(**settings)
        self.lambda_dice, self.lambda_ce = lambda_dice, lambda_ce

    def forward(self, input: Tensor, target: Tensor, **step: Unpack[CombinedStep]) -> Tensor:
        factors = (self.lambda_dice, self.lambda_ce)
        return dice_cross_entropy(input, target, *factors, **self.settings(), **step)
