"""The value loss and FastAP."""

import torch
from torch import Tensor

from gpuloss import functional
from gpuloss._modules._base import OwnLoss


class ValueLoss(OwnLoss):
    """The squared error of a value function. See `gpuloss.functional.value_loss`."""

    def __init__(self, *, reduction: str = "mean", out_dtype: torch.dtype | None = None) -> None:
        super().__init__(reduction, out_dtype)

    def forward(
        self,
        values: Tensor,
        returns: Tensor,
        *,
        mask: Tensor | None = None,
        divisor: Tensor | float | None = None,
        expect_grad: Tensor | float | None = None,
    ) -> Tensor:
        return functional.value_loss(
            values,
            returns,
            reduction=self.reduction,
            mask=mask,
            divisor=divisor,
            out_dtype=self.out_dtype,
            expect_grad=expect_grad,
        )


class FastAPLoss(OwnLoss):
    """A smooth 1 - average precision for metric learning. See `gpuloss.functional.fast_ap_loss`."""

    def __init__(
        self,
        num_bins: int = 10,
        *,
        binning: str = "edges",
        reduction: str = "mean",
        out_dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(reduction, out_dtype)
        self.num_bins = num_bins
        self.binning = binning

    def forward(
        self,
        embeddings: Tensor,
        labels: Tensor,
        *,
        mask: Tensor | None = None,
        divisor: Tensor | float | None = None,
    ) -> Tensor:
        return functional.fast_ap_loss(
            embeddings,
            labels,
            self.num_bins,
            binning=self.binning,
            reduction=self.reduction,
            mask=mask,
            divisor=divisor,
            out_dtype=self.out_dtype,
        )
