"""MONAI's Dice, Tversky and focal losses, and their sums. Each derives from that library's class,
whose own code takes the calls that the kernels do not cover."""

import math
from typing import Any

import torch
from monai.losses import dice, focal_loss, tversky
from torch import Tensor

from gpuloss import functional
from gpuloss._runtime import checks
from gpuloss._runtime.backend import backend
from gpuloss._runtime.dispatch import refuse_if_native
from gpuloss._runtime.formulas import reject, with_last_axes
from gpuloss._runtime.keywords import Keywords
from gpuloss.integrations._segmentation import along_classes, ignored_value, sigmoid_focal
from gpuloss.losses import BCEWithLogitsLoss, CrossEntropyLoss

__all__ = ["DiceCELoss", "DiceFocalLoss", "DiceLoss", "FocalLoss", "TverskyLoss"]

_Ratio = dice.DiceLoss | tversky.TverskyLoss
_Maps = _Ratio | focal_loss.FocalLoss
_NO_CLASS = -100
_BAD_CLASS = "A class index in target is out of bounds"


def _plain(tensor: Tensor) -> Tensor:
    """A MetaTensor would try to give the loss each image's metadata."""
    return tensor if type(tensor) is Tensor else tensor.as_subclass(Tensor)


def _has_classes(loss: _Maps, input: Tensor) -> bool:
    return loss.to_onehot_y and input.shape[1] > 1


def _scored_classes(loss: _Maps, input: Tensor) -> int:
    return max(1, input.shape[1] - (0 if loss.include_background else 1))


def _gap_of_maps(loss: _Maps, input: Tensor, target: Tensor) -> str | None:
    if input.dim() < 3 or not input.is_floating_point():
        return f"input is {input.dtype} in the shape {list(input.shape)}"
    if any(isinstance(getattr(loss, name, 0), Tensor) for name in ("beta", "gamma")) or (
        isinstance(loss, tversky.TverskyLoss) and isinstance(loss.alpha, Tensor)
    ):
        return "alpha, beta or gamma is a tensor"
    channels = 1 if _has_classes(loss, input) else input.shape[1]
    if not checks.same_shape(target.shape, (input.shape[0], channels, *input.shape[2:])):
        return f"input has shape {list(input.shape)}, and target {list(target.shape)}"
    if channels > 1 and loss.ignore_index is not None and 0 <= loss.ignore_index < channels:
        return "ignore_index names a channel of the target"
    weight, classes = getattr(loss, "class_weight", None), _scored_classes(loss, input)
    if weight is None or weight.dim() == 0:
        return None
    # Of a single class, MONAI's Dice ignores the weights and its focal loss refuses them.
    fits = weight.shape == (classes,) if classes > 1 else isinstance(loss, dice.DiceLoss)
    return None if fits else f"weight has shape {list(weight.shape)} for {classes} classes"


def _gap_of_ratio(loss: _Ratio, input: Tensor, target: Tensor) -> str | None:
    gap = _gap_of_maps(loss, input, target)
    if not gap and loss.soft_label and not (loss.sigmoid or (loss.softmax and input.shape[1] > 1)):
        return "soft_label takes the sizes of inputs that may be negative"
    return gap


def _note_unused_options(loss: _Maps, input: Tensor) -> None:
    unused = getattr(loss, "softmax", False) or loss.to_onehot_y or not loss.include_background
    if unused and input.shape[1] == 1:
        checks.warn("softmax, to_onehot_y and include_background do nothing for a single channel")


def _kept(loss: _Maps, target: Tensor) -> Tensor | None:
    """With `ignore_index`, MONAI drops a one-hot pixel that has no class."""
    if loss.ignore_index is None:
        return None
    return target != loss.ignore_index if target.shape[1] == 1 else target.sum(1, True) > 0


def _check_weight(weight: Tensor) -> None:
    reject(weight < 0, ValueError, "weight must not be negative")


def _class_weight(loss: Any, input: Tensor) -> Tensor | None:
    weight: Tensor | None = loss.class_weight
    if weight is None:
        return None
    _check_weight(weight)
    return along_classes(weight, input).flatten().expand(_scored_classes(loss, input))


def _of_ratio(loss: _Ratio, input: Tensor, target: Tensor) -> tuple[Tensor, Tensor, dict[str, Any]]:
    """The arguments of gpuloss's function."""
    _note_unused_options(loss, input)
    input, target, has_several = _plain(input), _plain(target), input.shape[1] > 1
    softmax = "softmax" if loss.softmax and has_several else "none"
    squared = getattr(loss, "squared_pred", False)
    options = {
        "activation": "sigmoid" if loss.sigmoid else softmax,
        "include_background": loss.include_background or not has_several,
        "intersection": "min" if loss.soft_label and not squared else "product",
        "squared": squared,
        "batch": loss.batch,
        "smooth": (loss.smooth_nr, loss.smooth_dr),
        "reduction": loss.reduction,
    }
    if target.shape[1] > 1:
        options["mask"] = _kept(loss, target)
    options["ignore_index"] = ignored_value(
        loss.ignore_index if target.shape[1] == 1 else None, target
    )
    if _has_classes(loss, input) and target.is_floating_point():
        target = target.int()
    return input if loss.other_act is None else loss.other_act(input), target, options


class DiceLoss(dice.DiceLoss):
    """`monai.losses.DiceLoss`, fused. With `jaccard=True` it is the Jaccard loss."""

    ignore_index: int | None = None  # MONAI 1.6.0 has none

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        if gap := _gap_of_ratio(self, input, target):
            refuse_if_native("DiceLoss", gap)
            return super().forward(input, target)
        input, target, options = _of_ratio(self, input, target)
        weight = _class_weight(self, input) if _scored_classes(self, input) > 1 else None
        if weight is not None:
            options["weight"] = torch.nn.functional.pad(weight, (input.shape[1] - len(weight), 0))
        if self.jaccard:  # MONAI doubles both sides of the fraction
            options["smooth"] = (self.smooth_nr / 2, self.smooth_dr / 2)
        function = functional.jaccard_loss if self.jaccard else functional.dice_loss
        loss = function(input, target, **options)
        return with_last_axes(loss, input.dim() - 2) if self.reduction == "none" else loss


class TverskyLoss(tversky.TverskyLoss):
    """`monai.losses.TverskyLoss`, fused."""

    ignore_index: int | None = None

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        if gap := _gap_of_ratio(self, input, target):
            refuse_if_native("TverskyLoss", gap)
            return super().forward(input, target)
        input, target, options = _of_ratio(self, input, target)
        return functional.tversky_loss(input, target, self.alpha, self.beta, **options)


class FocalLoss(focal_loss.FocalLoss):
    """`monai.losses.FocalLoss`, fused."""

    ignore_index: int | None = None

    def _gap(self, input: Tensor, target: Tensor) -> str | None:
        if gap := _gap_of_maps(self, input, target):
            return gap
        is_1_6_0 = "ignore_index" not in vars(self)
        if is_1_6_0 and self.class_weight is not None and _scored_classes(self, input) == 1:
            return "MONAI 1.6.0 ignores the weight of a single class"
        if self.reduction == "sum" and self.ignore_index is not None:
            return "with ignore_index, a sum has a mean for each image"
        if self.use_softmax and self.reduction == "none":
            return "a softmax's loss has no term for each class"
        factors = (self.alpha, self.class_weight)
        if self.use_softmax and any(isinstance(x, Tensor) and x.requires_grad for x in factors):
            return "alpha or weight requires grad"
        if isinstance(self.alpha, Tensor):
            fits = self.use_softmax and self.alpha.shape == (_scored_classes(self, input),)
            return None if fits else "alpha is not a number, or one for each class of a softmax"
        if self.use_softmax and self.alpha is not None and not self.include_background:
            return "alpha needs a background"
        return None

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        if gap := self._gap(input, target):
            refuse_if_native("FocalLoss", gap)
            return super().forward(input, target)
        _note_unused_options(self, input)
        input, target = _plain(input), _plain(target)
        kept, weight = _kept(self, target), _class_weight(self, input)
        classes = _scored_classes(self, input)
        skipped = input.shape[1] - classes
        # MONAI's sum is over each image's and class's mean.
        divisor: Tensor | int = math.prod(input.shape[2:])
        if self.reduction == "mean":
            divisor = divisor * input.shape[0] * classes if kept is None else kept.sum()
        if _has_classes(self, input):
            labels = target.long()
            is_known = (labels >= 0) & (labels < input.shape[1])
            reject(~is_known if kept is None else ~is_known & kept, IndexError, _BAD_CLASS)
            target = torch.where(is_known & (labels >= skipped), labels - skipped, classes)
            target = target == 0 if classes == 1 else target
        else:
            target = target[:, skipped:]
        input = input[:, skipped:] if skipped else input
        if self.use_softmax:
            return self._of_softmax(input, target, weight, kept, divisor)
        is_reduced = self.reduction != "none"
        keywords: Keywords = {"mask": kept, "divisor": divisor if is_reduced else None}
        rest = (self.gamma, self.alpha, "mean" if is_reduced else "none", keywords)
        return sigmoid_focal(input, target, weight, *rest, signed=True)  # type: ignore[arg-type]

    def _of_softmax(
        self,
        input: Tensor,
        target: Tensor,
        weight: Tensor | None,
        kept: Tensor | None,
        divisor: Tensor | int,
    ) -> Tensor:
        classes, alpha = input.shape[1], self.alpha
        if isinstance(alpha, float):
            alpha = torch.tensor([1 - alpha, *[alpha] * (classes - 1)])
        if alpha is not None:
            factors = along_classes(alpha, input).flatten()
            weight = factors if weight is None else weight * factors
        is_dense = checks.same_shape(target.shape, input.shape)
        return functional.focal_loss(
            input,
            (target if target.is_floating_point() else target.to(input.dtype))
            if is_dense
            else target.squeeze(1),
            None if weight is None else weight.float(),
            gamma=self.gamma,
            ignore_index=_NO_CLASS if is_dense else classes,
            mask=None if kept is None else kept.squeeze(1),
            divisor=divisor,
        )


class DiceCELoss(dice.DiceCELoss):
    """`monai.losses.DiceCELoss`, fused.

    One pass gives both parts if they have the same activation and weights, and neither
    `jaccard` nor `label_smoothing` is set. Otherwise, or if a part has been changed, each runs on
    its own."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        # These classes add no state to the ones that they derive from.
        self.dice.__class__ = DiceLoss
        self.cross_entropy.__class__ = CrossEntropyLoss
        self.binary_cross_entropy.__class__ = BCEWithLogitsLoss

    def _is_as_built(self) -> bool:
        """The parts are public, and replacing or changing one is how a user customises the sum."""
        overlap, entropy, binary = self.dice, self.cross_entropy, self.binary_cross_entropy
        return (
            type(self).ce is dice.DiceCELoss.ce
            and type(self).bce is dice.DiceCELoss.bce
            and type(overlap) is DiceLoss
            and type(entropy) is CrossEntropyLoss
            and type(binary) is BCEWithLogitsLoss
            and overlap.reduction == entropy.reduction == binary.reduction
            and (overlap.ignore_index, entropy.ignore_index) == (None, _NO_CLASS)
            and (overlap.class_weight is None) == (entropy.weight is None)
            and binary.weight is None
        )

    def _takes_one_pass(self, input: Tensor, target: Tensor) -> bool:
        if not self._is_as_built() or self.dice.jaccard or _gap_of_ratio(self.dice, input, target):
            return False
        if isinstance(self.lambda_dice, Tensor) or isinstance(self.lambda_ce, Tensor):
            return False
        if input.shape[1] == 1:
            return self.dice.sigmoid and self.binary_cross_entropy.pos_weight is None
        weight = self.cross_entropy.weight
        fits = weight is None or (weight.dim() == 1 and _scored_classes(self.dice, input) > 1)
        return fits and self.dice.softmax and self.cross_entropy.label_smoothing == 0

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        if getattr(self.cross_entropy.weight, "requires_grad", False):
            refuse_if_native("DiceCELoss", "weight requires grad")
            with backend("torch"):
                return super().forward(input, target)
        if not self._takes_one_pass(input, target):
            return super().forward(_plain(input), _plain(target))
        input, target, options = _of_ratio(self.dice, input, target)
        weight, of_dice = self.cross_entropy.weight, self.dice.class_weight
        if weight is not None and of_dice is not None:
            _check_weight(weight)
            # Choosing two passes by their values would wait for the GPU at every call.
            differs = of_dice != weight[int(not self.dice.include_background) :]
            reject(differs, ValueError, "dice.class_weight and cross_entropy.weight differ")
        factors = (self.lambda_dice, self.lambda_ce)
        return functional.dice_cross_entropy(input, target, *factors, weight=weight, **options)


class DiceFocalLoss(dice.DiceFocalLoss):
    """`monai.losses.DiceFocalLoss`. Each part is fused on its own, with no one-hot."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self.dice.__class__, self.focal.__class__ = DiceLoss, FocalLoss
        self.dice.to_onehot_y = self.focal.to_onehot_y = self.to_onehot_y

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        overlap, focal = self.dice(input, target), self.focal(input, target)
        total: Tensor = self.lambda_dice * overlap + self.lambda_focal * focal
        return total
