"""The losses that torch lacks."""

import torch
from torch import Tensor, nn

from gpuloss import functional


class _Loss(nn.Module):
    def __init__(self, reduction: str, out_dtype: torch.dtype | None) -> None:
        super().__init__()
        self.reduction = reduction
        self.out_dtype = out_dtype


class ValueLoss(_Loss):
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
    ) -> Tensor:
        return functional.value_loss(
            values,
            returns,
            reduction=self.reduction,
            mask=mask,
            divisor=divisor,
            out_dtype=self.out_dtype,
        )


class ChiSquareDivergence(_Loss):
    """A divergence of two softmaxes. See `gpuloss.functional.chi_square_divergence`."""

    def __init__(
        self,
        eps: float = 1e-8,
        *,
        dim: int = -1,
        reduction: str = "mean",
        out_dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(reduction, out_dtype)
        self.eps = eps
        self.dim = dim

    def forward(
        self,
        p_logits: Tensor,
        q_logits: Tensor,
        *,
        mask: Tensor | None = None,
        divisor: Tensor | float | None = None,
    ) -> Tensor:
        return functional.chi_square_divergence(
            p_logits,
            q_logits,
            self.eps,
            dim=self.dim,
            reduction=self.reduction,
            mask=mask,
            divisor=divisor,
            out_dtype=self.out_dtype,
        )


class FastAPLoss(_Loss):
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
