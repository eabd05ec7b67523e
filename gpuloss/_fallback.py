"""gpuloss::loss in torch ops: for `torch` mode, and for all that goes beyond a first derivative."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gpuloss import _dtypes
from gpuloss._table import BY_NAME, NONE, ROWWISE, STRIPS, SUM


def _terms(
    name: str,
    inputs: Sequence[Tensor],
    parameters: Sequence[float],
    dim: int,
    kept: Tensor | None,
    real: torch.dtype,
) -> tuple[Tensor, Tensor | None]:
    """Returns the terms, and which of them the loss itself counts in a mean."""
    loss = BY_NAME[name]
    reference: Any = loss.reference
    if loss.engine == STRIPS:
        terms, counted = reference(inputs[0].to(real), *inputs[1:], *parameters)
        return terms, counted
    inputs = [tensor.to(real) for tensor in inputs]
    if loss.engine == ROWWISE:
        inputs = [tensor.movedim(dim, -1) for tensor in torch.broadcast_tensors(*inputs)]
        kept = None if kept is None else kept.unsqueeze(-1)
    if kept is not None:
        # Dropping the term alone would still let its NaN into the gradient.
        inputs = [torch.where(kept, tensor, 1.0) for tensor in inputs]
    return reference(*inputs, *parameters), None


def evaluate(
    name: str,
    inputs: Sequence[Tensor],
    parameters: Sequence[float],
    dim: int,
    reduction: int,
    mask: Tensor | None,
    divisor: Tensor | None,
    host_divisor: float | None,
    dtype: torch.dtype,
) -> Tensor:
    real = _dtypes.arithmetic(dtype, *(tensor.dtype for tensor in inputs))
    kept = None if mask is None else mask != 0
    terms, counted = _terms(name, inputs, parameters, dim, kept, real)
    if kept is not None:
        terms = torch.where(kept, terms, 0.0)
        counted = kept.expand(terms.shape) if counted is None else kept & counted
    if reduction == NONE:
        return terms.to(dtype)
    total = terms.sum()
    if reduction == SUM:
        return total.to(dtype)

    denominator = host_divisor if divisor is None else divisor.to(real)
    if counted is not None:
        count = counted.sum()
        chosen = count.to(real) if denominator is None else denominator + total.new_zeros(())
        denominator = torch.where(count > 0, chosen, 1.0)
    return (total / (terms.numel() if denominator is None else denominator)).to(dtype)


def differentiate(
    upstream: Tensor, wanted: int, name: str, inputs: Sequence[Tensor], *rest: Any
) -> list[Tensor]:
    """Returns the gradient for each input whose bit is set in `wanted`."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Fresh views give partial derivatives even if one input was computed from another.
        views = [tensor.view_as(tensor) for tensor in inputs]
        value = evaluate(name, views, *rest)
    targets = [view for index, view in enumerate(views) if wanted >> index & 1]
    if not targets:
        return []
    return list(torch.autograd.grad(value, targets, upstream, create_graph=create_graph))
