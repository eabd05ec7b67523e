"""Argument checks. They are the same in every backend mode, and name what the user passed."""

import numbers
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gpuloss import _dtypes
from gpuloss._table import MEAN, NONE, POINTWISE, ROWWISE, SUM, Loss

_REDUCTIONS = {"none": NONE, "mean": MEAN, "sum": SUM}


def reduction_code(reduction: str) -> int:
    if isinstance(reduction, str) and reduction in _REDUCTIONS:
        return _REDUCTIONS[reduction]
    raise ValueError(f"{reduction} is not a valid value for reduction: use 'none', 'mean' or 'sum'")


def tensors(loss: Loss, *inputs: Any) -> tuple[Tensor, ...]:
    for index, value in enumerate(inputs):
        # isinstance is slow for Tensor, which has a metaclass.
        if type(value) is not Tensor and not isinstance(value, Tensor):
            name = loss.input_names[index]
            raise TypeError(f"{name} must be a Tensor, not {type(value).__name__}")
    return inputs


def number(name: str, value: Any) -> float:
    if isinstance(value, float):
        return value
    constant_tensor = isinstance(value, Tensor) and value.dim() == 0 and not value.requires_grad
    if not (constant_tensor or isinstance(value, numbers.Real)):
        raise TypeError(f"{name} must be a number, not {type(value).__name__}")
    return float(value)


def integer(name: str, value: Any) -> int:
    if type(value) is int:
        return value
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}")
    return int(value)


def same_device(name: str, tensor: Tensor, other_name: str, other: Tensor) -> None:
    """As in torch, a 0-d CPU tensor goes with any device."""
    if tensor.device != other.device and not (tensor.is_cpu and tensor.dim() == 0):
        raise RuntimeError(
            f"Expected all tensors to be on the same device, but {name} is on {tensor.device} "
            f"and {other_name} is on {other.device}"
        )


def _broadcast(first: Sequence[int], second: Sequence[int]) -> list[int] | None:
    if len(first) < len(second):
        first, second = second, first
    shape = list(first)
    for axis in range(-len(second), 0):
        if shape[axis] == 1:
            shape[axis] = second[axis]
        elif second[axis] != 1 and second[axis] != shape[axis]:
            return None
    return shape


def broadcast_shape(loss: Loss, inputs: Sequence[Tensor]) -> list[int]:
    shape: list[int] = []
    for tensor in inputs:
        wider = _broadcast(shape, tensor.shape)
        if wider is None:
            shapes = (f"{n} {list(t.shape)}" for n, t in zip(loss.input_names, inputs, strict=True))
            raise RuntimeError(f"The sizes must match or broadcast, but are {' and '.join(shapes)}")
        shape = wider
    return shape


def mask(loss: Loss, inputs: Sequence[Tensor], dim: int, value: Any) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"mask must be a Tensor, not {type(value).__name__}")
    if loss.engine in (POINTWISE, ROWWISE):
        terms = broadcast_shape(loss, inputs)
    else:
        terms = list(inputs[0].shape)
    if loss.engine != POINTWISE:
        del terms[dim]
    if _broadcast(terms, value.shape) != terms:
        raise RuntimeError(
            f"mask has shape {list(value.shape)}, which does not broadcast to the unreduced "
            f"loss's shape {terms}"
        )


def divisor(value: Any, reduction: str) -> None:
    if reduction != "mean":
        raise ValueError(f"divisor needs reduction='mean', but reduction is {reduction!r}")
    if isinstance(value, Tensor):
        if value.dim() != 0:
            raise ValueError(f"divisor must be 0-d, but has shape {list(value.shape)}")
    elif not isinstance(value, numbers.Real):
        raise TypeError(f"divisor must be a number or a 0-d Tensor, not {type(value).__name__}")


def out_dtype(value: Any) -> torch.dtype:
    if not isinstance(value, torch.dtype) or value not in _dtypes.FLOATING:
        raise TypeError(f"out_dtype must be float16, bfloat16, float32 or float64, not {value!r}")
    return value
