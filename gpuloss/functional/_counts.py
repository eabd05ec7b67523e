"""Negative log-likelihoods of counts."""

import torch
from torch import Tensor

from gpuloss import _checks
from gpuloss._dispatch import run
from gpuloss._public import public
from gpuloss._table import EXACT_POISSON_NLL, NEGATIVE_BINOMIAL_NLL, POISSON_NLL, ZERO_INFLATED_NLL


@public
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
    exact: bool = False,
    mask: Tensor | None = None,
    divisor: Tensor | float | None = None,
    out_dtype: torch.dtype | None = None,
    expect_grad: Tensor | float | None = None,
) -> Tensor:
    """exp(input) - target * input, as in torch.

    With log_input=False it is input - target * log(input + eps). full=True adds Stirling's
    approximation of log(target!) where the target exceeds 1. exact=True adds lgamma(target + 1)
    instead, which makes this the negative log-likelihood itself, and refuses a negative target.
    """
    code = _checks.reduction(reduction, size_average, reduce)
    inputs = _checks.tensors(POISSON_NLL, input, target)
    logged, eps = 1.0 if log_input else 0.0, _checks.number("eps", eps)
    if exact:
        return run(
            EXACT_POISSON_NLL, inputs, (logged, eps), code, mask, divisor, out_dtype, expect_grad
        )
    parameters = (logged, 1.0 if full else 0.0, eps)
    return run(POISSON_NLL, inputs, parameters, code, mask, divisor, out_dtype, expect_grad)


@public
def negative_binomial_nll_loss(
    log_mean: Tensor,
    target: Tensor,
    log_inverse_dispersion: Tensor,
    *,
    zero_logits: Tensor | None = None,
    reduction: str = "mean",
    mask: Tensor | None = None,
    divisor: Tensor | float | None = None,
    out_dtype: torch.dtype | None = None,
    expect_grad: Tensor | float | None = None,
) -> Tensor:
    """-log P(target) for a negative binomial with variance mean + mean^2 / theta.

    theta is exp(log_inverse_dispersion). With `zero_logits`, a count is an extra zero with
    probability sigmoid(zero_logits). The inputs broadcast together, so a theta per gene has shape
    (genes,). A negative target raises on the CPU, and fails a device-side assertion on CUDA.
    """
    code = _checks.reduction(reduction)
    if zero_logits is None:
        loss = NEGATIVE_BINOMIAL_NLL
        inputs = _checks.tensors(loss, log_mean, target, log_inverse_dispersion)
    else:
        loss = ZERO_INFLATED_NLL
        inputs = _checks.tensors(loss, log_mean, target, log_inverse_dispersion, zero_logits)
    shapes = log_mean.shape, target.shape
    if not (_checks.fits(*shapes) or _checks.fits(*shapes[::-1])) and _checks.pairs_up(*shapes):
        _checks.warn(
            f"log_mean has shape {list(log_mean.shape)} and target {list(target.shape)}. They are "
            "broadcast against each other, which is rarely what is meant."
        )
    return run(loss, inputs, (), code, mask, divisor, out_dtype, expect_grad)
