"""Reductions in two stages. Inductor would cut a whole tensor into uneven parts, whose loads it
does not vectorise, and into which it fuses neither a long formula nor what backward saves."""

import math
from typing import Any

import torch
from torch import Tensor

_FEW_ELEMENTS = 8192  # up to here, Inductor does not cut a sum
_FEWEST_PARTS = 1024  # that fill a GPU
_SMALLEST_PART = 512
_SHORTEST_ROW = 16  # whose sum costs little to store


def expected(size: Any) -> int:
    """A size as it was traced, without a guard. 0 if it depends on data."""
    return size if isinstance(size, int) else size.node.hint or 0


def _even_part(count: int, row: int) -> int:
    """A size of whole rows that divides `count`, and is aligned and fills a GPU if it can. 0 if
    none divides it."""
    sizes = [n for n in range(_SMALLEST_PART, _FEW_ELEMENTS + 1) if count % n == n % row == 0]
    return max(sizes, key=lambda n: (n % 16 == 0, min(count // n, _FEWEST_PARTS), n), default=0)


def _in_parts(tensor: Tensor, like: Tensor) -> tuple[Tensor, list[int]]:
    """The same elements, and the axes of one part, which is a stretch of `like`'s memory."""
    order = sorted(range(like.dim()), key=lambda axis: -expected(like.stride(axis)))
    tensor, count = tensor.permute(order), like.numel()
    if expected(count) <= _FEW_ELEMENTS:
        return tensor, list(range(tensor.dim()))
    # Whole axes come first, since only then can a producer's softmax join in.
    sizes = [expected(size) for size in tensor.shape]
    outer = max(axis for axis in range(len(sizes)) if math.prod(sizes[axis:]) >= _SMALLEST_PART)
    if math.prod(sizes[:outer]) < _FEWEST_PARTS and math.prod(sizes[outer:]) > _FEW_ELEMENTS:
        inner = math.prod(sizes[outer + 1 :])
        if inner >= _SHORTEST_ROW:
            outer += 1
        elif isinstance(count, int) and (size := _even_part(math.prod(sizes[outer:]), inner)):
            return tensor.reshape(-1, size), [1]
    return tensor, list(range(outer, len(sizes)))


def add_up(tensor: Tensor, like: Tensor, dtype: torch.dtype | None) -> Tensor:
    parts, axes = _in_parts(tensor, like)
    return parts.sum(axes, dtype=dtype).sum()


def any_by_part(flags: Tensor) -> Tensor:
    parts, axes = _in_parts(flags, flags)
    return parts.any(axes)
