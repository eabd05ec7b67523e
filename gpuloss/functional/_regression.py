"""Losses of a prediction against a number."""

import torch
from torch import Tensor

from gpuloss import _checks, _dtypes
from gpuloss._dispatch import as_tensor, run
from gpuloss._public import public
from gpuloss._table import (
    GAUSSIAN_NLL,
    HUBER,
    L1,
    MSE,
    NONE,
    SMOOTH_L1,
    WEIGHTED_L1,
    WEIGHTED_L1_TERMS,
    WEIGHTED_MSE,
    Loss,
)


def _distance_inputs(
    loss: Loss, input: Tensor, target: Tensor, weight: Tensor | None = None
) -> tuple[Tensor, ...]:
    if weight is None:
        inputs = _checks.tensors(loss, input, target)
    else:
        inputs = _checks.tensors(loss, input, target, weight)
    if not torch.compiler.is_compiling() and target.shape != input.shape:
        _checks.warn(
            f"Using a target size ({target.shape}) that is different to the input size "
            f"({input.shape}). They are broadcast, which is rarely what is meant."
        )
    if weight is not None and weight.shape != input.shape:
        raise ValueError(
            f"Weights and input must have the same size, but weight has {list(weight.shape)} "
            f"and input {list(input.shape)}"
        )
    if not input.is_floating_point() and not any(
        x.is_floating_point() or x.is_complex() for x in inputs
    ):
        raise NotImplementedError(
            f"input or target must be floating-point, but they are {input.dtype} and {target.dtype}"
        )
    return inputs


@public
def l1_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    weight: Tensor | None = None,
    *,
    mask: Tensor | None = None,
    divisor: Tensor | float | None = None,
    out_dtype: torch.dtype | None = None,
    expect_grad: Tensor | float | None = None,
) -> Tensor:
    """|input - target|, as in torch. With a `weight`, "mean" divides by the weights' sum."""
    code = _checks.reduction(reduction, size_average, reduce)
    inputs = _distance_inputs(L1, input, target, weight)
    loss = L1 if weight is None else WEIGHTED_L1_TERMS if code == NONE else WEIGHTED_L1
    return run(loss, inputs, (), code, mask, divisor, out_dtype, expect_grad)


@public
def mse_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    weight: Tensor | None = None,
    *,
    mask: Tensor | None = None,
    divisor: Tensor | float | None = None,
    out_dtype: torch.dtype | None = None,
    expect_grad: Tensor | float | None = None,
) -> Tensor:
    """(input - target)^2, as in torch. With a `weight`, "mean" divides by the weights' sum."""
    code = _checks.reduction(reduction, size_average, reduce)
    inputs = _distance_inputs(MSE, input, target, weight)
    return run(
        MSE if weight is None else WEIGHTED_MSE,
        inputs,
        (),
        code,
        mask,
        divisor,
        out_dtype,
        expect_grad,
    )


@public
def smooth_l1_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    beta: float = 1.0,
    *,
    mask: Tensor | None = None,
    divisor: Tensor | float | None = None,
    out_dtype: torch.dtype | None = None,
    expect_grad: Tensor | float | None = None,
) -> Tensor:
    """Huber's loss divided by `beta`, as in torch. With beta=0 it is the L1 loss."""
    code = _checks.reduction(reduction, size_average, reduce)
    inputs = _distance_inputs(SMOOTH_L1, input, target)
    beta = _checks.number("beta", beta)
    if beta == 0:
        return run(L1, inputs, (), code, mask, divisor, out_dtype, expect_grad)
    if not beta > 0:
        raise RuntimeError(f"smooth_l1_loss does not support negative values for beta. Got {beta}")
    return run(SMOOTH_L1, inputs, (beta,), code, mask, divisor, out_dtype, expect_grad)


@public
def huber_loss(
    input: Tensor,
    target: Tensor,
    reduction: str = "mean",
    delta: float = 1.0,
    weight: Tensor | None = None,
    *,
    mask: Tensor | None = None,
    divisor: Tensor | float | None = None,
    out_dtype: torch.dtype | None = None,
    expect_grad: Tensor | float | None = None,
) -> Tensor:
    """Half the squared error up to `delta` and linear beyond, as in torch.

    "mean" divides by the number of terms, also with a `weight`.
    """
    code = _checks.reduction(reduction)
    inputs = _distance_inputs(HUBER, input, target, weight)
    delta = _checks.number("delta", delta)
    if not delta > 0:
        raise RuntimeError(
            f"huber_loss does not support non-positive values for delta. Got {delta}"
        )
    return run(HUBER, inputs, (delta,), code, mask, divisor, out_dtype, expect_grad)


def _aligned_variance(var: Tensor, input: Tensor) -> Tensor:
    if _checks.same_shape(var.shape, input.shape[:-1]):
        return var.unsqueeze(-1)
    pairs = zip(var.shape, input.shape, strict=False)
    if var.dim() != input.dim() or [own for own, size in pairs if own != size] != [1]:
        raise ValueError(
            f"var is of incorrect size {list(var.shape)}: it must be the input's, "
            f"{list(input.shape)}, or that without the last axis, or with one axis of size 1"
        )
    return var


def _beside(number: float, input: Tensor) -> Tensor:
    """A 0-d tensor that does not widen the result."""
    dtype = _dtypes.arithmetic(input.dtype) if input.dim() else _dtypes.widest(input)
    return as_tensor(number, dtype, input.device)


@public
def gaussian_nll_loss(
    input: Tensor,
    target: Tensor,
    var: Tensor | float,
    full: bool = False,
    eps: float = 1e-6,
    reduction: str = "mean",
    *,
    mask: Tensor | None = None,
    divisor: Tensor | float | None = None,
    out_dtype: torch.dtype | None = None,
    expect_grad: Tensor | float | None = None,
) -> Tensor:
    """(log(v) + (input - target)^2 / v) / 2 with v = max(var, eps), as in torch.

    A negative variance raises on the CPU. On CUDA it fails a device-side assertion, so that the
    host never waits for the answer.
    """
    code = _checks.reduction(reduction)
    if isinstance(target, (int, float)):
        target = _beside(target, *_checks.tensors(GAUSSIAN_NLL, input))
    _checks.tensors(GAUSSIAN_NLL, input, target)
    if not isinstance(var, Tensor):
        if _checks.number("var", var) < 0:
            raise ValueError(f"var has negative entry/entries: {var}")
        var = _beside(var, input)
    elif not _checks.same_shape(var.shape, input.shape):
        var = _aligned_variance(var, input)
    parameters = (1.0 if full else 0.0, _checks.number("eps", eps))
    return run(
        GAUSSIAN_NLL, (input, target, var), parameters, code, mask, divisor, out_dtype, expect_grad
    )
