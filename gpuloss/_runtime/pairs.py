"""What the losses on all pairs share."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gpuloss._runtime import checks, dispatch, dtypes
from gpuloss._runtime import loss as declared
from gpuloss._runtime.keywords import Keywords
from gpuloss._runtime.loss import Loss

# Up to here torch ops are faster on the CPU, and their matrix of pairs is no burden.
_MOST_WHOLE_CPU_PAIRS = 2**27
# In multiply-adds. Below this a product in autocast's dtype would only be less accurate.
_SMALLEST_AUTOCAST_PRODUCT = 2**30


class Reduction(NamedTuple):
    """The keywords of every loss."""

    code: int
    mask: Tensor | None = None
    divisor: Tensor | float | None = None
    out_dtype: torch.dtype | None = None

    def settings(self) -> tuple[object, ...]:
        """What ranks must agree on."""
        divisor = self.divisor
        return self.code, float(divisor) if isinstance(divisor, int) else divisor


def declare(name: str, reference: Callable[..., Any], **of_torch: Any) -> Loss:
    return declared.declare(
        name, reference, result_dtype=dtypes.of_matrices, bad_data=IndexError, **of_torch
    )


def check_matrices(**matrices: Any) -> None:
    for name, matrix in matrices.items():
        if checks.require_tensor(name, matrix).dim() != 2:
            raise ValueError(f"{name} must be [N, D], but has shape {list(matrix.shape)}")
    (first_name, first), *others = matrices.items()
    for name, matrix in others:
        checks.same_device(name, matrix, first_name, first)
        if matrix.shape[1] != first.shape[1]:
            raise ValueError(
                f"{first_name} and {name} must have rows of one length, but have shapes "
                f"{list(first.shape)} and {list(matrix.shape)}"
            )


def one_per_row(name: str, vector: Any, matrix_name: str, matrix: Tensor) -> Tensor:
    """On the matrix's device, where pytorch-metric-learning also moves its labels."""
    if not checks.same_shape(checks.require_tensor(name, vector).shape, matrix.shape[:1]):
        raise ValueError(
            f"{name} must have one entry per row of {matrix_name}, but has shape "
            f"{list(vector.shape)} where {matrix_name} has {list(matrix.shape)}"
        )
    if vector.is_meta:  # it has no values to move
        checks.same_device(name, vector, matrix_name, matrix)
    if vector.dtype == torch.uint64:
        vector = vector.view(torch.int64)
    elif vector.dtype in (torch.uint16, torch.uint32):
        vector = vector.long()
    elif vector.requires_grad:
        vector = vector.detach()
    moved: Tensor = vector if vector.device == matrix.device else vector.to(matrix.device)
    return moved


def indices_per_row(name: str, vector: Any, matrix_name: str, matrix: Tensor, of: str) -> Tensor:
    indices = one_per_row(name, vector, matrix_name, matrix)
    if indices.is_floating_point() or indices.is_complex() or indices.dtype == torch.bool:
        raise TypeError(f"{name} must hold indices of {of}, but has dtype {indices.dtype}")
    return indices


def learned(name: str, value: Tensor) -> Tensor:
    if value.numel() != 1:
        raise ValueError(f"{name} must hold one number, but has shape {list(value.shape)}")
    return value if value.dim() == 0 else value.reshape(())


def varying(number: float, like: Tensor) -> Tensor:
    """In compiled code a parameter is a constant, which would compile again for each value."""
    return dispatch.as_tensor(number, torch.float64, like.device)


def autocast_dtype(loss: Loss, matrices: Sequence[Tensor]) -> torch.dtype | None:
    """That of the products, if autocast chooses it."""
    left, pairs = matrices[0], matrices[0].shape[0] * matrices[-1].shape[0]
    autocasts = left.is_cuda and not loss.needs_the_core and dtypes.autocast_is_on("cuda")
    narrow = all(x.is_floating_point() and x.dtype != torch.float64 for x in matrices)
    if autocasts and narrow and pairs * left.shape[1] >= _SMALLEST_AUTOCAST_PRODUCT:
        return torch.get_autocast_dtype("cuda")
    return None


def run(
    loss: Loss,
    inputs: dict[str, Tensor],
    parameters: tuple[float, ...],
    reduction: Reduction,
    gap: str | None = None,
) -> Tensor:
    """`inputs` has the names that the user knows them by."""
    dtype = autocast_dtype(loss, with_axes(list(inputs.values()), 2))
    if dtype is not None:
        inputs = {name: x.to(dtype) if x.dim() == 2 else x for name, x in inputs.items()}
    return run_as_given(loss, inputs, parameters, reduction, gap)


def run_as_given(
    loss: Loss,
    inputs: dict[str, Tensor],
    parameters: tuple[float, ...],
    reduction: Reduction,
    gap: str | None = None,
) -> Tensor:
    tensors = tuple(inputs.values())
    matrices = with_axes(tensors, 2)
    left, pairs = matrices[0], matrices[0].shape[0] * matrices[-1].shape[0]
    on_cpu = loss.needs_the_core or (left.is_cpu and pairs > _MOST_WHOLE_CPU_PAIRS)
    code, mask, divisor, out_dtype = reduction
    keywords: Keywords = {"mask": mask, "divisor": divisor, "out_dtype": out_dtype}
    return dispatch.run(
        loss, tensors, parameters, code, keywords, gap=gap, names=tuple(inputs), on_cpu=on_cpu
    )


def result_dtype(
    loss: Loss, inputs: dict[str, Tensor], reduction: Reduction
) -> tuple[torch.dtype, torch.dtype]:
    """And that of the arithmetic, for a loss that is completed in torch ops."""
    tensors = tuple(inputs.values())
    result = dispatch.result_dtype(loss, tensors, tensors[0], reduction.out_dtype)
    return result, dtypes.arithmetic(loss.result_dtype(*tensors), result)


# For the references. Each takes the inputs in any order that gpuloss.h allows, and the mask. It
# returns the terms, and what each counts in a mean if that is not 1.

Terms = tuple[Tensor, Tensor | None]


def with_axes(inputs: Sequence[Tensor], axes: int) -> list[Tensor]:
    return [tensor for tensor in inputs if tensor.dim() == axes]


def sides(inputs: Sequence[Tensor], kept: Tensor | None) -> list[Tensor]:
    """A masked anchor that nothing else ranks becomes zero, lest a NaN in it spread."""
    left, *right = with_axes(inputs, 2)
    if right and kept is not None:
        left = torch.where(kept.unsqueeze(-1), left, 0.0)
    return [left, *right]


def dot_products(left: Tensor, right: Tensor) -> Tensor:
    if not dtypes.autocast_is_on(left.device.type):
        return left @ right.T
    with torch.autocast(left.device.type, enabled=False):
        return left @ right.T


def logits_of(left: Tensor, right: Tensor, inputs: Sequence[Tensor], scale: float) -> Tensor:
    numbers = with_axes(inputs, 0)
    return dot_products(left, right) * (numbers[0] * scale if numbers else scale)


def diagonal(scores: Tensor) -> Tensor:
    rows, columns = (torch.arange(size, device=scores.device) for size in scores.shape)
    return rows[:, None] == columns


def comparable(labels: Tensor, others: Tensor) -> tuple[Tensor, Tensor]:
    """As in the core, labels are compared as integers if all are, and otherwise as float64."""
    floating = labels.is_floating_point() or others.is_floating_point()
    dtype = torch.float64 if floating else torch.int64
    return labels.to(dtype), others.to(dtype)
