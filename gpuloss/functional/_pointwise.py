import torch
from torch import Tensor
from torch.nn._reduction import legacy_get_string

from gpuloss import _checks
from gpuloss._dispatch import run
from gpuloss._table import HINGE_EMBEDDING, POISSON_NLL, VALUE


def value_loss(
    values: Tensor,
    returns: Tensor,
    *,
    reduction: str = "mean",
    mask: Tensor | None = None,
    divisor: Tensor | float | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """(values - returns)^2, with no factor of one half.

    Shapes that differ only by axes of size 1, such as (N, 1) and (N,), pair element by element,
    and the terms have the shape of `values`. Nothing is broadcast.
    """
    inputs = _checks.tensors(VALUE, values, returns)
    if values.shape != returns.shape:
        if [n for n in values.shape if n != 1] != [n for n in returns.shape if n != 1]:
            raise ValueError(
                f"values has shape {list(values.shape)} and returns {list(returns.shape)}, "
                "but they may differ only by axes of size 1"
            )
        if returns.dim() > 0:  # a 0-d tensor has its own rules for dtype and device
            inputs = (values, returns.reshape(values.shape))
    return run(VALUE, inputs, (), reduction, mask, divisor, out_dtype)


def hinge_embedding_loss(
    input: Tensor,
    target: Tensor,
    margin: float = 1.0,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    *,
    mask: Tensor | None = None,
    divisor: Tensor | float | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`input` where the target is 1, and max(0, margin - input) where it is -1, as in torch."""
    if size_average is not None or reduce is not None:
        reduction = legacy_get_string(size_average, reduce)
    inputs = _checks.tensors(HINGE_EMBEDDING, input, target)
    parameters = (_checks.number("margin", margin),)
    return run(HINGE_EMBEDDING, inputs, parameters, reduction, mask, divisor, out_dtype)


def poisson_nll_loss(
    input: Tensor,
    target: Tensor,
    log_input: bool = True,
    full: bool = False,
    size_average: bool | None = None,
    eps: float = 1e-8,
    reduce: bool | None = None,
    reduction: str = "mean",
    *,
    mask: Tensor | None = None,
    divisor: Tensor | float | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """exp(input) - target * input, as in torch.

    With log_input=False it is input - target * log(input + eps). full=True adds Stirling's
    approximation of log(target!) where the target exceeds 1.
    """
    if size_average is not None or reduce is not None:
        reduction = legacy_get_string(size_average, reduce)
    inputs = _checks.tensors(POISSON_NLL, input, target)
    parameters = (1.0 if log_input else 0.0, 1.0 if full else 0.0, _checks.number("eps", eps))
    return run(POISSON_NLL, inputs, parameters, reduction, mask, divisor, out_dtype)
