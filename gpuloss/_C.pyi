from collections.abc import Callable, Sequence

import torch
from torch import Tensor

HAS_CUDA: bool
MAX_BINS: int

def loss(
    name: str,
    inputs: Sequence[Tensor],
    parameters: Sequence[float],
    dim: int,
    reduction: int,
    mask: Tensor | None,
    divisor: Tensor | None,
    host_divisor: float | None,
    dtype: torch.dtype,
    /,
) -> Tensor: ...
def try_loss(
    name: str,
    inputs: tuple[Tensor, ...],
    parameters: tuple[float, ...],
    dim: int,
    reduction: int,
    mode: str,
    /,
) -> Tensor | None: ...
def set_hooks(
    reference: Callable[..., Tensor],
    reference_backward: Callable[..., list[Tensor]],
    explain_wrong_build: Callable[[str], str],
    /,
) -> None: ...
