"""Losses of sequences, which torch computes."""

import torch
from torch import Tensor

from gpuloss import _checks
from gpuloss._dispatch import refuse_if_native
from gpuloss._public import public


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
    code = _checks.reduction(reduction)
    refuse_if_native("ctc_loss", "it has no kernel")
    return torch.ctc_loss(
        log_probs, targets, input_lengths, target_lengths, blank, code, zero_infinity
    )
