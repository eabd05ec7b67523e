"""Margin losses of distances, rankings and embeddings."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from gpuloss import functional
from gpuloss._modules._base import DropIn


class HingeEmbeddingLoss(DropIn, nn.HingeEmbeddingLoss):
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
        expect_grad: Tensor | float | None = None,
    ) -> Tensor:
        return functional.hinge_embedding_loss(
            input,
            target,
            margin=self.margin,
            reduction=self.reduction,
            mask=mask,
            divisor=divisor,
            out_dtype=self.out_dtype,
            expect_grad=expect_grad,
        )


class MarginRankingLoss(DropIn, nn.MarginRankingLoss):
    """torch's class, fused. See `gpuloss.functional.margin_ranking_loss`."""

    def __init__(
        self,
        margin: float = 0.0,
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
        input1: Tensor,
        input2: Tensor,
        target: Tensor,
        *,
        mask: Tensor | None = None,
        divisor: Tensor | float | None = None,
        expect_grad: Tensor | float | None = None,
    ) -> Tensor:
        return functional.margin_ranking_loss(
            input1,
            input2,
            target,
            margin=self.margin,
            reduction=self.reduction,
            mask=mask,
            divisor=divisor,
            out_dtype=self.out_dtype,
            expect_grad=expect_grad,
        )


class CosineEmbeddingLoss(DropIn, nn.CosineEmbeddingLoss):
    """torch's class, fused. See `gpuloss.functional.cosine_embedding_loss`."""

    def __init__(
        self,
        margin: float = 0.0,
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
        input1: Tensor,
        input2: Tensor,
        target: Tensor,
        *,
        mask: Tensor | None = None,
        divisor: Tensor | float | None = None,
        expect_grad: Tensor | float | None = None,
    ) -> Tensor:
        return functional.cosine_embedding_loss(
            input1,
            input2,
            target,
            margin=self.margin,
            reduction=self.reduction,
            mask=mask,
            divisor=divisor,
            out_dtype=self.out_dtype,
            expect_grad=expect_grad,
        )


class TripletMarginLoss(DropIn, nn.TripletMarginLoss):
    """torch's class, fused. See `gpuloss.functional.triplet_margin_loss`."""

    def __init__(
        self,
        margin: float = 1.0,
        p: float = 2.0,
        eps: float = 1e-06,
        swap: bool = False,
        size_average: bool | None = None,
        reduce: bool | None = None,
        reduction: str = "mean",
        *,
        out_dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(margin, p, eps, swap, size_average, reduce, reduction)
        self.out_dtype = out_dtype

    def forward(
        self,
        anchor: Tensor,
        positive: Tensor,
        negative: Tensor,
        *,
        mask: Tensor | None = None,
        divisor: Tensor | float | None = None,
        expect_grad: Tensor | float | None = None,
    ) -> Tensor:
        return functional.triplet_margin_loss(
            anchor,
            positive,
            negative,
            margin=self.margin,
            p=self.p,
            eps=self.eps,
            swap=self.swap,
            reduction=self.reduction,
            mask=mask,
            divisor=divisor,
            out_dtype=self.out_dtype,
            expect_grad=expect_grad,
        )


class TripletMarginWithDistanceLoss(DropIn, nn.TripletMarginWithDistanceLoss):
    """torch's class, fused. See `gpuloss.functional.triplet_margin_with_distance_loss`."""

    def __init__(
        self,
        *,
        distance_function: Callable[[Tensor, Tensor], Tensor] | None = None,
        margin: float = 1.0,
        swap: bool = False,
        reduction: str = "mean",
        out_dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(
            distance_function=distance_function, margin=margin, swap=swap, reduction=reduction
        )
        self.out_dtype = out_dtype

    def forward(
        self,
        anchor: Tensor,
        positive: Tensor,
        negative: Tensor,
        *,
        mask: Tensor | None = None,
        divisor: Tensor | float | None = None,
        expect_grad: Tensor | float | None = None,
    ) -> Tensor:
        return functional.triplet_margin_with_distance_loss(
            anchor,
            positive,
            negative,
            distance_function=self.distance_function,
            margin=self.margin,
            swap=self.swap,
            reduction=self.reduction,
            mask=mask,
            divisor=divisor,
            out_dtype=self.out_dtype,
            expect_grad=expect_grad,
        )
