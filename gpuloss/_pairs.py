"""What the functions of the losses on all pairs share."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gpuloss import _checks, _dispatch, _dtypes
from gpuloss._batches import Batch
from gpuloss._table import FAST_AP, NONE, SUM, Loss

# Up to here torch ops are faster on the CPU, and their matrix of pairs is no burden.
_MOST_WHOLE_CPU_PAIRS = 2**27
# In multiply-adds. Below this a product in autocast's dtype would only be less accurate.
_SMALLEST_AUTOCAST_PRODUCT = 2**30


class Reduction(NamedTuple):
    """The keywords of every loss."""

    code: int
    mask: Tensor | None
    divisor: Tensor | float | None
    out_dtype: torch.dtype | None

    def settings(self) -> tuple[object, ...]:
        """What ranks must agree on."""
        divisor = self.divisor
        return self.code, float(divisor) if isinstance(divisor, int) else divisor


def check_matrices(**matrices: Any) -> None:
    for name, matrix in matrices.items():
        if _checks.require_tensor(name, matrix).dim() != 2:
            raise ValueError(f"{name} must be [N, D], but has shape {list(matrix.shape)}")
    (first_name, first), *others = matrices.items()
    for name, matrix in others:
        _checks.same_device(name, matrix, first_name, first)
        if matrix.shape[1] != first.shape[1]:
            raise ValueError(
                f"{first_name} and {name} must have rows of one length, but have shapes "
                f"{list(first.shape)} and {list(matrix.shape)}"
            )


def one_per_row(name: str, vector: Any, matrix_name: str, matrix: Tensor) -> Tensor:
    """On the matrix's device, where pytorch-metric-learning also moves its labels."""
    if not _checks.same_shape(_checks.require_tensor(name, vector).shape, matrix.shape[:1]):
        raise ValueError(
            f"{name} must have one entry per row of {matrix_name}, but has shape "
            f"{list(vector.shape)} where {matrix_name} has {list(matrix.shape)}"
        )
    if vector.is_meta:  # it has no values to move
        _checks.same_device(name, vector, matrix_name, matrix)
    if vector.dtype == torch.uint64:
        vector = vector.view(torch.int64)
    elif vector.dtype in (torch.uint16, torch.uint32):
        vector = vector.long()
    elif vector.requires_grad:
        vector = vector.detach()
    moved: Tensor = vector if vector.device == matrix.device else vector.to(matrix.device)
    return moved


def learned(name: str, value: Tensor) -> Tensor:
    if value.numel() != 1:
        raise ValueError(f"{name} must hold one number, but has shape {list(value.shape)}")
    return value if value.dim() == 0 else value.reshape(())


def varying(number: float, like: Tensor) -> Tensor:
    """In compiled code a parameter is a constant, which would compile again for each value."""
    return _dispatch.as_tensor(number, torch.float64, like.device)


def run(
    loss: Loss,
    inputs: dict[str, Tensor],
    parameters: tuple[float, ...],
    reduction: Reduction,
    gap: str | None = None,
) -> Tensor:
    """`inputs` has the names that the user knows them by."""
    tensors = tuple(inputs.values())
    matrices = [tensor for tensor in tensors if tensor.dim() == 2]
    left, pairs = matrices[0], matrices[0].shape[0] * matrices[-1].shape[0]
    autocasts = left.is_cuda and loss is not FAST_AP and _dtypes.autocast_is_on("cuda")
    narrow = all(x.is_floating_point() and x.dtype != torch.float64 for x in matrices)
    if autocasts and narrow and pairs * left.shape[1] >= _SMALLEST_AUTOCAST_PRODUCT:
        dtype = torch.get_autocast_dtype("cuda")
        tensors = tuple(x.to(dtype) if x.dim() == 2 else x for x in tensors)
    on_cpu = loss is FAST_AP or (left.is_cpu and pairs > _MOST_WHOLE_CPU_PAIRS)
    return _dispatch.run(
        loss, tensors, parameters, *reduction, gap=gap, names=tuple(inputs), on_cpu=on_cpu
    )


def result_dtype(
    loss: Loss, inputs: dict[str, Tensor], reduction: Reduction
) -> tuple[torch.dtype, torch.dtype]:
    """And that of the arithmetic, for a loss that is completed in torch ops."""
    tensors = tuple(inputs.values())
    result = _dispatch.result_dtype(loss, tensors, tensors[0], reduction.out_dtype)
    return result, _dtypes.arithmetic(loss.result_dtype(*tensors), result)


def run_on_batch(
    batch: Batch,
    loss: Loss,
    inputs: dict[str, Tensor],
    parameters: tuple[float, ...],
    reduction: Reduction,
    count: Callable[[], Tensor] | None = None,
    gap: str | None = None,
) -> Tensor:
    """`inputs` are gathered. `count` gives what each anchor counts in a mean, if that is not 1."""
    code, mask, divisor, _ = reduction
    if code == NONE:
        return run(loss, inputs, parameters, reduction, gap)
    if divisor is not None:
        _checks.divisor(divisor, code)
    dtype, wide = result_dtype(loss, inputs, reduction)
    own_sum = run(loss, inputs, parameters, Reduction(SUM, mask, None, wide), gap)
    anchors = next(iter(inputs.values()))
    counts = anchors.new_ones(len(anchors), dtype=torch.bool) if count is None else count()
    own_count = (counts if mask is None else counts * (mask != 0)).sum()
    return batch.reduce(own_sum, own_count, code, divisor).to(dtype)
