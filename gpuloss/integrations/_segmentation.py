"""What the adapters for MONAI and segmentation_models_pytorch share."""

import torch
from torch import Tensor

from gpuloss._runtime import checks
from gpuloss._runtime.dispatch import run
from gpuloss._runtime.keywords import Keywords
from gpuloss.losses.focal import INDEXED_SIGMOID_FOCAL, SOFT_SIGMOID_FOCAL, indexed_inputs


def ignored_value(ignore_index: int | None, target: Tensor) -> int:
    """These libraries compare in the target's dtype, where -1 is the byte 255."""
    if ignore_index is None:
        return -(2**62)
    return ignore_index % 256 if target.dtype == torch.uint8 else ignore_index


def along_classes(vector: Tensor, input: Tensor) -> Tensor:
    """These libraries keep a class weight on the host, unless the loss is moved."""
    return vector.to(input.device, non_blocking=vector.is_cpu).view(-1, *[1] * (input.dim() - 2))


def sigmoid_focal(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None,
    gamma: float,
    alpha: float | None,
    reduction: str,
    keywords: Keywords,
    *,
    signed: bool,
) -> Tensor:
    """`input` is [N, C, ...]. `target` has its shape, or classes as [N, 1, ...], where C is none of
    them. `signed` chooses the miss of a soft target."""
    code = checks.reduction(reduction)
    parameters = (gamma * 1.0, *((1.0, 1.0) if alpha is None else (alpha * 1.0, 1.0 - alpha)))
    if not checks.same_shape(target.shape, input.shape):
        indexed = indexed_inputs(input, target, 1)
        if weight is None:
            return run(INDEXED_SIGMOID_FOCAL, indexed, parameters, code, keywords)
        target = (indexed[1] == indexed[2]).to(input.dtype)
    inputs = (input, target, *(() if weight is None else (along_classes(weight, input),)))
    return run(SOFT_SIGMOID_FOCAL, inputs, (*parameters, float(signed)), code, keywords)
