"""Which dtypes the C core reads, and the rules for a result's dtype."""

import torch
from torch import Tensor

FLOATING = frozenset({torch.float16, torch.bfloat16, torch.float32, torch.float64})
READABLE = FLOATING | {torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64}


def autocast_is_on(device_type: str) -> bool:
    return device_type != "meta" and torch.is_autocast_enabled(device_type)


def arithmetic(*dtypes: torch.dtype) -> torch.dtype:
    return torch.float64 if torch.float64 in dtypes else torch.float32


def _common(first: Tensor, second: Tensor) -> torch.dtype:
    """torch.result_type, which torch.compile cannot trace."""
    if first.dtype == second.dtype:
        return first.dtype
    if (first.dim() == 0) != (second.dim() == 0):
        sized = second if first.dim() == 0 else first
        if sized.dtype.is_floating_point:
            return sized.dtype
    return torch.promote_types(first.dtype, second.dtype)


def _as_torch_loss(dtype: torch.dtype, tensor: Tensor) -> torch.dtype:
    """Autocast runs torch's losses in float32."""
    if dtype in (torch.float32, torch.float64):
        return dtype
    if not dtype.is_floating_point:
        return torch.get_default_dtype()
    return torch.float32 if autocast_is_on(tensor.device.type) else dtype


def promoted(first: Tensor, second: Tensor) -> torch.dtype:
    return _as_torch_loss(_common(first, second), first)


def like_first(first: Tensor, _labels: Tensor) -> torch.dtype:
    return _as_torch_loss(first.dtype, first)


def at_least_float32(first: Tensor, second: Tensor) -> torch.dtype:
    return arithmetic(_common(first, second))


def first_at_least_float32(first: Tensor, _labels: Tensor) -> torch.dtype:
    return arithmetic(first.dtype)
