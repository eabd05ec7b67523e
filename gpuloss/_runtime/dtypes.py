"""Which dtypes the C core reads, and the rules for a result's dtype, which are torch's."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

FLOATING = frozenset({torch.float16, torch.bfloat16, torch.float32, torch.float64})
READABLE = FLOATING | {torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64}

Rule = Callable[..., torch.dtype]  # from a loss's inputs


def autocast_is_on(device_type: str) -> bool:
    return device_type != "meta" and torch.is_autocast_enabled(device_type)


def arithmetic(*dtypes: torch.dtype) -> torch.dtype:
    return torch.float64 if torch.float64 in dtypes else torch.float32


def widest(*tensors: Tensor) -> torch.dtype:
    dtypes = [tensor.dtype for tensor in tensors if tensor.dtype.is_floating_point]
    return functools.reduce(torch.promote_types, dtypes) if dtypes else torch.get_default_dtype()


def promoted(*tensors: Tensor) -> torch.dtype:
    """As torch.result_type, which torch.compile cannot trace: 0-d tensors yield to the others."""
    sized = [tensor for tensor in tensors if tensor.dim() > 0 and tensor.dtype.is_floating_point]
    return widest(*(sized or tensors))


def first(tensor: Tensor, *_others: Tensor) -> torch.dtype:
    return widest(tensor)


def second(_first: Tensor, tensor: Tensor, *_others: Tensor) -> torch.dtype:
    return widest(tensor)


def first_two(tensor: Tensor, other: Tensor, *_others: Tensor) -> torch.dtype:
    """Integers become the default dtype before they meet the other input."""
    return torch.promote_types(widest(tensor), widest(other))


def first_and_weight(tensor: Tensor, _target: Tensor, *weight: Tensor) -> torch.dtype:
    return widest(tensor, *weight)


def rate_and_count(rate: Tensor, count: Tensor) -> torch.dtype:
    return promoted(rate, count) if rate.dtype.is_floating_point else first_two(rate, count)


def at_least_float32(*tensors: Tensor) -> torch.dtype:
    return arithmetic(promoted(*tensors))


def first_at_least_float32(tensor: Tensor, *_others: Tensor) -> torch.dtype:
    return arithmetic(tensor.dtype)


def of_matrices(*tensors: Tensor) -> torch.dtype:
    return arithmetic(*[tensor.dtype for tensor in tensors if tensor.dim() == 2])
