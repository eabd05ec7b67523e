"""Divergences of two softmaxes."""

import torch
from torch import Tensor

from gpuloss import functional
from gpuloss._modules._base import OwnLoss


class _Divergence(OwnLoss):
    def __init__(
        self, dim: int, temperature: float, reduction: str, out_dtype: torch.dtype | None
    ) -> None:
        super().__init__(reduction, out_dtype)
        self.dim = dim
        self.temperature = temperature


class FDivergence(_Divergence):
    """D(p || q) from logits. See `gpuloss.functional.f_divergence`."""

    def __init__(
        self,
        kind: str,
        *,
        dim: int = -1,
        temperature: float = 1.0,
        beta: float = 0.5,
        eps: float = 1e-8,
        reduction: str = "mean",
        out_dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(dim, temperature, reduction, out_dtype)
        self.kind = kind
        self.beta = beta
        self.eps = eps

    def forward(
        self,
        p_logits: Tensor,
        q_logits: Tensor,
        *,
        mask: Tensor | None = None,
        divisor: Tensor | float | None = None,
        expect_grad: Tensor | float | None = None,
    ) -> Tensor:
        return functional.f_divergence(
            p_logits,
            q_logits,
            self.kind,
            dim=self.dim,
            temperature=self.temperature,
            beta=self.beta,
            eps=self.eps,
            reduction=self.reduction,
            mask=mask,
            divisor=divisor,
            out_dtype=self.out_dtype,
            expect_grad=expect_grad,
        )


class DistillationLoss(_Divergence):
    """D(teacher || student) from logits. See `gpuloss.functional.distillation_loss`."""

    def __init__(
        self,
        kind: str = "kl",
        *,
        dim: int = -1,
        temperature: float = 1.0,
        beta: float = 0.5,
        eps: float = 1e-8,
        reduction: str = "mean",
        out_dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(dim, temperature, reduction, out_dtype)
        self.kind = kind
        self.beta = beta
        self.eps = eps

    def forward(
        self,
        student_logits: Tensor,
        teacher_logits: Tensor,
        *,
        mask: Tensor | None = None,
        divisor: Tensor | float | None = None,
        expect_grad: Tensor | float | None = None,
    ) -> Tensor:
        return functional.distillation_loss(
            student_logits,
            teacher_logits,
            self.kind,
            dim=self.dim,
            temperature=self.temperature,
            beta=self.beta,
            eps=self.eps,
            reduction=self.reduction,
            mask=mask,
            divisor=divisor,
            out_dtype=self.out_dtype,
            expect_grad=expect_grad,
        )


class JSDivergence(_Divergence):
    """The Jensen-Shannon divergence. See `gpuloss.functional.js_divergence`."""

    def __init__(
        self,
        beta: float = 0.5,
        *,
        dim: int = -1,
        temperature: float = 1.0,
        reduction: str = "mean",
        out_dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(dim, temperature, reduction, out_dtype)
        self.beta = beta

    def forward(
        self,
        p_logits: Tensor,
        q_logits: Tensor,
        *,
        mask: Tensor | None = None,
        divisor: Tensor | float | None = None,
        expect_grad: Tensor | float | None = None,
    ) -> Tensor:
        return functional.js_divergence(
            p_logits,
            q_logits,
            self.beta,
            dim=self.dim,
            temperature=self.temperature,
            reduction=self.reduction,
            mask=mask,
            divisor=divisor,
            out_dtype=self.out_dtype,
            expect_grad=expect_grad,
        )


class ChiSquareDivergence(_Divergence):
    """The chi-square divergence. See `gpuloss.functional.chi_square_divergence`."""

    def __init__(
        self,
        eps: float = 1e-8,
        *,
        dim: int = -1,
        temperature: float = 1.0,
        reduction: str = "mean",
        out_dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(dim, temperature, reduction, out_dtype)
        self.eps = eps

    def forward(
        self,
        p_logits: Tensor,
        q_logits: Tensor,
        *,
        mask: Tensor | None = None,
        divisor: Tensor | float | None = None,
        expect_grad: Tensor | float | None = None,
    ) -> Tensor:
        return functional.chi_square_divergence(
            p_logits,
            q_logits,
            self.eps,
            dim=self.dim,
            temperature=self.temperature,
            reduction=self.reduction,
            mask=mask,
            divisor=divisor,
            out_dtype=self.out_dtype,
            expect_grad=expect_grad,
        )
