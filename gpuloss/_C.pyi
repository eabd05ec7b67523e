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
def monitored_loss(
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
) -> list[Tensor]: ...
def loss_with_hints(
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
def run_heads(
    name: str,
    inputs: Sequence[Tensor],
    heads: Sequence[tuple[Tensor, Tensor | None, Tensor | None, Tensor | None, torch.dtype]],
    gradients: Sequence[Tensor | None],
    parameters: Sequence[float],
    reduction: int,
    mask: Tensor | None,
    divisor: Tensor | None,
    strip_rows: int,
    output: Tensor,
    expected: Tensor | None,
    backward: bool,
    widens_bfloat16: bool,
    on_strip: Callable[[int, int], None] | None,
    /,
) -> None: ...
def whole_logits(
    input: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, /
) -> Tensor | None: ...
def make_shortcut(
    name: str,
    inputs: Sequence[int],
    parameters: Sequence[float],
    dim: int,
    reduction: int,
    mask: int | None,
    divisor: int | None,
    host_divisor: float | None,
    dtype: torch.dtype,
    head: tuple[int, int | None, torch.dtype] | None,
    named_tuple: type | None,
    /,
) -> object: ...
def try_shortcut(
    shortcuts: dict[bytes, object],
    arguments: tuple[object, ...],
    keywords: dict[str, object],
    mode: str,
    /,
) -> Tensor | tuple[Tensor, ...] | bytes | None: ...
def set_hooks(
    reference: Callable[..., Tensor],
    reference_backward: Callable[..., list[Tensor]],
    explain_wrong_build: Callable[[str], str],
    reject_data: Callable[[str, str], None],
    note_tracing: Callable[[], None],
    /,
) -> None: ...
