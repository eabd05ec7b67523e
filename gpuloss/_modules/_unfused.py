"""The losses that torch computes."""

from typing import Any

from torch import Tensor, nn

from gpuloss import functional
from gpuloss._dispatch import refuse_if_native
from gpuloss._modules._base import DropIn


class CTCLoss(DropIn, nn.CTCLoss):
    """torch's class. It is not fused."""

    def forward(
        self, log_probs: Tensor, targets: Tensor, input_lengths: Tensor, target_lengths: Tensor
    ) -> Tensor:
        options = (self.blank, self.reduction, self.zero_infinity)
        return functional.ctc_loss(log_probs, targets, input_lengths, target_lengths, *options)


class AdaptiveLogSoftmaxWithLoss(DropIn, nn.AdaptiveLogSoftmaxWithLoss):
    """torch's class. It is not fused."""

    def forward(self, input_: Tensor, target_: Tensor) -> Any:
        refuse_if_native("AdaptiveLogSoftmaxWithLoss", "it has no kernel")
        return super().forward(input_, target_)
