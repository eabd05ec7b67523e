"""Steps that several references share."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from gpuloss._runtime.extension import build

OPEN_BOUNDS = build.OPEN_BOUNDS
BAD_MASK = "mask must hold only 0 and 1"  # as the core says it
HALF_LOG_TWO_PI = 0.5 * math.log(2 * math.pi)
COSINE_EPS = 9.999999960041972e-13  # torch's, a float32


def product(factor: Tensor, value: Tensor) -> Tensor:
    """A zero factor cancels an infinite value, and its own derivative stays infinite."""
    cancelled = (factor == 0) & value.isinf()
    # The second product is 0, but overflows on the way back.
    largest = torch.where(cancelled, value.detach().nan_to_num(), 0.0)
    unbounded = torch.where(cancelled, factor, 0.0) * largest * 2
    return factor * torch.where(cancelled, 0.0, value) + unbounded


def with_last_axes(tensor: Tensor, count: int) -> Tensor:
    """Of size 1, so that its classes broadcast over that many axes of pixels."""
    return tensor[(..., *[None] * count)]


def softplus(x: Tensor) -> Tensor:
    """Past this threshold it is x even in float64, and exp(x) is still far from overflow."""
    return torch.nn.functional.softplus(x, threshold=40)


def logistic_loss(logit: Tensor, no: Tensor, yes: Tensor) -> Tensor:
    return product(no, softplus(logit)) + product(yes, softplus(-logit))


def has_slope(shortfall: Tensor) -> Tensor:
    """Whether torch's clamp at 0 passes a gradient on."""
    return shortfall > 0 if OPEN_BOUNDS else shortfall >= 0


def hinge(shortfall: Tensor) -> Tensor:
    """max(0, shortfall), with the slope of torch's clamp at 0, and none at NaN."""
    return torch.where(has_slope(shortfall), shortfall, shortfall.detach().clamp_min(0))


def largest_of(logits: Tensor) -> Tensor:
    """Each row's, as a constant that broadcasts. An empty row's is 0."""
    rows = logits.detach()
    return rows.amax(-1, keepdim=True) if rows.shape[-1] else rows.sum(-1, keepdim=True)


def below_largest(logits: Tensor) -> Tensor:
    """The same softmax, from logits that can be scaled without losing their differences."""
    return logits - largest_of(logits)


def scaled_for_softmax(logits: Tensor, scale: float) -> Tensor:
    return logits if scale == 1 else below_largest(logits) * scale


def is_dtensor(tensor: Tensor) -> bool:
    return hasattr(tensor, "placements")


def log_softmax(logits: Tensor) -> Tensor:
    """Under loss_parallel, torch's leaves its derivative to an NLL that must follow."""
    if not is_dtensor(logits):
        return logits.log_softmax(-1)
    lowered = below_largest(logits)
    return lowered - lowered.exp().sum(-1, keepdim=True).log()


def widened(*tensors: Tensor) -> list[Tensor]:
    """To float64, on the devices that have it."""
    return [x if x.is_mps else x.double() for x in tensors]


def reject(bad: Tensor, error: type[Exception], message: str) -> None:
    """Raises on the CPU. Elsewhere, and in traced code, it asserts without waiting."""
    if torch.compiler.is_compiling():
        torch._assert_async(~bad.any(), message)
        return
    bad = torch.func.debug_unwrap(bad)  # vmap has no rule for either way of asking
    if hasattr(bad, "to_local"):
        bad = bad.to_local()  # a DTensor's shard
    if not bad.is_cpu or type(bad) is not Tensor or is_in_torch_dispatch_mode():
        torch._assert_async(~bad.any(), message)
    elif bad.any():
        raise error(message)


def kept_by(mask: Tensor) -> Tensor:
    kept = mask != 0
    if mask.dtype != torch.bool:
        reject(kept & (mask != 1), ValueError, BAD_MASK)
    return kept


def at_classes(values: Tensor, classes: Tensor) -> Tensor:
    picked: Any = values.gather(-1, classes.unsqueeze(-1))
    if is_dtensor(picked):  # from sharded classes, it can be summed only once and in this shape
        from torch.distributed.tensor import Replicate

        whole = [Replicate() if place.is_partial() else place for place in picked.placements]
        picked = picked.redistribute(placements=whole)
    return torch.squeeze(picked, -1)


def weights_at(weight: Tensor, classes: Tensor) -> Tensor:
    return at_classes(weight.expand(*classes.shape, -1), classes)


def check_classes(classes: Tensor, width: int, error: type[Exception]) -> None:
    reject((classes < 0) | (classes >= width), error, "A class index in target is out of bounds")


def squashed(logits: Tensor, scale: float, softcap: float) -> tuple[Tensor, float]:
    """Two factors of the scaled and capped logits."""
    return (logits, scale) if softcap == 0 else ((logits * (scale / softcap)).tanh(), softcap)


def logsumexp(logits: Tensor, scale: float) -> Tensor:
    """torch's takes its gradient from the rounded result, which is coarse for huge logits."""
    largest = largest_of(logits)
    return largest.squeeze(-1) * scale + ((logits - largest) * scale).logsumexp(-1)
