"""Divergences: how far one distribution is from another, as in distillation.

In torch ops too, they take p - q from log(p / q) where the two nearly agree, so that it keeps its
digits.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from gpuloss._runtime import checks, dtypes
from gpuloss._runtime.dispatch import run
from gpuloss._runtime.formulas import (
    below_largest,
    product,
    scaled_for_softmax,
)
from gpuloss._runtime.keywords import Keywords, Settings, Step, Unpack
from gpuloss._runtime.loss import MEAN, Loss, declare
from gpuloss._runtime.modules import DropIn, OwnLoss
from gpuloss._runtime.public import public

__all__ = [
    "ChiSquareDivergence",
    "DistillationLoss",
    "FDivergence",
    "JSDivergence",
    "KLDivLoss",
    "chi_square_divergence",
    "distillation_loss",
    "f_divergence",
    "js_divergence",
    "kl_div",
]

# The gradient holds q / eps^2, so below this a q that underflows float32 still counts.
_SMALLEST_FLOAT32_EPS = 1e-15
BETA, EPS = 0.5, 1e-8
_NEAR = 0.25  # the largest |log(p / q)| at which p - q is taken from it


def _kl_div_terms(log_q: Tensor, target: Tensor, log_target: float) -> Tensor:
    if not log_target:
        return torch.xlogy(target, target) - product(target, log_q)
    ruled_out = (target == -math.inf) & log_q.isinf()
    return product(target.exp(), target - torch.where(ruled_out, 0.0, log_q))


def _kl_div_op(reduction: int, numbers: Sequence[float], input: Tensor, target: Tensor) -> Tensor:
    return torch.kl_div(input, target, reduction, log_target=bool(numbers[0]))


def _log_softmaxes(
    p_logits: Tensor, q_logits: Tensor, scale: float
) -> tuple[Tensor, Tensor, Tensor]:
    """log p, log q and log(p / q). The last is 0 where both logits are -inf."""
    first, second = below_largest(p_logits) * scale, below_largest(q_logits) * scale
    p_sum, q_sum = first.logsumexp(-1, keepdim=True), second.logsumexp(-1, keepdim=True)
    neither = (first == -math.inf) & (second == -math.inf)
    log_ratio = torch.where(neither, 0.0, (first - second) - (p_sum - q_sum))
    return first - p_sum, second - q_sum, log_ratio


def _difference(first: Tensor, second: Tensor, log_ratio: Tensor) -> Tensor:
    near = log_ratio.abs() < _NEAR
    return torch.where(near, second * torch.where(near, log_ratio, 0.0).expm1(), first - second)


def _log_mixture_over_own(log_ratio: Tensor, own: float, other: float) -> Tensor:
    """log(own + other * exp(log_ratio)), where the two weights add up to 1."""
    near = log_ratio.abs() < _NEAR
    far = torch.logaddexp(log_ratio + math.log(other), torch.full_like(log_ratio, math.log(own)))
    return torch.where(near, (other * torch.where(near, log_ratio, 0.0).expm1()).log1p(), far)


def _chi_square_terms(p_logits: Tensor, q_logits: Tensor, scale: float, eps: float) -> Tensor:
    p, q = (scaled_for_softmax(x, scale).softmax(-1) for x in (p_logits, q_logits))
    # Without eps, a class that both sides rule out would be 0 / 0.
    denominator = q + eps if eps > 0 else torch.where((p == 0) & (q == 0), 1.0, q)
    return ((p - q).square() / denominator).sum(-1)


def _kl_divergence_terms(p_logits: Tensor, q_logits: Tensor, scale: float) -> Tensor:
    log_p, log_q, log_ratio = _log_softmaxes(p_logits, q_logits, scale)
    p = log_p.exp()
    shares = p * torch.where(p == 0, 0.0, log_ratio) - _difference(p, log_q.exp(), log_ratio)
    return shares.sum(-1)


def _js_divergence_terms(p_logits: Tensor, q_logits: Tensor, scale: float, beta: float) -> Tensor:
    log_p, log_q, log_ratio = _log_softmaxes(p_logits, q_logits, scale)
    log_ratio = log_ratio.clamp(-60, 60)  # past this, the smaller probability adds nothing
    by_p = beta * log_p.exp() * _log_mixture_over_own(-log_ratio, beta, 1 - beta)
    by_q = (1 - beta) * log_q.exp() * _log_mixture_over_own(log_ratio, 1 - beta, beta)
    return -(by_p + by_q).sum(-1)


def _total_variation_terms(p_logits: Tensor, q_logits: Tensor, scale: float) -> Tensor:
    log_p, log_q, log_ratio = _log_softmaxes(p_logits, q_logits, scale)
    return _difference(log_p.exp(), log_q.exp(), log_ratio).abs().sum(-1) / 2


def _hellinger_terms(p_logits: Tensor, q_logits: Tensor, scale: float) -> Tensor:
    log_p, log_q, log_ratio = _log_softmaxes(p_logits, q_logits, scale)
    return _difference((log_p / 2).exp(), (log_q / 2).exp(), log_ratio / 2).square().sum(-1) / 2


KL_DIV = declare(
    "kl_div",
    _kl_div_terms,
    result_dtype=dtypes.promoted,
    torch_op=_kl_div_op,
    floating=(0, 1),
    nestings=("((1)(10))",),
    divides_torch_op=True,
)
KL_DIVERGENCE = declare("kl_divergence", _kl_divergence_terms)
JS_DIVERGENCE = declare("js_divergence", _js_divergence_terms)
_KINDS = {
    "kl": KL_DIVERGENCE,
    "reverse_kl": KL_DIVERGENCE,
    "js": JS_DIVERGENCE,
    "total_variation": declare("total_variation", _total_variation_terms),
    "hellinger": declare("hellinger", _hellinger_terms),
    "chi_square": declare("chi_square", _chi_square_terms),
}
# Errors name the arguments as the caller knows them, whichever way round the core takes them.
_P_AND_Q, _TEACHER_AND_STUDENT = ("p_logits", "q_logits"), ("teacher_logits", "student_logits")
_NAMED = {
    (loss.name, names[0]): replace(loss, input_names=names)
    for loss in _KINDS.values()
    for pair in (_P_AND_Q, _TEACHER_AND_STUDENT)
    for names in (pair, pair[::-1])
}


def _class_axis(loss: Loss, first: Tensor, second: Tensor, dim: int) -> int:
    """Returns `dim` counted from the end. Rows may broadcast, but classes may not."""
    rank = max(first.dim(), second.dim())
    if not -rank <= dim < rank:
        raise IndexError(f"dim must be in the range [{-rank}, {rank - 1}], but is {dim}")
    axis = dim - rank if dim >= 0 else dim
    if not checks.same_shape(first.shape, second.shape):
        if min(first.dim(), second.dim()) < -axis or first.shape[axis] != second.shape[axis]:
            raise RuntimeError(
                f"{loss.input_names[0]} has shape {list(first.shape)} and {loss.input_names[1]} "
                f"{list(second.shape)}, but their sizes must match on dim {dim}"
            )
        checks.broadcast_shape(loss.input_names, (first, second))
    return axis


def formula(kind: str, beta: float, eps: float) -> tuple[Loss, tuple[float, ...], bool]:
    """The core's loss, its own parameters, and whether it takes q first."""
    if not isinstance(kind, str) or kind not in _KINDS:
        raise ValueError(f"kind must be one of {', '.join(map(repr, _KINDS))}, but is {kind!r}")
    beta, eps = checks.number("beta", beta), checks.number("eps", eps)
    if kind != "js" and beta != BETA:
        raise ValueError(f"beta is {beta}, but only kind='js' has one, and kind is {kind!r}")
    if kind != "chi_square" and eps != EPS:
        raise ValueError(f"eps is {eps}, but only kind='chi_square' has one, and kind is {kind!r}")
    if not 0 <= beta <= 1:
        raise ValueError(f"beta must be from 0 to 1, but is {beta}")
    if not eps >= 0:
        raise ValueError(f"eps must not be negative, but is {eps}")
    if kind != "js":
        return _KINDS[kind], (eps,) if kind == "chi_square" else (), kind == "reverse_kl"
    # The smaller weight goes to the core, since 1 - beta in float32 would lose its digits.
    smaller = 1 - beta if beta > 0.5 else beta
    if smaller == 0:
        return KL_DIVERGENCE, (), beta > 0.5
    return JS_DIVERGENCE, (smaller,), beta > 0.5


def needs_float64(kind: str, own: tuple[float, ...]) -> bool:
    return kind == "chi_square" and own[0] < _SMALLEST_FLOAT32_EPS


def _divergence(
    names: tuple[str, str],
    p_logits: Tensor,
    q_logits: Tensor,
    kind: str,
    dim: int,
    temperature: float,
    beta: float,
    eps: float,
    reduction: str,
    keywords: Keywords,
) -> Tensor:
    code = checks.reduction(reduction)
    loss, own, swapped = formula(kind, beta, eps)
    loss = _NAMED[loss.name, names[1 if swapped else 0]]
    inputs = checks.tensors(loss, *((q_logits, p_logits) if swapped else (p_logits, q_logits)))
    if p_logits.dim() == 0 and q_logits.dim() == 0:
        inputs = (inputs[0][None], inputs[1][None])
    axis = _class_axis(loss, inputs[0], inputs[1], checks.integer("dim", dim))
    parameters = (1 / checks.positive("temperature", temperature), *own)
    if not needs_float64(kind, own):
        return run(loss, inputs, parameters, code, keywords, axis)
    out_dtype = keywords.get("out_dtype")
    dtype = loss.result_dtype(*inputs) if out_dtype is None else checks.out_dtype(out_dtype)
    wide = run(loss, inputs, parameters, code, {**keywords, "out_dtype": torch.float64}, axis)
    return wide.to(dtype)


@public
def f_divergence(
    p_logits: Tensor,
    q_logits: Tensor,
    kind: str,
    *,
    dim: int = -1,
    temperature: float = 1.0,
    beta: float = BETA,
    eps: float = EPS,
    reduction: str = "mean",
    **keywords: Unpack[Keywords],
) -> Tensor:
    """D(p || q) for each row, where p and q are the softmaxes of logits / temperature along `dim`.

    Rows may broadcast, but classes may not. "mean" is over the rows. `kind` is one of:

    - "kl": sum(p log(p / q)), and "reverse_kl": sum(q log(q / p)).
    - "js": `js_divergence`, with `beta`.
    - "total_variation": sum(abs(p - q)) / 2.
    - "hellinger": sum((sqrt(p) - sqrt(q))^2) / 2.
    - "chi_square": `chi_square_divergence`, with `eps`.
    """
    return _divergence(
        _P_AND_Q, p_logits, q_logits, kind, dim, temperature, beta, eps, reduction, keywords
    )


@public
def distillation_loss(
    student_logits: Tensor,
    teacher_logits: Tensor,
    kind: str = "kl",
    *,
    dim: int = -1,
    temperature: float = 1.0,
    beta: float = BETA,
    eps: float = EPS,
    reduction: str = "mean",
    **keywords: Unpack[Keywords],
) -> Tensor:
    """`f_divergence` with the teacher as p, in the argument order of `kl_div`.

    It applies no factor of temperature^2. The teacher's logits get a gradient unless detached.
    """
    return _divergence(
        _TEACHER_AND_STUDENT,
        teacher_logits,
        student_logits,
        kind,
        dim,
        temperature,
        beta,
        eps,
        reduction,
        keywords,
    )


@public
def js_divergence(
    p_logits: Tensor,
    q_logits: Tensor,
    beta: float = BETA,
    *,
    dim: int = -1,
    temperature: float = 1.0,
    reduction: str = "mean",
    **keywords: Unpack[Keywords],
) -> Tensor:
    """beta * KL(p || m) + (1 - beta) * KL(q || m), where m = beta * p + (1 - beta) * q.

    As in TRL, a beta of 0 means KL(p || q), and 1 means KL(q || p). See `f_divergence`.
    """
    return _divergence(
        _P_AND_Q, p_logits, q_logits, "js", dim, temperature, beta, EPS, reduction, keywords
    )


@public
def chi_square_divergence(
    p_logits: Tensor,
    q_logits: Tensor,
    eps: float = EPS,
    *,
    dim: int = -1,
    temperature: float = 1.0,
    reduction: str = "mean",
    **keywords: Unpack[Keywords],
) -> Tensor:
    """sum((p - q)^2 / (q + eps)) for each row. See `f_divergence`.

    With many classes, q is often near eps, which then shapes the value.
    """
    return _divergence(
        _P_AND_Q, p_logits, q_logits, "chi_square", dim, temperature, BETA, eps, reduction, keywords
    )


@public
def kl_div(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    log_target: bool = False,
    **keywords: Unpack[Keywords],
) -> Tensor:
    """target * (log(target) - input), as in torch: `input` holds log-probabilities.

    `target` holds probabilities, or with `log_target` their logarithms. The two broadcast together.
    "batchmean" divides the sum by the size of the input's first axis, or by `divisor`.
    """
    inputs = checks.tensors(KL_DIV, input, target)
    parameters = checks.parameters(KL_DIV, log_target=bool(log_target))
    if size_average is not None or reduce is not None:
        code = checks.reduction(reduction, size_average, reduce)
        result = run(KL_DIV, inputs, parameters, code, keywords)
        return result / input.shape[0] if reduction == "batchmean" and input.dim() else result
    if reduction == "batchmean":
        code = MEAN
        if keywords.get("divisor") is None:
            keywords["divisor"] = input.shape[0] if input.dim() else 1
    else:
        code = checks.reduction(reduction)
        if reduction == "mean" and keywords.get("divisor") is None:
            checks.warn(
                "reduction: 'mean' divides the total loss by both the batch size and the support "
                "size. 'batchmean' gives the KL divergence."
            )
    return run(KL_DIV, inputs, parameters, code, keywords)


class _Divergence(OwnLoss):
    def __init__(self, dim: int, temperature: float, **settings: Unpack[Settings]) -> None:
        super().__init__(**settings)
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
        **settings: Unpack[Settings],
    ) -> None:
        super().__init__(dim, temperature, **settings)
        self.kind = kind
        self.beta = beta
        self.eps = eps

    def forward(
        self,
        p_logits: Tensor,
        q_logits: Tensor,
        **step: Unpack[Step],
    ) -> Tensor:
        return f_divergence(
            p_logits,
            q_logits,
            self.kind,
            dim=self.dim,
            temperature=self.temperature,
            beta=self.beta,
            eps=self.eps,
            **self.settings(),
            **step,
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
        **settings: Unpack[Settings],
    ) -> None:
        super().__init__(dim, temperature, **settings)
        self.kind = kind
        self.beta = beta
        self.eps = eps

    def forward(
        self,
        student_logits: Tensor,
        teacher_logits: Tensor,
        **step: Unpack[Step],
    ) -> Tensor:
        return distillation_loss(
            student_logits,
            teacher_logits,
            self.kind,
            dim=self.dim,
            temperature=self.temperature,
            beta=self.beta,
            eps=self.eps,
            **self.settings(),
            **step,
        )


class JSDivergence(_Divergence):
    """The Jensen-Shannon divergence. See `gpuloss.functional.js_divergence`."""

    def __init__(
        self,
        beta: float = 0.5,
        *,
        dim: int = -1,
        temperature: float = 1.0,
        **settings: Unpack[Settings],
    ) -> None:
        super().__init__(dim, temperature, **settings)
        self.beta = beta

    def forward(
        self,
        p_logits: Tensor,
        q_logits: Tensor,
        **step: Unpack[Step],
    ) -> Tensor:
        return js_divergence(
            p_logits,
            q_logits,
            self.beta,
            dim=self.dim,
            temperature=self.temperature,
            **self.settings(),
            **step,
        )


class ChiSquareDivergence(_Divergence):
    """The chi-square divergence. See `gpuloss.functional.chi_square_divergence`."""

    def __init__(
        self,
        eps: float = 1e-8,
        *,
        dim: int = -1,
        temperature: float = 1.0,
        **settings: Unpack[Settings],
    ) -> None:
        super().__init__(dim, temperature, **settings)
        self.eps = eps

    def forward(
        self,
        p_logits: Tensor,
        q_logits: Tensor,
        **step: Unpack[Step],
    ) -> Tensor:
        return chi_square_divergence(
            p_logits,
            q_logits,
            self.eps,
            dim=self.dim,
            temperature=self.temperature,
            **self.settings(),
            **step,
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
        **step: Unpack[Step],
    ) -> Tensor:
        return kl_div(
            input,
            target,
            reduction=self.reduction,
            log_target=self.log_target,
            out_dtype=self.out_dtype,
            **step,
        )
