"""Focal losses: cross-entropies that count an easy example less, by a power of its chance of being
missed."""

import torch
from torch import Tensor

from gpuloss._runtime import checks, dtypes
from gpuloss._runtime.dispatch import run
from gpuloss._runtime.formulas import log_softmax, logistic_loss, product, reject, with_last_axes
from gpuloss._runtime.keywords import Keywords, Settings, Step, Unpack
from gpuloss._runtime.loss import MEAN, NONE, declare
from gpuloss._runtime.modules import OwnLoss
from gpuloss._runtime.public import public
from gpuloss.losses.classes import index_inputs, nll_terms, probability_inputs

__all__ = ["FocalLoss", "SigmoidFocalLoss", "focal_loss", "sigmoid_focal_loss"]

_MOST_CLASSES = 2**24 - 1  # float32 tells these apart, and the background from what is past it


def _focused(loss: Tensor, miss: Tensor, gamma: float) -> Tensor:
    """Below a gamma of 1, the power's own slope at a miss of 0 would be infinite."""
    if gamma == 0:
        return loss
    is_hit = miss.abs() < torch.finfo(miss.dtype).tiny
    focus = torch.where(is_hit, 0.0, torch.where(is_hit, 1.0, miss).abs().pow(gamma))
    is_endless = loss.isinf()  # its miss is at an end, where that has no slope
    return torch.where(is_endless, focus.detach(), focus) * loss


def _focused_logistic(logits: Tensor, loss: Tensor, miss: Tensor, gamma: float) -> Tensor:
    """With a small gamma, the slope by the target outlasts a miss that underflows."""
    focused = _focused(loss, miss, gamma)
    if not 0 < gamma < 1:
        return focused
    size = logits.detach().abs()
    underflows = torch.maximum(miss.abs(), (-size).exp()) < torch.finfo(miss.dtype).tiny
    lasting = (-gamma * size).exp() * torch.where(underflows, loss + gamma * miss, 0.0)
    return torch.where(underflows, lasting, focused)


def _sigmoid_focal_terms(
    logits: Tensor, targets: Tensor, gamma: float, positive: float, negative: float
) -> Tensor:
    no = 1 - targets
    loss = logistic_loss(logits, no, targets)
    miss = no * logits.sigmoid() + targets * (-logits).sigmoid()
    factor = positive * targets + negative * no
    return product(factor, _focused_logistic(logits, loss, miss, gamma))


def _soft_sigmoid_focal_terms(
    logits: Tensor, targets: Tensor, gamma: float, positive: float, negative: float, signed: float
) -> Tensor:
    no = 1 - targets
    loss = logistic_loss(logits, no, targets)
    miss = product(no - targets, logits).sigmoid() if signed else -(-loss).expm1()
    factor = positive * targets + negative * no
    return product(factor, _focused_logistic(logits, loss, miss, gamma))


def _indexed_sigmoid_focal_terms(
    logits: Tensor, classes: Tensor, columns: Tensor, *parameters: float
) -> Tensor:
    reject(classes < 0, IndexError, "a class index in targets is out of bounds")
    return _sigmoid_focal_terms(logits, (classes == columns).to(logits.dtype), *parameters)


def _summed_sigmoid_focal_terms(logits: Tensor, classes: Tensor, *parameters: float) -> Tensor:
    *own, averages = parameters
    count = logits.shape[-1]
    known = torch.where(classes.long() > count, -1, classes.long()).unsqueeze(-1)
    terms = _indexed_sigmoid_focal_terms(
        logits, known, torch.arange(count, device=logits.device), *own
    )
    return terms.mean(-1) if averages else terms.sum(-1)


def _focused_log_p(logits: Tensor, gamma: float) -> Tensor:
    log_p = log_softmax(logits)
    return _focused(log_p, -log_p.expm1(), gamma)


def _focal_terms(
    logits: Tensor, classes: Tensor, weight: Tensor | None, ignore_index: float, gamma: float
) -> tuple[Tensor, Tensor]:
    kept = classes.long() != int(ignore_index)
    focused = _focused_log_p(torch.where(kept.unsqueeze(-1), logits, 0.0), gamma)
    return nll_terms(focused, classes, weight, ignore_index)


def _soft_focal_terms(
    logits: Tensor, target: Tensor, weight: Tensor | None, gamma: float
) -> Tensor:
    shares = product(target, -_focused_log_p(logits, gamma))
    return (shares if weight is None else product(weight, shares)).sum(-1)


_OF_INDICES = {
    "result_dtype": dtypes.first_at_least_float32,
    "floating": (0,),
    "bad_data": IndexError,
}
SIGMOID_FOCAL = declare("sigmoid_focal", _sigmoid_focal_terms, floating=(0,), nestings=("(10)",))
SOFT_SIGMOID_FOCAL = declare("soft_sigmoid_focal", _soft_sigmoid_focal_terms, floating=(0,))
INDEXED_SIGMOID_FOCAL = declare(
    "indexed_sigmoid_focal", _indexed_sigmoid_focal_terms, nestings=("C",), **_OF_INDICES
)
SUMMED_SIGMOID_FOCAL = declare("summed_sigmoid_focal", _summed_sigmoid_focal_terms, **_OF_INDICES)
FOCAL = declare("focal", _focal_terms, **_OF_INDICES)
SOFT_FOCAL = declare("soft_focal", _soft_focal_terms, floating=(0,))


def _factors(value: float) -> tuple[float, float]:
    """Of a positive and of a negative."""
    alpha = checks.number("alpha", value)
    if alpha == -1:
        return 1.0, 1.0
    if not 0 <= alpha <= 1:
        raise ValueError(f"alpha must be from 0 to 1, or -1 for none, but is {alpha}")
    return alpha, 1 - alpha


def _holds_classes(inputs: Tensor, targets: Tensor) -> bool:
    is_integer = not (targets.is_floating_point() or targets.dtype == torch.bool)
    return is_integer and inputs.dim() > 0 and checks.same_shape(targets.shape, inputs.shape[:-1])


def indexed_inputs(inputs: Tensor, targets: Tensor, dim: int) -> tuple[Tensor, Tensor, Tensor]:
    """For `targets` with a size of 1 along the classes."""
    count = inputs.shape[dim]
    if count > _MOST_CLASSES:
        raise ValueError(f"class indices serve up to {_MOST_CLASSES} classes, not {count}")
    columns = torch.arange(count, dtype=torch.float32, device=inputs.device)
    # Floating inputs move in packets. As a parameter, each count would be compiled apart.
    classes = targets.to(inputs.device, torch.float32)
    along_classes = with_last_axes(columns, inputs.dim() - 1 - dim)
    return inputs, classes.masked_fill(classes > count, -1), along_classes


@public
def sigmoid_focal_loss(
    inputs: Tensor,
    targets: Tensor,
    alpha: float = 0.25,
    gamma: float = 2.0,
    reduction: str = "none",
    **keywords: Unpack[Keywords],
) -> Tensor:
    """The cross-entropy of p = sigmoid(inputs), times (p (1 - y) + (1 - p) y)^gamma, and times
    alpha y + (1 - alpha) (1 - y) unless alpha is -1. The arguments are torchvision's.

    `targets` has each y, in the shape of `inputs`. Or it has an integer class for each row of C
    logits, where C is the background. The loss has a term for each logit either way.
    """
    code = checks.reduction(reduction)
    checks.tensors(SIGMOID_FOCAL, inputs, targets)
    parameters = (checks.from_zero("gamma", gamma), *_factors(alpha))
    if checks.same_shape(targets.shape, inputs.shape):
        return run(SIGMOID_FOCAL, (inputs, targets), parameters, code, keywords)
    if not _holds_classes(inputs, targets):
        raise ValueError(
            f"inputs has shape {list(inputs.shape)}, so targets must have the same or hold "
            f"integer classes in the shape {list(inputs.shape[:-1])}, but it is {targets.dtype} "
            f"in the shape {list(targets.shape)}"
        )
    mask = keywords.get("mask")
    keeps_rows = mask is None or (isinstance(mask, Tensor) and mask.shape[-1:] in ((), (1,)))
    if code != NONE and keeps_rows and 0 < inputs.shape[-1] <= _MOST_CLASSES:
        if mask is not None:
            checks.mask(mask, inputs.shape)
            keywords["mask"] = mask.squeeze(-1)
        averages = 1.0 if code == MEAN and keywords.get("divisor") is None else 0.0
        return run(SUMMED_SIGMOID_FOCAL, (inputs, targets), (*parameters, averages), code, keywords)
    checks.same_device("targets", targets, "inputs", inputs)
    indexed = indexed_inputs(inputs, targets.unsqueeze(-1), inputs.dim() - 1)
    return run(INDEXED_SIGMOID_FOCAL, indexed, parameters, code, keywords)


@public
def focal_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    gamma: float = 2.0,
    ignore_index: int = -100,
    reduction: str = "mean",
    **keywords: Unpack[Keywords],
) -> Tensor:
    """`cross_entropy`, with each class's -log p multiplied by (1 - p)^gamma.

    `input` is [N, C, ...] or [C], and `weight` [C]. `target` holds class indices, or probabilities
    in the input's shape. With indices, "mean" divides by the weights of the targets that are not
    `ignore_index`.
    """
    code = checks.reduction(reduction)
    inputs = checks.tensors(FOCAL, input, target, weight)
    ignore_index = checks.integer("ignore_index", ignore_index)
    if checks.same_shape(target.shape, input.shape):
        inputs, dim = probability_inputs(input, target, weight, ignore_index)
        return run(SOFT_FOCAL, inputs, (checks.from_zero("gamma", gamma),), code, keywords, dim)
    inputs, ignored, dim = index_inputs(inputs, ignore_index)
    return run(FOCAL, inputs, (ignored, checks.from_zero("gamma", gamma)), code, keywords, dim)


class SigmoidFocalLoss(OwnLoss):
    """The focal loss of a sigmoid per class. See `gpuloss.functional.sigmoid_focal_loss`."""

    def __init__(
        self,
        alpha: float = 0.25,
        gamma: float = 2.0,
        reduction: str = "none",
        *,
        out_dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(reduction=reduction, out_dtype=out_dtype)
        self.alpha, self.gamma = alpha, gamma

    def forward(self, inputs: Tensor, targets: Tensor, **step: Unpack[Step]) -> Tensor:
        options = (self.alpha, self.gamma)
        return sigmoid_focal_loss(inputs, targets, *options, **self.settings(), **step)


class FocalLoss(OwnLoss):
    """The focal loss of a softmax. See `gpuloss.functional.focal_loss`."""

    weight: Tensor | None

    def __init__(
        self,
        weight: Tensor | None = None,
        *,
        gamma: float = 2.0,
        ignore_index: int = -100,
        **settings: Unpack[Settings],
    ) -> None:
        super().__init__(**settings)
        self.register_buffer("weight", weight)
        self.gamma, self.ignore_index = gamma, ignore_index

    def forward(self, input: Tensor, target: Tensor, **step: Unpack[Step]) -> Tensor:
        return focal_loss(
            input,
            target,
            self.weight,
            gamma=self.gamma,
            ignore_index=self.ignore_index,
            **self.settings(),
            **step,
        )
