"""gpuloss::loss in torch ops: for `torch` mode, and for all that goes beyond a first derivative."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from gpuloss._runtime import checks, dtypes
from gpuloss._runtime.formulas import kept_by
from gpuloss._runtime.loss import (
    BY_NAME,
    LATTICE,
    MEAN,
    NONE,
    OVERLAPS,
    POINTWISE,
    ROWWISE,
    STRIPS,
    SUM,
    Loss,
)

# The terms, and what each counts in a mean if that is not 1.
_Terms = tuple[Tensor, Tensor | None]
# The sum of a tensor in the terms' shape, given the terms and the sum's dtype.
_Adder = Callable[[Tensor, Tensor, torch.dtype | None], Tensor]


def _plain_sum(tensor: Tensor, _terms: Tensor, dtype: torch.dtype | None) -> Tensor:
    return tensor.sum(dtype=dtype)


def _harmless_where_dropped(inputs: Sequence[Tensor], kept: Tensor | None) -> list[Tensor]:
    """Dropping the term alone would still let its NaN into the gradient."""
    return [tensor if kept is None else torch.where(kept, tensor, 0.5) for tensor in inputs]


def _pointwise_terms(
    loss: Loss, inputs: Sequence[Tensor], parameters: Sequence[float], kept: Tensor | None
) -> _Terms:
    data = _harmless_where_dropped(inputs, kept)
    if len(inputs) == loss.input_count:
        return loss.reference(*data, *parameters), None
    weight = data.pop()
    terms = loss.reference(*data, *parameters) * weight
    if not loss.mean_by_weights:
        return terms, None
    if checks.same_shape(inputs[-1].shape, terms.shape) or terms.numel() == 0:
        return terms, weight
    # As in torch, a weight counts once, however often it is broadcast.
    return terms, weight * (inputs[-1].numel() / terms.numel())


def _rowwise_terms(
    loss: Loss, inputs: Sequence[Tensor], parameters: Sequence[float], kept: Tensor | None, dim: int
) -> _Terms:
    leading = loss.leading(inputs)
    rank = max([tensor.dim() for tensor in leading])
    rows = [x if x.dim() == rank else x[(None,) * (rank - x.dim())] for x in leading]
    if dim not in (-1, rank - 1):  # even a view hides a producer from Inductor's patterns
        rows = [tensor.movedim(dim, -1) for tensor in rows]
    whole_rows = None if kept is None else kept.unsqueeze(-1)
    arguments: list[Tensor | None] = [*_harmless_where_dropped(rows, whole_rows)]
    if loss.label_input:
        label, *weight = inputs[loss.label_input :]
        label_kept = whole_rows if label.dim() == rank else kept
        arguments += [label if label_kept is None else torch.where(label_kept, label, 0), *weight]
    if len(arguments) < len(loss.input_names):
        arguments.append(None)
    result = loss.reference(*arguments, *parameters)
    return result if isinstance(result, tuple) else (result, None)


def reduce(
    terms: Tensor,
    reduction: int,
    kept: Tensor | None,
    divisor: Tensor | float | None,
    counts: Tensor | None = None,
    add_up: _Adder = _plain_sum,
) -> Tensor:
    """With `kept`, a mean of nothing is 0."""
    if kept is not None:
        terms = torch.where(kept, terms, 0.0)
    if reduction == NONE:
        return terms
    # Weights that fit float32 may have a sum that does not.
    weighted = counts is not None and counts.is_floating_point() and not terms.is_mps
    total = add_up(terms, terms, torch.float64 if weighted else None)
    if reduction == SUM:
        return total

    def count_of(shares: Tensor) -> Tensor:
        count = add_up(shares.expand(terms.shape), terms, total.dtype if weighted else None)
        return count.to(total.dtype)

    if kept is None:
        if divisor is not None:
            return total / divisor
        return total / (terms.numel() if counts is None else count_of(counts))
    if divisor is None:
        denominator = count = count_of(kept if counts is None else torch.where(kept, counts, 0))
    else:
        denominator, count = divisor + total.new_zeros(()), count_of(kept)
    return torch.where(count != 0, total / torch.where(count != 0, denominator, 1.0), 0.0)


def evaluate(name: str, *rest: Any) -> Tensor:
    return evaluate_by(BY_NAME[name], *rest)


def evaluate_by(
    loss: Loss,
    inputs: Sequence[Tensor],
    parameters: Sequence[float],
    dim: int,
    reduction: int,
    mask: Tensor | None,
    divisor: Tensor | None,
    host_divisor: float | None,
    dtype: torch.dtype,
    add_up: _Adder = _plain_sum,
) -> Tensor:
    if loss.engine == STRIPS:
        real = dtypes.arithmetic(dtype, dtypes.of_matrices(*inputs))
        inputs = [x if x.dim() == 1 else x.to(real) for x in inputs]
    elif loss.engine == LATTICE:
        real = dtypes.arithmetic(dtype, *(tensor.dtype for tensor in inputs))
        inputs = [inputs[0].to(real), *inputs[1:]]
    else:
        maps = inputs[:2] if loss.engine == OVERLAPS else inputs
        real = dtypes.arithmetic(dtype, *(tensor.dtype for tensor in maps))
        has_classes = loss.engine == OVERLAPS and inputs[1].dim() < inputs[0].dim()
        label = 1 if has_classes else loss.label_input or None
        inputs = [x if index == label else x.to(real) for index, x in enumerate(inputs)]
    kept = None if mask is None else kept_by(mask)
    denominator = host_divisor if divisor is None else divisor.to(real)
    if loss.engine in (OVERLAPS, LATTICE):
        result: Tensor = loss.reference(inputs, kept, reduction, denominator, *parameters)
        return result.to(dtype)
    if loss.engine == POINTWISE:
        terms, counts = _pointwise_terms(loss, inputs, parameters, kept)
    elif loss.engine == ROWWISE:
        terms, counts = _rowwise_terms(loss, inputs, parameters, kept, dim)
    else:
        # A strips loss drops the terms that it does not count, as a mask does.
        terms, counts = loss.reference(inputs, kept, *parameters)
        if counts is not None:
            kept = counts != 0 if kept is None else kept & (counts != 0)
    return reduce(terms, reduction, kept, denominator, counts, add_up).to(dtype)


def evaluate_monitored(name: str, inputs: Sequence[Tensor], *rest: Any) -> list[Tensor]:
    """gpuloss::monitored_loss, which takes the same arguments."""
    parameters, _, _, mask, _, _, dtype = rest
    find = BY_NAME[name].statistics
    real = dtypes.arithmetic(dtype, *(tensor.dtype for tensor in inputs))
    constants = torch.broadcast_tensors(*[tensor.detach().to(real) for tensor in inputs])
    terms = [] if find is None else find(*constants, *parameters)
    kept = constants[0].new_ones((), dtype=torch.bool) if mask is None else mask != 0
    return [evaluate(name, inputs, *rest), *[reduce(each, MEAN, kept, None) for each in terms]]


def gradients_of(
    function: Callable[[list[Tensor]], Tensor],
    inputs: Sequence[Tensor],
    upstream: Tensor,
    wanted: int,
) -> list[Tensor]:
    """Returns the gradient for each input whose bit is set in `wanted`."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Fresh views give partial derivatives even if one input was computed from another.
        views = [tensor.view_as(tensor) for tensor in inputs]
        value = function(views)
    targets = [view for index, view in enumerate(views) if wanted >> index & 1]
    if not targets:
        return []
    gradients = torch.autograd.grad(
        value, targets, upstream, create_graph=create_graph, materialize_grads=True
    )
    # A linear loss's gradient is constant, but a penalty on it must still reach the graph.
    return [
        torch.where(torch.zeros_like(x, dtype=torch.bool), x, g)
        if create_graph and not g.requires_grad
        else g
        for x, g in zip(targets, gradients, strict=True)
    ]
