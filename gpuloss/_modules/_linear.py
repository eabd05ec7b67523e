"""Cross-entropy with its linear layer."""

import math
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.nn.modules.loss import _WeightedLoss

from gpuloss import functional
from gpuloss._modules._base import DropIn, HoldsGroup

if TYPE_CHECKING or not hasattr(nn, "LinearCrossEntropyLoss"):  # torch has it from 2.13 on
    _Base = _WeightedLoss
else:
    _Base = nn.LinearCrossEntropyLoss


class LinearCrossEntropyLoss(DropIn, HoldsGroup, _Base):
    """torch's class, fused. See `gpuloss.functional.linear_cross_entropy`.

    With `vocab_group`, `num_classes` counts this rank's classes.
    """

    softcap: float | None = None
    logit_scale: float = 1.0
    z_loss: float = 0.0
    skip_ignored: bool = False
    vocab_group: "torch.distributed.ProcessGroup | None" = None
    vocab_start: int | None = None

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        *,
        out_features: tuple[int, ...] = (),
        bias: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        reduction: str = "mean",
        weight: Tensor | None = None,
        ignore_index: int | None = None,
        label_smoothing: float = 0.0,
        options: Any = None,
        softcap: float | None = None,
        logit_scale: float = 1.0,
        z_loss: float = 0.0,
        skip_ignored: bool = False,
        vocab_group: "torch.distributed.ProcessGroup | None" = None,
        vocab_start: int | None = None,
        out_dtype: torch.dtype | None = None,
    ) -> None:
        if weight is not None and weight.shape != (num_classes,):
            raise RuntimeError(
                f"expected weight shape to be {(num_classes,)}, got {tuple(weight.shape)}"
            )
        if not 0 <= label_smoothing <= 1:
            raise RuntimeError(
                f"expected label_smoothing to be in range [0, 1], got {label_smoothing}"
            )
        _WeightedLoss.__init__(self, weight, reduction=reduction)  # the same in every torch
        self.num_classes = num_classes
        self.out_features = out_features
        self.ignore_index = ignore_index
        self.label_smoothing = label_smoothing
        self.linear = nn.Linear(
            in_features, num_classes * math.prod(out_features), bias, device, dtype
        )
        self.options = options
        self.softcap = softcap
        self.logit_scale = logit_scale
        self.z_loss = z_loss
        self.skip_ignored = skip_ignored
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
        linear_weight: Tensor = self.linear.weight
        linear_bias: Tensor | None = self.linear.bias
        if self.out_features:
            classes = (self.num_classes, *self.out_features)
            linear_weight = linear_weight.unflatten(0, classes)
            linear_bias = None if linear_bias is None else linear_bias.unflatten(0, classes)
        return functional.linear_cross_entropy(
            input,
            linear_weight,
            target,
            linear_bias=linear_bias,
            weight=self.weight,
            reduction=self.reduction,
            ignore_index=self.ignore_index,
            label_smoothing=self.label_smoothing,
            options=self.options,
            softcap=self.softcap,
            logit_scale=self.logit_scale,
            z_loss=self.z_loss,
            skip_ignored=self.skip_ignored,
            vocab_group=self.vocab_group,
            vocab_start=self.vocab_start,
            mask=mask,
            divisor=divisor,
            out_dtype=self.out_dtype,
            expect_grad=expect_grad,
        )

    def extra_repr(self) -> str:
        shown = {
            "in_features": self.linear.in_features,
            "num_classes": self.num_classes,
            "out_features": self.out_features,
            "bias": self.linear.bias is not None,
        }
        for name in ("reduction", "ignore_index", "label_smoothing", "options"):
            shown[name] = getattr(self, name)
        return ", ".join(f"{name}={value}" for name, value in shown.items())
