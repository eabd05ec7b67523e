"""Losses of sequences, which torch computes."""

import torch
from torch import Tensor, nn

from gpuloss._runtime import checks
from gpuloss._runtime.dispatch import refuse_if_native
from gpuloss._runtime.modules import DropIn
from gpuloss._runtime.public import public

__all__ = ["CTCLoss", "ctc_loss"]


@public
def ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Tensor,
    target_lengths: Tensor,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> Tensor:
    """torch's connectionist temporal classification loss. It is not fused."""
    code = checks.reduction(reduction)
    refuse_if_native("ctc_loss", "it has no kernel")
    return torch.ctc_loss(
        log_probs, targets, input_lengths, target_lengths, blank, code, zero_infinity
    )


class CTCLoss(DropIn, nn.CTCLoss):
    """torch's class. It is not fused."""

    def forward(
        self, log_probs: Tensor, targets: Tensor, input_lengths: Tensor, target_lengths: Tensor
    ) -> Tensor:
        options = (self.blank, self.reduction, self.zero_infinity)
        return ctc_loss(log_probs, targets, input_lengths, target_lengths, *options)
