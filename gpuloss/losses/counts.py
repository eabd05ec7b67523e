"""Counts: negative log-likelihoods of Poisson and negative binomial models.

In torch ops their terms cancel, so those with a factorial are found in float64.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import logsigmoid

from gpuloss._runtime import checks, dtypes
from gpuloss._runtime.dispatch import run
from gpuloss._runtime.formulas import (
    HALF_LOG_TWO_PI,
    product,
    reject,
    softplus,
    widened,
)
from gpuloss._runtime.keywords import Keywords, Step, Unpack
from gpuloss._runtime.loss import declare
from gpuloss._runtime.modules import DropIn, OwnLoss
from gpuloss._runtime.public import public

__all__ = [
    "NegativeBinomialNLLLoss",
    "PoissonNLLLoss",
    "negative_binomial_nll_loss",
    "poisson_nll_loss",
]

# Outside this range of log theta, the loss is constant or linear in it.
_LOG_RANGE = 300.0
# From here on, four terms of Stirling's series are exact in float64.
_LARGE_THETA = 30.0


def _require_counts(count: Tensor) -> None:
    reject(count < 0, ValueError, "target has a negative count")


def _without_factorial(input: Tensor, count: Tensor, log_input: float, eps: float) -> Tensor:
    if log_input:
        return input.exp() - product(count, input)
    # The logarithm's infinite slope at 0 must not meet the zero that cancels it.
    cancelled = (count == 0) & (input + eps <= 0)
    log_rate = (torch.where(cancelled, 1.0, input) + eps).log()
    return input - product(count, torch.where(cancelled, -math.inf, log_rate))


def _stirling_remainder(x: Tensor) -> Tensor:
    inverse = x.reciprocal()
    square = inverse.square()
    return inverse * (1 / 12 - square * (1 / 360 - square * (1 / 1260 - square / 1680)))


def _log_rising_factorial(theta: Tensor, count: Tensor) -> Tensor:
    """lgamma(theta + count) - lgamma(theta), without two huge terms for a large theta."""
    is_large = theta > _LARGE_THETA
    small, large = torch.where(is_large, 1.0, theta), torch.where(is_large, theta, _LARGE_THETA)
    series = (large + count - 0.5) * (count / large).log1p() + count * (large.log() - 1)
    series = series + (_stirling_remainder(large + count) - _stirling_remainder(large))
    return torch.where(is_large, series, (small + count).lgamma() - small.lgamma())


def _poisson_nll_terms(
    input: Tensor, count: Tensor, log_input: float, full: float, eps: float
) -> Tensor:
    if not full:
        return _without_factorial(input, count, log_input, eps)
    input, count = widened(input, count)
    large = torch.where(count > 1, count, 1.0)
    stirling = torch.where(count > 1, (large + 0.5) * large.log() - large + HALF_LOG_TWO_PI, 0.0)
    return _without_factorial(input, count, log_input, eps) + stirling


def _exact_poisson_nll_terms(input: Tensor, count: Tensor, log_input: float, eps: float) -> Tensor:
    _require_counts(count)
    input, count = widened(input, count)
    return _without_factorial(input, count, log_input, eps) + (count + 1).lgamma()


def _negative_binomial_nll_terms(log_mean: Tensor, count: Tensor, log_theta: Tensor) -> Tensor:
    _require_counts(count)
    log_mean, count, log_theta = widened(log_mean, count, log_theta)
    # Unlike a clamp, this lets a NaN reach the gradient.
    bounded = torch.where(log_theta.abs() > _LOG_RANGE, log_theta.sign() * _LOG_RANGE, log_theta)
    below = torch.where((count > 0) & (log_theta < -_LOG_RANGE), -_LOG_RANGE - log_theta, 0.0)
    theta, log_odds = bounded.exp(), log_mean - bounded
    ways = _log_rising_factorial(theta, count) - (count + 1).lgamma()
    return theta * softplus(log_odds) + product(count, softplus(-log_odds)) - ways + below


def _zero_inflated_nll_terms(
    log_mean: Tensor, count: Tensor, log_theta: Tensor, logit: Tensor
) -> Tensor:
    zero = count == 0
    plain = _negative_binomial_nll_terms(log_mean, torch.where(zero, 0.0, count), log_theta)
    (logit,) = widened(logit)
    # Each branch gets harmless numbers where the other is taken.
    own_logit = torch.where(zero, logit, 0.0)
    drawn = logsigmoid(-own_logit) - torch.where(zero, plain, 0.0)
    gap = logsigmoid(own_logit) - drawn
    extra_is_likelier = gap > 0
    either = torch.where(extra_is_likelier, logsigmoid(own_logit), drawn)
    gap = torch.where(own_logit == -math.inf, -math.inf, gap)
    either = either + softplus(torch.where(extra_is_likelier, -gap, gap))
    return torch.where(zero, -either, plain + softplus(logit))


def _poisson_nll_op(
    reduction: int, numbers: Sequence[float], input: Tensor, target: Tensor
) -> Tensor:
    log_input, full, eps = numbers
    return torch.poisson_nll_loss(input, target, bool(log_input), bool(full), eps, reduction)


_OF_RATES = {"result_dtype": dtypes.rate_and_count, "nestings": ("(0(1(0)))", "((0)(10))")}
POISSON_NLL = declare("poisson_nll", _poisson_nll_terms, torch_op=_poisson_nll_op, **_OF_RATES)
EXACT_POISSON_NLL = declare(
    "exact_poisson_nll", _exact_poisson_nll_terms, bad_data=ValueError, **_OF_RATES
)
NEGATIVE_BINOMIAL_NLL = declare(
    "negative_binomial_nll", _negative_binomial_nll_terms, bad_data=ValueError
)
ZERO_INFLATED_NLL = declare("zero_inflated_nll", _zero_inflated_nll_terms, bad_data=ValueError)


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
    **keywords: Unpack[Keywords],
) -> Tensor:
    """exp(input) - target * input, as in torch. The two broadcast together.

    With log_input=False it is input - target * log(input + eps). full=True adds Stirling's
    approximation of log(target!) where the target exceeds 1. exact=True adds lgamma(target + 1)
    instead, which makes this the negative log-likelihood itself, and refuses a negative target.
    """
    code = checks.reduction(reduction, size_average, reduce)
    inputs = checks.tensors(POISSON_NLL, input, target)
    if exact:
        parameters = checks.parameters(EXACT_POISSON_NLL, log_input=bool(log_input), eps=eps)
        return run(EXACT_POISSON_NLL, inputs, parameters, code, keywords)
    parameters = checks.parameters(POISSON_NLL, log_input=bool(log_input), full=bool(full), eps=eps)
    return run(POISSON_NLL, inputs, parameters, code, keywords)


@public
def negative_binomial_nll_loss(
    log_mean: Tensor,
    target: Tensor,
    log_inverse_dispersion: Tensor,
    *,
    zero_logits: Tensor | None = None,
    reduction: str = "mean",
    **keywords: Unpack[Keywords],
) -> Tensor:
    """-log P(target) for a negative binomial with variance mean + mean^2 / theta.

    theta is exp(log_inverse_dispersion). With `zero_logits`, a count is an extra zero with
    probability sigmoid(zero_logits). The inputs broadcast together, so a theta per gene has shape
    (genes,). A negative target raises on the CPU, and fails a device-side assertion on CUDA.
    """
    code = checks.reduction(reduction)
    if zero_logits is None:
        loss = NEGATIVE_BINOMIAL_NLL
        inputs = checks.tensors(loss, log_mean, target, log_inverse_dispersion)
    else:
        loss = ZERO_INFLATED_NLL
        inputs = checks.tensors(loss, log_mean, target, log_inverse_dispersion, zero_logits)
    shapes = log_mean.shape, target.shape
    if not (checks.fits(*shapes) or checks.fits(*shapes[::-1])) and checks.pairs_up(*shapes):
        checks.warn(
            f"log_mean has shape {list(log_mean.shape)} and target {list(target.shape)}. They are "
            "broadcast against each other, which is rarely what is meant."
        )
    return run(loss, inputs, (), code, keywords)


class PoissonNLLLoss(DropIn, nn.PoissonNLLLoss):
    """torch's class, fused. See `gpuloss.functional.poisson_nll_loss`."""

    exact: bool = False

    def __init__(
        self,
        log_input: bool = True,
        full: bool = False,
        size_average: bool | None = None,
        eps: float = 1e-08,
        reduce: bool | None = None,
        reduction: str = "mean",
        *,
        exact: bool = False,
        out_dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(log_input, full, size_average, eps, reduce, reduction)
        self.exact = exact
        self.out_dtype = out_dtype

    def forward(
        self,
        log_input: Tensor,
        target: Tensor,
        **step: Unpack[Step],
    ) -> Tensor:
        return poisson_nll_loss(
            log_input,
            target,
            log_input=self.log_input,
            full=self.full,
            eps=self.eps,
            reduction=self.reduction,
            exact=self.exact,
            out_dtype=self.out_dtype,
            **step,
        )


class NegativeBinomialNLLLoss(OwnLoss):
    """The loss of overdispersed counts. See `gpuloss.functional.negative_binomial_nll_loss`."""

    def forward(
        self,
        log_mean: Tensor,
        target: Tensor,
        log_inverse_dispersion: Tensor,
        *,
        zero_logits: Tensor | None = None,
        **step: Unpack[Step],
    ) -> Tensor:
        return negative_binomial_nll_loss(
            log_mean,
            target,
            log_inverse_dispersion,
            zero_logits=zero_logits,
            **self.settings(),
            **step,
        )
