"""The Dice, Jaccard, Tversky and focal losses of segmentation_models_pytorch. Each derives from
that library's class, whose own code takes the calls that the kernels do not cover."""

from numbers import Real
from typing import Any

import torch
from segmentation_models_pytorch import losses
from torch import Tensor

from gpuloss import functional
from gpuloss._runtime import checks
from gpuloss._runtime.dispatch import refuse_if_native
from gpuloss._runtime.keywords import Keywords
from gpuloss.integrations._segmentation import along_classes, ignored_value, sigmoid_focal

__all__ = ["DiceLoss", "FocalLoss", "JaccardLoss", "TverskyLoss"]

_USUAL_EPS = 1e-7


def _gap_in_numbers(**numbers: Any) -> str | None:
    """A tensor may be trained, or hold a value for each class."""
    for name, value in numbers.items():
        if not isinstance(value, Real) or value < 0:
            return f"{name} is not a number of at least 0"
    return None


def _gap_of_maps(loss: Any, y_pred: Tensor, y_true: Tensor) -> str | None:
    has_classes = loss.mode == losses.MULTICLASS_MODE
    if y_pred.dim() < 2 or not y_pred.is_floating_point() or (has_classes and y_pred.shape[1] == 1):
        return f"y_pred is {y_pred.dtype} in the shape {list(y_pred.shape)}"
    shape = [y_pred.shape[0], *y_pred.shape[2:]] if has_classes else y_pred.shape
    if not checks.pairs_up(y_true.shape, shape) or y_true.shape[:1] != y_pred.shape[:1]:
        return f"y_pred has shape {list(y_pred.shape)}, and y_true {list(y_true.shape)}"
    weights = loss.class_weights
    if weights is not None and weights.shape != y_pred.shape[1:2]:
        return f"class_weights has shape {list(weights.shape)} for {y_pred.shape[1]} classes"
    return _gap_in_numbers(smooth=getattr(loss, "smooth", 0))


def _maps(loss: Any, y_pred: Tensor, y_true: Tensor) -> tuple[Tensor, Tensor]:
    """As [N, C, ...], with classes as [N, 1, ...]."""
    if loss.mode == losses.MULTICLASS_MODE:
        return y_pred, y_true.reshape(y_pred.shape[0], 1, *y_pred.shape[2:])
    if loss.mode == losses.BINARY_MODE and y_pred.shape[1] != 1:
        y_pred = y_pred.unsqueeze(1)
    return y_pred, y_true if y_true.shape == y_pred.shape else y_true.reshape(y_pred.shape)


def _shares_of_the_mean(loss: Any, y_pred: Tensor) -> Tensor | None:
    """What each class counts for, unless all count alike."""
    chosen = getattr(loss, "classes", None)
    if chosen is None and loss.class_weights is None:
        return None
    shares = torch.ones(y_pred.shape[1]) if loss.class_weights is None else loss.class_weights
    if chosen is not None:
        chosen = chosen.to(shares.device)
        shares = torch.zeros_like(shares).index_put((chosen,), shares[chosen], accumulate=True)
    return along_classes(shares / shares.sum(), y_pred).flatten()


def _tversky(loss: Any, y_pred: Tensor, y_true: Tensor, alpha: float, beta: float) -> Tensor:
    y_pred, y_true = _maps(loss, y_pred, y_true)
    has_classes = loss.mode == losses.MULTICLASS_MODE
    if has_classes and y_true.is_floating_point():
        y_true = y_true.int()
    options: dict[str, Any] = {
        "activation": ("softmax" if has_classes else "sigmoid") if loss.from_logits else "none",
        "batch": True,
        "ignore_index": ignored_value(loss.ignore_index, y_true),
    }
    shares = _shares_of_the_mean(loss, y_pred)
    # A class that is there has a denominator of at least beta, if its targets are hard.
    if not loss.log_loss and loss.eps <= min(_USUAL_EPS, beta):
        options |= {"smooth": loss.smooth, "absent": "zero", "weight": shares}
        reduction = "mean" if shares is None else "sum"
        return functional.tversky_loss(y_pred, y_true, alpha, beta, reduction=reduction, **options)
    both, predicted, actual = functional.overlap_sums(y_pred, y_true, **options)
    below = both + alpha * (predicted - both) + beta * (actual - both) + loss.smooth
    scores = (both + loss.smooth) / below.clamp_min(loss.eps)
    terms: Tensor = (-scores.clamp_min(loss.eps).log() if loss.log_loss else 1 - scores) * (
        actual > 0
    )
    return terms.mean() if shares is None else (terms * shares).sum()


def _gap_of_dice(loss: Any, theirs: Any, y_pred: Tensor, y_true: Tensor) -> str | None:
    for name in ("compute_score", "aggregate_loss"):
        if name in vars(loss) or getattr(type(loss), name) is not getattr(theirs, name):
            return f"it has its own {name}"
    return _gap_of_maps(loss, y_pred, y_true)


class DiceLoss(losses.DiceLoss):  # type: ignore[misc]
    """`segmentation_models_pytorch.losses.DiceLoss`, fused."""

    def forward(self, y_pred: Tensor, y_true: Tensor) -> Any:
        if gap := _gap_of_dice(self, losses.DiceLoss, y_pred, y_true):
            refuse_if_native("DiceLoss", gap)
            return super().forward(y_pred, y_true)
        return _tversky(self, y_pred, y_true, 0.5, 0.5)


class JaccardLoss(losses.JaccardLoss):  # type: ignore[misc]
    """`segmentation_models_pytorch.losses.JaccardLoss`, fused."""

    def forward(self, y_pred: Tensor, y_true: Tensor) -> Any:
        if gap := _gap_of_maps(self, y_pred, y_true):
            refuse_if_native("JaccardLoss", gap)
            return super().forward(y_pred, y_true)
        return _tversky(self, y_pred, y_true, 1.0, 1.0)


class TverskyLoss(losses.TverskyLoss):  # type: ignore[misc]
    """`segmentation_models_pytorch.losses.TverskyLoss`, fused."""

    def forward(self, y_pred: Tensor, y_true: Tensor) -> Any:
        gap = _gap_in_numbers(alpha=self.alpha, beta=self.beta)
        if gap := gap or _gap_of_dice(self, losses.TverskyLoss, y_pred, y_true):
            refuse_if_native("TverskyLoss", gap)
            return super().forward(y_pred, y_true)
        mean = _tversky(self, y_pred, y_true, self.alpha, self.beta)
        return mean if isinstance(self.gamma, int | float) and self.gamma == 1 else mean**self.gamma


class FocalLoss(losses.FocalLoss):  # type: ignore[misc]
    """`segmentation_models_pytorch.losses.FocalLoss`, fused."""

    def _gap(self, y_pred: Tensor, y_true: Tensor) -> str | None:
        if getattr(self.focal_loss_fn, "func", None) is not losses.focal.focal_loss_with_logits:
            return "it has its own focal_loss_fn"
        options = self.focal_loss_fn.keywords
        alpha = 0 if options["alpha"] is None else options["alpha"]
        if gap := _gap_in_numbers(alpha=alpha, gamma=options["gamma"]):
            return gap
        if options["normalized"] or options["reduced_threshold"] is not None:
            return "the kernels have neither normalized nor reduced_threshold"
        if not self.from_logits:
            return "from_logits is False"
        if options["reduction"] not in ("mean", "sum"):
            return f"reduction is {options['reduction']!r}"
        if self.mode == losses.MULTILABEL_MODE and self.ignore_index is not None:
            return "ignore_index is set for several labels"
        return _gap_of_maps(self, y_pred, y_true)

    def forward(self, y_pred: Tensor, y_true: Tensor) -> Any:
        if gap := self._gap(y_pred, y_true):
            refuse_if_native("FocalLoss", gap)
            return super().forward(y_pred, y_true)
        y_pred, y_true = _maps(self, y_pred, y_true.to(y_pred.device))
        classes, options = y_pred.shape[1], self.focal_loss_fn.keywords
        keywords: Keywords = {}
        if self.ignore_index is not None:
            keywords["mask"] = y_true != self.ignore_index
        if not checks.same_shape(y_true.shape, y_pred.shape):  # any other label is a negative
            labels = y_true.long()
            y_true = torch.where((labels >= 0) & (labels < classes), labels, classes)
        if options["reduction"] == "sum":  # of each class, before their mean
            keywords["divisor"] = classes
        shares = _shares_of_the_mean(self, y_pred)
        weight = None if shares is None else shares * classes
        rest = (options["gamma"], options["alpha"], "mean", keywords)
        return sigmoid_focal(y_pred, y_true, weight, *rest, signed=False)
