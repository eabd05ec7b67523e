"""The value and policy losses of proximal policy optimisation."""

from typing import Any

import torch
from torch import Tensor

from gpuloss import functional
from gpuloss._modules._base import OwnLoss


class ValueLoss(OwnLoss):
    """The error of a value function. See `gpuloss.functional.value_loss`."""

    def __init__(
        self,
        *,
        clip: float | None = None,
        pessimistic: bool = True,
        distance: str = "l2",
        return_stats: bool = False,
        reduction: str = "mean",
        out_dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(reduction, out_dtype)
        self.clip = clip
        self.pessimistic = pessimistic
        self.distance = distance
        self.return_stats: Any = return_stats  # decides forward's type

    def forward(
        self,
        values: Tensor,
        returns: Tensor,
        *,
        old_values: Tensor | None = None,
        mask: Tensor | None = None,
        divisor: Tensor | float | None = None,
        expect_grad: Tensor | float | None = None,
    ) -> Any:
        return functional.value_loss(
            values,
            returns,
            old_values=old_values,
            clip=self.clip,
            pessimistic=self.pessimistic,
            distance=self.distance,
            return_stats=self.return_stats,
            reduction=self.reduction,
            mask=mask,
            divisor=divisor,
            out_dtype=self.out_dtype,
            expect_grad=expect_grad,
        )


class PPOPolicyLoss(OwnLoss):
    """The clipped surrogate objective, negated. See `gpuloss.functional.ppo_policy_loss`."""

    def __init__(
        self,
        *,
        clip: float = 0.2,
        clip_high: float | None = None,
        dual_clip: float | None = None,
        return_stats: bool = False,
        reduction: str = "mean",
        out_dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(reduction, out_dtype)
        self.clip = clip
        self.clip_high = clip_high
        self.dual_clip = dual_clip
        self.return_stats: Any = return_stats  # decides forward's type

    def forward(
        self,
        log_probs: Tensor,
        old_log_probs: Tensor,
        advantages: Tensor,
        *,
        mask: Tensor | None = None,
        divisor: Tensor | float | None = None,
        expect_grad: Tensor | float | None = None,
    ) -> Any:
        return functional.ppo_policy_loss(
            log_probs,
            old_log_probs,
            advantages,
            clip=self.clip,
            clip_high=self.clip_high,
            dual_clip=self.dual_clip,
            return_stats=self.return_stats,
            reduction=self.reduction,
            mask=mask,
            divisor=divisor,
            out_dtype=self.out_dtype,
            expect_grad=expect_grad,
        )
