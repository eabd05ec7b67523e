"""What the Python side knows about each loss of the C core."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from gpuloss import _dtypes
from gpuloss.reference import pointwise, rowwise, strips

# As in gpuloss.h.
NONE, MEAN, SUM = range(3)
POINTWISE, ROWWISE, STRIPS = range(3)


@dataclass(frozen=True)
class Loss:
    name: str  # in the C core
    engine: int
    input_names: tuple[str, ...]
    # The unreduced loss in torch ops, from the inputs and then the parameters. A rowwise one has
    # its classes last. A strips one also returns which terms a mean counts, or None for all.
    reference: Callable[..., Tensor] | Callable[..., tuple[Tensor, Tensor | None]]
    result_dtype: Callable[..., torch.dtype] = _dtypes.at_least_float32
    # torch's own op, from the inputs, the parameters and the reduction.
    torch_op: Callable[..., Tensor] | None = None


VALUE = Loss("value", POINTWISE, ("values", "returns"), pointwise.value)
HINGE_EMBEDDING = Loss(
    "hinge_embedding",
    POINTWISE,
    ("input", "target"),
    pointwise.hinge_embedding,
    _dtypes.like_first,
    torch.hinge_embedding_loss,
)
POISSON_NLL = Loss(
    "poisson_nll",
    POINTWISE,
    ("input", "target"),
    pointwise.poisson_nll,
    _dtypes.promoted,
    pointwise.torch_poisson_nll,
)
CHI_SQUARE = Loss("chi_square", ROWWISE, ("p_logits", "q_logits"), rowwise.chi_square)
FAST_AP = Loss(
    "fast_ap", STRIPS, ("embeddings", "labels"), strips.fast_ap, _dtypes.first_at_least_float32
)

BY_NAME = {loss.name: loss for loss in tuple(globals().values()) if isinstance(loss, Loss)}
