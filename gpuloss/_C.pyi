from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

HAS_CUDA: bool
MAX_BINS: int
MAX_OVERLAP_CLASSES: int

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
    expected: Tensor | None,
    host_expected: float | None,
    overwrites: bool,
    monitored: bool,
    /,
) -> list[Tensor]: ...
def step_across_ranks(
    name: str,
    tensors: Sequence[Tensor],
    biased: Sequence[int],
    parameters: Sequence[float],
    autocast: torch.dtype | None,
    strip_rows: int,
    wanted: int,
    output: Tensor,
    upstream: Tensor,
    exchange: Callable[[int, int], None],
    /,
) -> list[Tensor | None]: ...
def attach(
    loss: Tensor,
    tensors: Sequence[Tensor],
    gradients: Sequence[Tensor | None],
    guess: Tensor | None,
    class_axis: int,
    /,
) -> Tensor: ...
def whole_logits(
    input: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, /
) -> Tensor | None: ...
def describe(name: str, /) -> dict[str, Any]: ...
def list_losses() -> list[str]: ...
def steepest_slope(name: str, input: int, parameters: Sequence[float], /) -> float: ...
def make_shortcut(
    constants: Sequence[float],
    operations: Sequence[tuple[str, int, int, bool]],
    name: str,
    inputs: Sequence[int],
    parameters: Sequence[int],
    dim: int,
    reduction: int,
    mask: int | None,
    divisor: int | None,
    host_divisor: int | None,
    dtype: torch.dtype,
    expected: int | None,
    host_expected: int | None,
    head: tuple[int, int | None, torch.dtype] | None,
    named_tuple: type | None,
    /,
) -> object: ...
def try_shortcut(
    shortcuts: dict[bytes, tuple[object, ...]],
    arguments: tuple[object, ...],
    keywords: dict[str, object],
    mode: str,
    /,
) -> Tensor | tuple[Tensor, ...] | bytes | None: ...
def set_hooks(**functions: Callable[..., Any]) -> None: ...
