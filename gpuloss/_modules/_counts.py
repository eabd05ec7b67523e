"""Negative log-likelihoods of counts."""

import torch
from torch import Tensor, nn

from gpuloss import functional
from gpuloss._modules._base import DropIn, OwnLoss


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
        *,
        mask: Tensor | None = None,
        divisor: Tensor | float | None = None,
        expect_grad: Tensor | float | None = None,
    ) -> Tensor:
        return functional.poisson_nll_loss(
            log_input,
            target,
            log_input=self.log_input,
            full=self.full,
            eps=self.eps,
            reduction=self.reduction,
            exact=self.exact,
            mask=mask,
            divisor=divisor,
            out_dtype=self.out_dtype,
            expect_grad=expect_grad,
        )


class NegativeBinomialNLLLoss(OwnLoss):
    """See `gpuloss.functional.negative_binomial_nll_loss`."""

    def __init__(self, *, reduction: str = "mean", out_dtype: torch.dtype | None = None) -> None:
        super().__init__(reduction, out_dtype)

    def forward(
        self,
        log_mean: Tensor,
        target: Tensor,
        log_inverse_dispersion: Tensor,
        *,
        zero_logits: Tensor | None = None,
        mask: Tensor | None = None,
        divisor: Tensor | float | None = None,
        expect_grad: Tensor | float | None = None,
    ) -> Tensor:
        return functional.negative_binomial_nll_loss(
            log_mean,
            target,
            log_inverse_dispersion,
            zero_logits=zero_logits,
            reduction=self.reduction,
            mask=mask,
            divisor=divisor,
            out_dtype=self.out_dtype,
            expect_grad=expect_grad,
        )
