"""Losses of probabilities and of their logits."""

import torch
from torch import Tensor, nn

from gpuloss import functional
from gpuloss._modules._base import DropIn


class BCELoss(DropIn, nn.BCELoss):
    """torch's class, fused. See `gpuloss.functional.binary_cross_entropy`."""

    def __init__(
        self,
        weight: Tensor | None = None,
        size_average: bool | None = None,
        reduce: bool | None = None,
        reduction: str = "mean",
        *,
        out_dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(weight, size_average, reduce, reduction)
        self.out_dtype = out_dtype

    def forward(
        self,
        input: Tensor,
        target: Tensor,
        *,
        mask: Tensor | None = None,
        divisor: Tensor | float | None = None,
        expect_grad: Tensor | float | None = None,
    ) -> Tensor:
        return functional.binary_cross_entropy(
            input,
            target,
            weight=self.weight,
            reduction=self.reduction,
            mask=mask,
            divisor=divisor,
            out_dtype=self.out_dtype,
            expect_grad=expect_grad,
        )


class BCEWithLogitsLoss(DropIn, nn.BCEWithLogitsLoss):
    """torch's class, fused. See `gpuloss.functional.binary_cross_entropy_with_logits`."""

    def __init__(
        self,
        weight: Tensor | None = None,
        size_average: bool | None = None,
        reduce: bool | None = None,
        reduction: str = "mean",
        pos_weight: Tensor | None = None,
        *,
        out_dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(weight, size_average, reduce, reduction, pos_weight)
        self.out_dtype = out_dtype

    def forward(
        self,
        input: Tensor,
        target: Tensor,
        *,
        mask: Tensor | None = None,
        divisor: Tensor | float | None = None,
        expect_grad: Tensor | float | None = None,
    ) -> Tensor:
        return functional.binary_cross_entropy_with_logits(
            input,
            target,
            weight=self.weight,
            reduction=self.reduction,
            pos_weight=self.pos_weight,
            mask=mask,
            divisor=divisor,
            out_dtype=self.out_dtype,
            expect_grad=expect_grad,
        )


class SoftMarginLoss(DropIn, nn.SoftMarginLoss):
    """torch's class, fused. See `gpuloss.functional.soft_margin_loss`."""

    def __init__(
        self,
        size_average: bool | None = None,
        reduce: bool | None = None,
        reduction: str = "mean",
        *,
        out_dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(size_average, reduce, reduction)
        self.out_dtype = out_dtype

    def forward(
        self,
        input: Tensor,
        target: Tensor,
        *,
        mask: Tensor | None = None,
        divisor: Tensor | float | None = None,
        expect_grad: Tensor | float | None = None,
    ) -> Tensor:
        return functional.soft_margin_loss(
            input,
            target,
            reduction=self.reduction,
            mask=mask,
            divisor=divisor,
            out_dtype=self.out_dtype,
            expect_grad=expect_grad,
        )


class MultiLabelSoftMarginLoss(DropIn, nn.MultiLabelSoftMarginLoss):
    """torch's class, fused. See `gpuloss.functional.multilabel_soft_margin_loss`."""

    def __init__(
        self,
        weight: Tensor | None = None,
        size_average: bool | None = None,
        reduce: bool | None = None,
        reduction: str = "mean",
        *,
        out_dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(weight, size_average, reduce, reduction)
        self.out_dtype = out_dtype

    def forward(
        self,
        input: Tensor,
        target: Tensor,
        *,
        mask: Tensor | None = None,
        divisor: Tensor | float | None = None,
        expect_grad: Tensor | float | None = None,
    ) -> Tensor:
        return functional.multilabel_soft_margin_loss(
            input,
            target,
            weight=self.weight,
            reduction=self.reduction,
            mask=mask,
            divisor=divisor,
            out_dtype=self.out_dtype,
            expect_grad=expect_grad,
        )


class KLDivLoss(DropIn, nn.KLDivLoss):
    """torch's class, fused. See `gpuloss.functional.kl_div`."""

    def __init__(
        self,
        size_average: bool | None = None,
        reduce: bool | None = None,
        reduction: str = "mean",
        log_target: bool = False,
        *,
        out_dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(size_average, reduce, reduction, log_target)
        self.out_dtype = out_dtype

    def forward(
        self,
        input: Tensor,
        target: Tensor,
        *,
        mask: Tensor | None = None,
        divisor: Tensor | float | None = None,
        expect_grad: Tensor | float | None = None,
    ) -> Tensor:
        return functional.kl_div(
            input,
            target,
            reduction=self.reduction,
            log_target=self.log_target,
            mask=mask,
            divisor=divisor,
            out_dtype=self.out_dtype,
            expect_grad=expect_grad,
        )
