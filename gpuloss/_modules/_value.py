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
