"""Divergences of two distributions."""

from dataclasses import replace

import torch
from torch import Tensor

from gpuloss import _checks, _table
from gpuloss._dispatch import run
from gpuloss._public import public
from gpuloss._table import CHI_SQUARE, JS_DIVERGENCE, KL_DIV, KL_DIVERGENCE, MEAN, Loss

# The gradient holds q / eps^2, so below this a q that underflows float32 still counts.
_SMALLEST_FLOAT32_EPS = 1e-15
BETA, EPS = 0.5, 1e-8

_KINDS = {
    "kl": KL_DIVERGENCE,
    "reverse_kl": KL_DIVERGENCE,
    "js": JS_DIVERGENCE,
    "total_variation": _table.TOTAL_VARIATION,
    "hellinger": _table.HELLINGER,
    "chi_square": CHI_SQUARE,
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
    if not _checks.same_shape(first.shape, second.shape):
        if min(first.dim(), second.dim()) < -axis or first.shape[axis] != second.shape[axis]:
            raise RuntimeError(
                f"{loss.input_names[0]} has shape {list(first.shape)} and {loss.input_names[1]} "
                f"{list(second.shape)}, but their sizes must match on dim {dim}"
            )
        _checks.broadcast_shape(loss.input_names, (first, second))
    return axis


def formula(kind: str, beta: float, eps: float) -> tuple[Loss, tuple[float, ...], bool]:
    """The core's loss, its own parameters, and whether it takes q first."""
    if not isinstance(kind, str) or kind not in _KINDS:
        raise ValueError(f"kind must be one of {', '.join(map(repr, _KINDS))}, but is {kind!r}")
    beta, eps = _checks.number("beta", beta), _checks.number("eps", eps)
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
    mask: Tensor | None,
    divisor: Tensor | float | None,
    out_dtype: torch.dtype | None,
    expect_grad: Tensor | float | None,
) -> Tensor:
    code = _checks.reduction(reduction)
    loss, own, swapped = formula(kind, beta, eps)
    loss = _NAMED[loss.name, names[1 if swapped else 0]]
    inputs = _checks.tensors(loss, *((q_logits, p_logits) if swapped else (p_logits, q_logits)))
    if p_logits.dim() == 0 and q_logits.dim() == 0:
        inputs = (inputs[0][None], inputs[1][None])
    axis = _class_axis(loss, inputs[0], inputs[1], _checks.integer("dim", dim))
    parameters = (1 / _checks.positive("temperature", temperature), *own)
    if not needs_float64(kind, own):
        return run(loss, inputs, parameters, code, mask, divisor, out_dtype, expect_grad, axis)
    dtype = loss.result_dtype(*inputs) if out_dtype is None else _checks.out_dtype(out_dtype)
    wide = run(loss, inputs, parameters, code, mask, divisor, torch.float64, expect_grad, axis)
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
    mask: Tensor | None = None,
    divisor: Tensor | float | None = None,
    out_dtype: torch.dtype | None = None,
    expect_grad: Tensor | float | None = None,
) -> Tensor:
    """D(p || q) for each row, where p and q are the softmaxes of logits / temperature along `dim`.

    `kind` is "kl", "reverse_kl", "js" (with `beta`), "total_variation", "hellinger" or "chi_square"
    (with `eps`). "mean" is over the rows.
    """
    return _divergence(
        _P_AND_Q,
        p_logits,
        q_logits,
        kind,
        dim,
        temperature,
        beta,
        eps,
        reduction,
        mask,
        divisor,
        out_dtype,
        expect_grad,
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
    mask: Tensor | None = None,
    divisor: Tensor | float | None = None,
    out_dtype: torch.dtype | None = None,
    expect_grad: Tensor | float | None = None,
) -> Tensor:
    """`f_divergence` with the teacher as p, in the argument order of `kl_div`.

    It applies no factor of temperature^2.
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
        mask,
        divisor,
        out_dtype,
        expect_grad,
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
    mask: Tensor | None = None,
    divisor: Tensor | float | None = None,
    out_dtype: torch.dtype | None = None,
    expect_grad: Tensor | float | None = None,
) -> Tensor:
    """beta * KL(p || m) + (1 - beta) * KL(q || m), where m = beta * p + (1 - beta) * q.

    As in TRL, a beta of 0 means KL(p || q), and 1 means KL(q || p). See `f_divergence`.
    """
    return _divergence(
        _P_AND_Q,
        p_logits,
        q_logits,
        "js",
        dim,
        temperature,
        beta,
        EPS,
        reduction,
        mask,
        divisor,
        out_dtype,
        expect_grad,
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
    mask: Tensor | None = None,
    divisor: Tensor | float | None = None,
    out_dtype: torch.dtype | None = None,
    expect_grad: Tensor | float | None = None,
) -> Tensor:
    """sum((p - q)^2 / (q + eps)) for each row. See `f_divergence`.

    With many classes, q is often near eps, which then shapes the value.
    """
    return _divergence(
        _P_AND_Q,
        p_logits,
        q_logits,
        "chi_square",
        dim,
        temperature,
        BETA,
        eps,
        reduction,
        mask,
        divisor,
        out_dtype,
        expect_grad,
    )


@public
def kl_div(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    log_target: bool = False,
    *,
    mask: Tensor | None = None,
    divisor: Tensor | float | None = None,
    out_dtype: torch.dtype | None = None,
    expect_grad: Tensor | float | None = None,
) -> Tensor:
    """target * (log(target) - input), as in torch: `input` holds log-probabilities.

    "batchmean" divides the sum by the size of the input's first axis, or by `divisor`.
    """
    inputs = _checks.tensors(KL_DIV, input, target)
    parameters = (1.0 if log_target else 0.0,)
    if size_average is not None or reduce is not None:
        code = _checks.reduction(reduction, size_average, reduce)
        result = run(KL_DIV, inputs, parameters, code, mask, divisor, out_dtype, expect_grad)
        return result / input.shape[0] if reduction == "batchmean" and input.dim() else result
    if reduction == "batchmean":
        code = MEAN
        if divisor is None:
            divisor = input.shape[0] if input.dim() else 1
    else:
        code = _checks.reduction(reduction)
        if reduction == "mean" and divisor is None:
            _checks.warn(
                "reduction: 'mean' divides the total loss by both the batch size and the support "
                "size. 'batchmean' gives the KL divergence."
            )
    return run(KL_DIV, inputs, parameters, code, mask, divisor, out_dtype, expect_grad)
