"""torch's own op for each loss, called with the reduction, the parameters and the core's inputs.

These sit below torch.nn.functional, so they neither repeat its warnings nor see `gpuloss.patch`.
One returns None where torch has no op for the call.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from gpuloss import _torch_functions

TorchOp = Callable[..., Tensor | None]
_Numbers = Sequence[float]

_nn: Any = torch._C._nn
_multilabel_soft_margin_loss: Any = _torch_functions.unpatched("multilabel_soft_margin_loss")


def _distance(name: str) -> TorchOp:
    def op(reduction: int, numbers: _Numbers, *inputs: Tensor) -> Tensor | None:
        # With an integer target, backward raises.
        if len(inputs) > 2 or not (inputs[1].is_floating_point() or inputs[1].is_complex()):
            return None
        result: Tensor = getattr(_nn, name)(*torch.broadcast_tensors(*inputs), reduction, *numbers)
        return result

    return op


l1, mse = _distance("l1_loss"), _distance("mse_loss")
smooth_l1, _unweighted_huber = _distance("smooth_l1_loss"), _distance("huber_loss")


def huber(reduction: int, numbers: _Numbers, *inputs: Tensor) -> Tensor | None:
    if len(inputs) < 3 or reduction != 0:
        return _unweighted_huber(reduction, numbers, *inputs)
    terms = _unweighted_huber(reduction, numbers, *inputs[:2])  # for its strides
    return None if terms is None else terms * inputs[2]


def poisson_nll(reduction: int, numbers: _Numbers, input: Tensor, target: Tensor) -> Tensor:
    log_input, full, eps = numbers
    return torch.poisson_nll_loss(input, target, bool(log_input), bool(full), eps, reduction)


def bce(
    reduction: int, _: _Numbers, input: Tensor, target: Tensor, weight: Tensor | None = None
) -> Any:
    weight = None if weight is None else weight.expand(target.shape)
    return _nn.binary_cross_entropy(input, target, weight, reduction)


def bce_with_logits(
    reduction: int, _: _Numbers, input: Tensor, target: Tensor, weight: Tensor | None = None
) -> Tensor:
    return torch.binary_cross_entropy_with_logits(input, target, weight, None, reduction)


def balanced_bce_with_logits(
    reduction: int,
    _: _Numbers,
    input: Tensor,
    target: Tensor,
    pos_weight: Tensor,
    weight: Tensor | None = None,
) -> Tensor:
    return torch.binary_cross_entropy_with_logits(input, target, weight, pos_weight, reduction)


def soft_margin(reduction: int, _: _Numbers, input: Tensor, target: Tensor) -> Any:
    return None if target.requires_grad else _nn.soft_margin_loss(input, target, reduction)


def kl_div(reduction: int, numbers: _Numbers, input: Tensor, target: Tensor) -> Tensor:
    return torch.kl_div(input, target, reduction, log_target=bool(numbers[0]))


def hinge_embedding(reduction: int, numbers: _Numbers, input: Tensor, target: Tensor) -> Tensor:
    return torch.hinge_embedding_loss(input, target, numbers[0], reduction)


def margin_ranking(
    reduction: int, numbers: _Numbers, first: Tensor, second: Tensor, target: Tensor
) -> Tensor:
    return torch.margin_ranking_loss(first, second, target, numbers[0], reduction)


def nll(
    reduction: int, numbers: _Numbers, input: Tensor, target: Tensor, weight: Tensor | None = None
) -> Any:
    return _nn.nll_loss_nd(input, target, weight, reduction, int(numbers[0]))


def _adds_to_torchs(numbers: _Numbers) -> bool:
    z_loss, logit_scale, softcap = numbers[-3:]
    return z_loss != 0 or logit_scale != 1 or softcap != 0


def cross_entropy(
    reduction: int, numbers: _Numbers, input: Tensor, target: Tensor, weight: Tensor | None = None
) -> Any:
    ignore_index, smoothing = numbers[:2]
    if _adds_to_torchs(numbers):
        return None
    return _nn.cross_entropy_loss(input, target, weight, reduction, int(ignore_index), smoothing)


def soft_cross_entropy(
    reduction: int, numbers: _Numbers, input: Tensor, target: Tensor, weight: Tensor | None = None
) -> Any:
    if _adds_to_torchs(numbers):
        return None
    if weight is not None and torch.compiler.is_compiling():
        return None  # it cannot take a weight of symbolic size
    weight = None if weight is None else weight.flatten()
    return _nn.cross_entropy_loss(input, target, weight, reduction, -100, numbers[0])


def multilabel_soft_margin(
    reduction: int, _: _Numbers, input: Tensor, target: Tensor, weight: Tensor | None = None
) -> Any:
    """torch has this one in Python alone."""
    name = ("none", "mean", "sum")[reduction]
    return _multilabel_soft_margin_loss(input, target, weight, reduction=name)


def multi_margin(
    reduction: int, numbers: _Numbers, input: Tensor, target: Tensor, weight: Tensor | None = None
) -> Any:
    if target.numel() == 0:
        return None  # torch leaves the result unwritten
    return _nn.multi_margin_loss(input, target, int(numbers[0]), numbers[1], weight, reduction)


def multilabel_margin(reduction: int, _: _Numbers, input: Tensor, target: Tensor) -> Any:
    return None if target.numel() == 0 else _nn.multilabel_margin_loss(input, target, reduction)


def cosine_embedding(
    reduction: int, numbers: _Numbers, first: Tensor, second: Tensor, target: Tensor
) -> Tensor:
    return torch.cosine_embedding_loss(first, second, target, numbers[0], reduction)


def triplet_margin(
    reduction: int, numbers: _Numbers, anchor: Tensor, positive: Tensor, negative: Tensor
) -> Tensor:
    margin, p, eps, swap = numbers
    return torch.triplet_margin_loss(
        anchor, positive, negative, margin, p, eps, bool(swap), reduction
    )


def triplet_with_distance(reduction: int, numbers: _Numbers, *inputs: Tensor) -> Tensor:
    """Autocast leaves this one alone on the CPU."""
    with torch.autocast("cpu", enabled=False):
        return triplet_margin(reduction, numbers, *inputs)
