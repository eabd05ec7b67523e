"""The overlap losses by their plain formulas, with inputs for them."""

from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from layouts import LAYOUTS, embedded

from gpuloss import functional as G


def scores(shape, dtype=torch.float32, device="cpu", activation="softmax"):
    x = torch.randn(shape, device=device)
    return (x.sigmoid() if activation == "none" else 2 * x).to(dtype)


def labels(shape, dtype=torch.int64, device="cpu"):
    return torch.randint(shape[1], (shape[0], *shape[2:]), device=device).to(dtype)


def shares(shape, dtype=torch.float32, device="cpu"):
    return torch.rand(shape, device=device).to(dtype)


def _dense(input, target, activation, ignore_index, mask):
    """The targets in the input's shape, and which are kept."""
    if target.shape == input.shape:
        kept = target.double() != ignore_index
        kept = kept.all(1, keepdim=True) if activation == "softmax" else kept
    else:
        target = target.reshape(input[:, :1].shape).long()
        kept = target != ignore_index
        target = torch.zeros_like(input).scatter(1, target * kept, 1)
    if mask is not None:
        kept = kept & (mask != 0).expand(input[:, 0].shape)[:, None]
    kept = kept.expand(input.shape)
    return target.to(input.dtype).where(kept, 0), kept


def overlap_sums(
    input,
    target,
    activation="softmax",
    batch=False,
    include_background=True,
    ignore_index=-100,
    mask=None,
    intersection="min",
    squared=False,
):
    y, kept = _dense(input, target, activation, ignore_index, mask)
    x = input.where(kept, 0)
    p = {"softmax": x.softmax(1), "sigmoid": x.sigmoid(), "none": x}[activation].where(kept, 0)
    is_hard = target.shape != input.shape or not target.is_floating_point()
    both = p * y if intersection == "product" or is_hard else torch.minimum(p, y)
    power = 2 if squared else 1
    sums = torch.stack([each[..., None].flatten(2).sum(2) for each in (both, p**power, y**power)])
    return (sums.sum(1) if batch else sums)[..., 1 - include_background :]


def _of_sums(fraction):
    def loss(
        input,
        target,
        *,
        smooth=1e-5,
        absent="keep",
        weight=None,
        reduction="mean",
        divisor=None,
        alpha=0.5,
        beta=0.5,
        **options,
    ):
        both, predicted, actual = overlap_sums(input, target, **options)
        above, below = fraction(both, predicted, actual, alpha, beta)
        smooth = smooth if isinstance(smooth, tuple) else (smooth, smooth)
        terms = 1 - (above + smooth[0]) / (below + smooth[1])
        if weight is not None:
            terms = terms * weight[-terms.shape[-1] :].to(terms.dtype)
        terms = terms if absent == "keep" else terms * (actual != 0)
        if reduction != "mean":
            return terms if reduction == "none" else terms.sum()
        return terms.sum() / (
            divisor or ((actual != 0).sum() if absent == "skip" else terms.numel())
        )

    return loss


dice = _of_sums(lambda i, p, y, *_: (2 * i, p + y))
jaccard = _of_sums(lambda i, p, y, *_: (i, p + y - i))
tversky = _of_sums(lambda i, p, y, alpha, beta: (i, i + alpha * (p - i) + beta * (y - i)))


def dice_cross_entropy(input, target, lambda_dice=1.0, lambda_ce=1.0, **options):
    activation, ignore_index = (
        options.get("activation", "softmax"),
        options.get("ignore_index", -100),
    )
    y, kept = _dense(input, target, activation, ignore_index, options.get("mask"))
    weight = options.get("weight")
    weight = None if weight is None else weight.to(input.dtype)
    x, y, kept = (each.movedim(1, -1).flatten(0, -2) for each in (input, y, kept))
    if activation == "sigmoid":
        terms = F.binary_cross_entropy_with_logits(x.where(kept, 0), y, weight, reduction="none")
        surprise = terms[kept].sum() if options.get("reduction") == "sum" else terms[kept].mean()
    else:
        y = y if target.shape == input.shape else y.argmax(1)
        reduction = options.get("reduction", "mean")
        surprise = F.cross_entropy(x[kept[:, 0]], y[kept[:, 0]], weight, reduction=reduction)
    return lambda_dice * dice(input, target, **options) + lambda_ce * surprise


@dataclass(frozen=True)
class Overlap:
    name: str
    function: object
    oracle: object
    options: dict = field(default_factory=dict)
    engine = "overlaps"

    def __call__(self, *inputs, **keywords):
        result = self.function(*inputs, **self.options | keywords)
        return result if torch.is_tensor(result) else torch.stack(result)

    def expected(self, *inputs, **keywords):
        return self.oracle(*inputs, **self.options | keywords)


SUMS = Overlap("sums", G.overlap_sums, overlap_sums)
DICE = Overlap("dice", G.dice_loss, dice)
JACCARD = Overlap("jaccard", G.jaccard_loss, jaccard)
TVERSKY = Overlap("tversky", G.tversky_loss, tversky, {"alpha": 0.3, "beta": 0.8})
COMBINED = Overlap(
    "combined", G.dice_cross_entropy, dice_cross_entropy, {"lambda_dice": 1.5, "lambda_ce": 0.75}
)
OVERLAPS = [SUMS, DICE, JACCARD, TVERSKY, COMBINED]


def _channels_last(x, spare=0):
    if x.dim() < 4:
        return x
    shape = (x.shape[0], *x.shape[2:], x.shape[1] + spare)
    return embedded(x, shape, lambda t: t[..., spare:].movedim(-1, 1))


def _fewer_classes(x):
    if x.dim() < 4:
        return x
    return embedded(x, (x.shape[0], x.shape[1] + 2, *x.shape[2:]), lambda t: t[:, 1:-1])


# For inputs with two axes of pixels.
MAP_LAYOUTS = {
    **{name: LAYOUTS[name] for name in ("contiguous", "offset", "every_other")},
    "cropped": LAYOUTS["unaligned_slice"],
    "transposed": lambda x: x.mT.contiguous().mT,
    "fewer_classes": _fewer_classes,
    "channels_last": _channels_last,
    "fewer_channels_last": lambda x: _channels_last(x, 3),
}
