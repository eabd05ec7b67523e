"""Losses of scores against classes."""

import warnings
from typing import Any

import torch
from torch import Tensor, nn

from gpuloss import functional
from gpuloss._modules._base import DropIn, HoldsGroup


class NLLLoss(DropIn, nn.NLLLoss):
    """torch's class, fused. See `gpuloss.functional.nll_loss`."""

    def __init__(
        self,
        weight: Tensor | None = None,
        size_average: bool | None = None,
        ignore_index: int = -100,
        reduce: bool | None = None,
        reduction: str = "mean",
        *,
        out_dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(weight, size_average, ignore_index, reduce, reduction)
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
        return functional.nll_loss(
            input,
            target,
            weight=self.weight,
            ignore_index=self.ignore_index,
            reduction=self.reduction,
            mask=mask,
            divisor=divisor,
            out_dtype=self.out_dtype,
            expect_grad=expect_grad,
        )


with warnings.catch_warnings():
    warnings.simplefilter("ignore", FutureWarning)  # torch also warns of deriving from its class

    class NLLLoss2d(NLLLoss, nn.NLLLoss2d):
        """A deprecated name of NLLLoss, as in torch."""

        def __new__(cls, *_arguments: Any, **_keywords: Any) -> "NLLLoss2d":
            warnings.warn("NLLLoss2d is deprecated. Use NLLLoss.", FutureWarning, stacklevel=2)
            return object.__new__(cls)


class CrossEntropyLoss(DropIn, HoldsGroup, nn.CrossEntropyLoss):
    """torch's class, fused. See `gpuloss.functional.cross_entropy`."""

    softcap: float | None = None
    logit_scale: float = 1.0
    z_loss: float = 0.0
    inplace: bool = False
    vocab_group: "torch.distributed.ProcessGroup | None" = None
    vocab_start: int | None = None

    def __init__(
        self,
        weight: Tensor | None = None,
        size_average: bool | None = None,
        ignore_index: int = -100,
        reduce: bool | None = None,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
        *,
        softcap: float | None = None,
        logit_scale: float = 1.0,
        z_loss: float = 0.0,
        inplace: bool = False,
        vocab_group: "torch.distributed.ProcessGroup | None" = None,
        vocab_start: int | None = None,
        out_dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(weight, size_average, ignore_index, reduce, reduction, label_smoothing)
        self.softcap = softcap
        self.logit_scale = logit_scale
        self.z_loss = z_loss
        self.inplace = inplace
        self.vocab_group = vocab_group
        self.vocab_start = vocab_start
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
        return functional.cross_entropy(
            input,
            target,
            weight=self.weight,
            ignore_index=self.ignore_index,
            reduction=self.reduction,
            label_smoothing=self.label_smoothing,
            softcap=self.softcap,
            logit_scale=self.logit_scale,
            z_loss=self.z_loss,
            inplace=self.inplace,
            vocab_group=self.vocab_group,
            vocab_start=self.vocab_start,
            mask=mask,
            divisor=divisor,
            out_dtype=self.out_dtype,
            expect_grad=expect_grad,
        )


class MultiMarginLoss(DropIn, nn.MultiMarginLoss):
    """torch's class, fused. See `gpuloss.functional.multi_margin_loss`."""

    def __init__(
        self,
        p: int = 1,
        margin: float = 1.0,
        weight: Tensor | None = None,
        size_average: bool | None = None,
        reduce: bool | None = None,
        reduction: str = "mean",
        *,
        out_dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(p, margin, weight, size_average, reduce, reduction)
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
        return functional.multi_margin_loss(
            input,
            target,
            p=self.p,
            margin=self.margin,
            weight=self.weight,
            reduction=self.reduction,
            mask=mask,
            divisor=divisor,
            out_dtype=self.out_dtype,
            expect_grad=expect_grad,
        )


class MultiLabelMarginLoss(DropIn, nn.MultiLabelMarginLoss):
    """torch's class, fused. See `gpuloss.functional.multilabel_margin_loss`."""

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
        return functional.multilabel_margin_loss(
            input,
            target,
            reduction=self.reduction,
            mask=mask,
            divisor=divisor,
            out_dtype=self.out_dtype,
            expect_grad=expect_grad,
        )
