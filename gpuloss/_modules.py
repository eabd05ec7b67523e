"""A class per loss. Settings go to the constructor, tensors and per-step values to forward."""

import torch
from torch import Tensor, nn

from gpuloss import functional


class _Loss(nn.Module):
    """The base of the losses that torch lacks."""

    def __init__(self, reduction: str, out_dtype: torch.dtype | None) -> None:
        super().__init__()
        self.reduction = reduction
        self.out_dtype = out_dtype


class HingeEmbeddingLoss(nn.HingeEmbeddingLoss):
    """torch's class, fused. See `gpuloss.functional.hinge_embedding_loss`."""

    def __init__(
        self,
        margin: float = 1.0,
        size_average: bool | None = None,
        reduce: bool | None = None,
        reduction: str = "mean",
        *,
        out_dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(margin, size_average, reduce, reduction)
        self.out_dtype = out_dtype

    def forward(
        self,
        input: Tensor,
        target: Tensor,
        *,
        mask: Tensor | None = None,
        divisor: Tensor | float | None = None,
    ) -> Tensor:
        return functional.hinge_embedding_loss(
            input,
            target,
            self.margin,
            reduction=self.reduction,
            mask=mask,
            divisor=divisor,
            out_dtype=self.out_dtype,
        )


class PoissonNLLLoss(nn.PoissonNLLLoss):
    """torch's class, fused. See `gpuloss.functional.poisson_nll_loss`."""

    def __init__(
        self,
        log_input: bool = True,
        full: bool = False,
        size_average: bool | None = None,
        eps: float = 1e-8,
        reduce: bool | None = None,
        reduction: str = "mean",
        *,
        out_dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(log_input, full, size_average, eps, reduce, reduction)
        self.out_dtype = out_dtype

    def forward(
        self,
        log_input: Tensor,
        target: Tensor,
        *,
        mask: Tensor | None = None,
        divisor: Tensor | float | None = None,
    ) -> Tensor:
        return functional.poisson_nll_loss(
            log_input,
            target,
            self.log_input,
            self.full,
            eps=self.eps,
            reduction=self.reduction,
            mask=mask,
            divisor=divisor,
            out_dtype=self.out_dtype,
        )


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
