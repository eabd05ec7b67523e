"""Divergences of two distributions."""

import torch
from torch import Tensor

from gpuloss import _checks
from gpuloss._dispatch import run
from gpuloss._public import public
from gpuloss._table import CHI_SQUARE, KL_DIV, MEAN, Loss

# The gradient holds q / eps^2, so below this a q that underflows float32 still counts.
_SMALLEST_FLOAT32_EPS = 1e-15


def _class_axis(loss: Loss, first: Tensor, second: Tensor, dim: int) -> int:
    """Returns `dim` counted from the end. Rows may broadcast, but classes may not."""
    rank = max(first.dim(), second.dim())
    if not -rank <= dim < rank:
        raise IndexError(f"dim must be in the range [{-rank}, {rank - 1}], but is {dim}")
    axis = dim - rank if dim >= 0 else dim
    if not _checks.same_shape(first.shape, second.shape):
        if min(first.dim(), second.dim()) < -axis or first.shape[axis] != second.shape[axis]:
            raise RuntimeError(
                f"{loss.input_names[0]} has shape {list(first.shape)} and {loss.input_names[1]} "
                f"{list(second.shape)}, but their sizes must match on dim {dim}"
            )
        _checks.broadcast_shape(loss.input_names, (first, second))
    return axis


@public
def chi_square_divergence(
    p_logits: Tensor,
    q_logits: Tensor,
    eps: float = 1e-8,
    *,
    dim: int = -1,
    reduction: str = "mean",
    mask: Tensor | None = None,
    divisor: Tensor | float | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """sum((p - q)^2 / (q + eps)) for each row, where p and q are the softmaxes along `dim`.

    "mean" is over the rows. With many classes, q is often near eps, which then shapes the value.
    """
    code = _checks.reduction(reduction)
    inputs = _checks.tensors(CHI_SQUARE, p_logits, q_logits)
    eps = _checks.number("eps", eps)
    if not eps >= 0:
        raise ValueError(f"eps must not be negative, but is {eps}")
    if p_logits.dim() == 0 and q_logits.dim() == 0:
        inputs = (p_logits[None], q_logits[None])
    axis = _class_axis(CHI_SQUARE, inputs[0], inputs[1], _checks.integer("dim", dim))
    if eps >= _SMALLEST_FLOAT32_EPS:
        return run(CHI_SQUARE, inputs, (eps,), code, mask, divisor, out_dtype, axis)
    dtype = CHI_SQUARE.result_dtype(*inputs) if out_dtype is None else _checks.out_dtype(out_dtype)
    return run(CHI_SQUARE, inputs, (eps,), code, mask, divisor, torch.float64, axis).to(dtype)


@public
def kl_div(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    log_target: bool = False,
    *,
    mask: Tensor | None = None,
    divisor: Tensor | float | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """target * (log(target) - input), as in torch: `input` holds log-probabilities.

    "batchmean" divides the sum by the size of the input's first axis, or by `divisor`.
    """
    inputs = _checks.tensors(KL_DIV, input, target)
    parameters = (1.0 if log_target else 0.0,)
    if size_average is not None or reduce is not None:
        code = _checks.reduction(reduction, size_average, reduce)
        result = run(KL_DIV, inputs, parameters, code, mask, divisor, out_dtype)
        return result / input.shape[0] if reduction == "batchmean" and input.dim() else result
    if reduction == "batchmean":
        code = MEAN
        if divisor is None:
            divisor = input.shape[0] if input.dim() else 1
    else:
        code = _checks.reduction(reduction)
        if reduction == "mean" and divisor is None:
            _checks.warn(
                "reduction: 'mean' divides the total loss by both the batch size and the support "
                "size. 'batchmean' gives the KL divergence."
            )
    return run(KL_DIV, inputs, parameters, code, mask, divisor, out_dtype)
