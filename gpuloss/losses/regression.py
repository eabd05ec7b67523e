"""Regression: losses of a prediction against a number."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from gpuloss._runtime import checks, dtypes
from gpuloss._runtime.dispatch import as_tensor, run, run_paired
from gpuloss._runtime.formulas import HALF_LOG_TWO_PI, product, reject, softplus
from gpuloss._runtime.keywords import Keywords, Settings, Step, Unpack
from gpuloss._runtime.loss import NONE, NOWHERE, OFF_THE_CPU, Loss, declare
from gpuloss._runtime.modules import DropIn, OwnLoss
from gpuloss._runtime.public import public
from gpuloss._runtime.torch_functions import native

__all__ = [
    "GaussianNLLLoss",
    "HuberLoss",
    "L1Loss",
    "MSELoss",
    "SmoothL1Loss",
    "gaussian_nll_loss",
    "huber_loss",
    "l1_loss",
    "mse_loss",
    "smooth_l1_loss",
]


def _l1_terms(input: Tensor, target: Tensor) -> Tensor:
    return (input - target).abs()


def mse_terms(input: Tensor, target: Tensor) -> Tensor:
    return (input - target).square()


def _huber_terms(input: Tensor, target: Tensor, delta: float) -> Tensor:
    error = input - target
    linear = error.abs() >= delta
    quadratic = 0.5 * torch.where(linear, 0.0, error).square()
    return torch.where(
        linear, delta * (torch.where(linear, error, 0.0).abs() - delta / 2), quadratic
    )


def smooth_l1_terms(input: Tensor, target: Tensor, beta: float) -> Tensor:
    return _huber_terms(input, target, beta) / beta


def _gaussian_nll_terms(
    mean: Tensor, target: Tensor, var: Tensor, full: float, eps: float
) -> Tensor:
    reject(var < 0, ValueError, "var has negative entry/entries")
    # A variance that is raised to eps still gets the gradient at eps.
    var = torch.where(var < eps, var - var.detach() + eps, var)
    return 0.5 * (var.log() + (mean - target).square() / var) + full * HALF_LOG_TWO_PI


def _distance_op(name: str) -> Callable[..., Tensor | None]:
    def op(reduction: int, numbers: Sequence[float], *inputs: Tensor) -> Tensor | None:
        # With an integer target, backward raises.
        if len(inputs) > 2 or not (inputs[1].is_floating_point() or inputs[1].is_complex()):
            return None
        result: Tensor = getattr(native, name)(
            *torch.broadcast_tensors(*inputs), reduction, *numbers
        )
        return result

    return op


_unweighted_huber = _distance_op("huber_loss")


def _huber_op(reduction: int, numbers: Sequence[float], *inputs: Tensor) -> Tensor | None:
    if len(inputs) < 3 or reduction != 0:
        return _unweighted_huber(reduction, numbers, *inputs)
    terms = _unweighted_huber(reduction, numbers, *inputs[:2])  # for its strides
    return None if terms is None else terms * inputs[2]


L1 = declare("l1", _l1_terms, result_dtype=dtypes.widest, torch_op=_distance_op("l1_loss"))
MSE = declare("mse", mse_terms, result_dtype=dtypes.widest, torch_op=_distance_op("mse_loss"))
SMOOTH_L1 = declare(
    "smooth_l1",
    smooth_l1_terms,
    result_dtype=dtypes.widest,
    torch_op=_distance_op("smooth_l1_loss"),
)
HUBER = declare(
    "huber",
    _huber_terms,
    result_dtype=dtypes.first_and_weight,
    torch_op=_huber_op,
    floating=(0,),
    nestings=("(0)",),
)
GAUSSIAN_NLL = declare(
    "gaussian_nll",
    _gaussian_nll_terms,
    result_dtype=dtypes.promoted,
    autocast=OFF_THE_CPU,
    floating=(2,),
    bad_data=ValueError,
    nestings=("((2)((01)(2)))",),
)
# torch computes these from several ops, of which autocast widens fewer.
WEIGHTED_MSE = replace(MSE, autocast=OFF_THE_CPU)
WEIGHTED_L1 = replace(L1, autocast=OFF_THE_CPU)
WEIGHTED_L1_TERMS = replace(L1, autocast=NOWHERE)


def _distance_inputs(
    loss: Loss, input: Tensor, target: Tensor, weight: Tensor | None = None
) -> tuple[Tensor, ...]:
    inputs = checks.tensors(loss, input, target, weight)
    if not torch.compiler.is_compiling() and target.shape != input.shape:
        checks.warn(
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
    **keywords: Unpack[Keywords],
) -> Tensor:
    """abs(input - target), as in torch.

    The two broadcast together, with a warning if their shapes differ. `weight` has the input's
    shape, and "mean" then divides by its sum.
    """
    code = checks.reduction(reduction, size_average, reduce)
    inputs = _distance_inputs(L1, input, target, weight)
    loss = L1 if weight is None else WEIGHTED_L1_TERMS if code == NONE else WEIGHTED_L1
    return run(loss, inputs, (), code, keywords)


@public
def mse_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    weight: Tensor | None = None,
    **keywords: Unpack[Keywords],
) -> Tensor:
    """(input - target)^2, as in torch. The shapes and `weight` are as in `l1_loss`."""
    code = checks.reduction(reduction, size_average, reduce)
    inputs = _distance_inputs(MSE, input, target, weight)
    return run(MSE if weight is None else WEIGHTED_MSE, inputs, (), code, keywords)


@public
def smooth_l1_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    beta: float = 1.0,
    **keywords: Unpack[Keywords],
) -> Tensor:
    """`huber_loss` with delta=beta, divided by `beta`, as in torch. With beta=0 it is `l1_loss`."""
    code = checks.reduction(reduction, size_average, reduce)
    inputs = _distance_inputs(SMOOTH_L1, input, target)
    beta = checks.number("beta", beta)
    if beta == 0:
        return run(L1, inputs, (), code, keywords)
    if not beta > 0:
        raise RuntimeError(f"smooth_l1_loss does not support negative values for beta. Got {beta}")
    return run(SMOOTH_L1, inputs, checks.parameters(SMOOTH_L1, beta=beta), code, keywords)


@public
def huber_loss(
    input: Tensor,
    target: Tensor,
    reduction: str = "mean",
    delta: float = 1.0,
    weight: Tensor | None = None,
    **keywords: Unpack[Keywords],
) -> Tensor:
    """d^2 / 2 up to `delta` and delta (d - delta / 2) beyond, for d = abs(input - target).

    It is torch's. The shapes are as in `l1_loss`, but "mean" divides by the number of terms, also
    with a `weight`.
    """
    code = checks.reduction(reduction)
    inputs = _distance_inputs(HUBER, input, target, weight)
    delta = checks.number("delta", delta)
    if not delta > 0:
        raise RuntimeError(
            f"huber_loss does not support non-positive values for delta. Got {delta}"
        )
    return run(HUBER, inputs, checks.parameters(HUBER, delta=delta), code, keywords)


def _aligned_variance(var: Tensor, input: Tensor) -> Tensor:
    if checks.same_shape(var.shape, input.shape[:-1]):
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
    dtype = dtypes.arithmetic(input.dtype) if input.dim() else dtypes.widest(input)
    return as_tensor(number, dtype, input.device)


@public
def gaussian_nll_loss(
    input: Tensor,
    target: Tensor,
    var: Tensor | float,
    full: bool = False,
    eps: float = 1e-6,
    reduction: str = "mean",
    **keywords: Unpack[Keywords],
) -> Tensor:
    """(log(v) + (input - target)^2 / v) / 2 with v = max(var, eps), as in torch.

    `var` is a number, or has the input's shape, or that without the last axis, or with one axis of
    size 1. `full` adds log(2 pi) / 2.

    A negative variance raises on the CPU. On CUDA it fails a device-side assertion, so that the
    host never waits for the answer.
    """
    code = checks.reduction(reduction)
    if isinstance(target, (int, float)):
        target = _beside(target, *checks.tensors(GAUSSIAN_NLL, input))
    checks.tensors(GAUSSIAN_NLL, input, target)
    if not isinstance(var, Tensor):
        if checks.number("var", var) < 0:
            raise ValueError(f"var has negative entry/entries: {var}")
        var = _beside(var, input)
    elif not checks.same_shape(var.shape, input.shape):
        var = _aligned_variance(var, input)
    parameters = checks.parameters(GAUSSIAN_NLL, full=bool(full), eps=eps)
    return run(GAUSSIAN_NLL, (input, target, var), parameters, code, keywords)


class L1Loss(DropIn, nn.L1Loss):
    """torch's class, fused. See `gpuloss.functional.l1_loss`."""

    def __init__(
        self,
        size_average: bool | None = None,
        reduce: bool | None = None,
        reduction: str = "mean",
        *,
        out_dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(size_average, reduce, reduction)
        self.out_dtype = out_dtype

    def forward(
        self,
        input: Tensor,
        target: Tensor,
        **step: Unpack[Step],
    ) -> Tensor:
        return l1_loss(
            input,
            target,
            reduction=self.reduction,
            out_dtype=self.out_dtype,
            **step,
        )


class MSELoss(DropIn, nn.MSELoss):
    """torch's class, fused. See `gpuloss.functional.mse_loss`."""

    def __init__(
        self,
        size_average: bool | None = None,
        reduce: bool | None = None,
        reduction: str = "mean",
        *,
        out_dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(size_average, reduce, reduction)
        self.out_dtype = out_dtype

    def forward(
        self,
        input: Tensor,
        target: Tensor,
        **step: Unpack[Step],
    ) -> Tensor:
        return mse_loss(
            input,
            target,
            reduction=self.reduction,
            out_dtype=self.out_dtype,
            **step,
        )


class SmoothL1Loss(DropIn, nn.SmoothL1Loss):
    """torch's class, fused. See `gpuloss.functional.smooth_l1_loss`."""

    def __init__(
        self,
        size_average: bool | None = None,
        reduce: bool | None = None,
        reduction: str = "mean",
        beta: float = 1.0,
        *,
        out_dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(size_average, reduce, reduction, beta)
        self.out_dtype = out_dtype

    def forward(
        self,
        input: Tensor,
        target: Tensor,
        **step: Unpack[Step],
    ) -> Tensor:
        return smooth_l1_loss(
            input,
            target,
            reduction=self.reduction,
            beta=self.beta,
            out_dtype=self.out_dtype,
            **step,
        )


class HuberLoss(DropIn, nn.HuberLoss):
    """torch's class, fused. See `gpuloss.functional.huber_loss`."""

    def __init__(
        self, reduction: str = "mean", delta: float = 1.0, *, out_dtype: torch.dtype | None = None
    ) -> None:
        super().__init__(reduction, delta)
        self.out_dtype = out_dtype

    def forward(
        self,
        input: Tensor,
        target: Tensor,
        **step: Unpack[Step],
    ) -> Tensor:
        return huber_loss(
            input,
            target,
            reduction=self.reduction,
            delta=self.delta,
            out_dtype=self.out_dtype,
            **step,
        )


class GaussianNLLLoss(DropIn, nn.GaussianNLLLoss):
    """torch's class, fused. See `gpuloss.functional.gaussian_nll_loss`."""

    def __init__(
        self,
        *,
        full: bool = False,
        eps: float = 1e-06,
        reduction: str = "mean",
        out_dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(full=full, eps=eps, reduction=reduction)
        self.out_dtype = out_dtype

    def forward(
        self,
        input: Tensor,
        target: Tensor,
        var: Tensor | float,
        **step: Unpack[Step],
    ) -> Tensor:
        return gaussian_nll_loss(
            input,
            target,
            var,
            full=self.full,
            eps=self.eps,
            reduction=self.reduction,
            out_dtype=self.out_dtype,
            **step,
        )


def _log_cosh_terms(input: Tensor, target: Tensor) -> Tensor:
    size = (error := input - target).abs()
    near = (2 * (torch.where(size < 1, error, 0.0) / 2).sinh().square()).log1p()
    return torch.where(size < 1, near, size + softplus(-2 * size) - math.log(2))


LOG_COSH = declare("log_cosh", _log_cosh_terms)
__all__ += ["LogCoshLoss", "log_cosh_loss"]


@public
def log_cosh_loss(
    input: Tensor, target: Tensor, *, reduction: str = "mean", **keywords: Unpack[Keywords]
) -> Tensor:
    """log(cosh(input - target)). Shapes pair as in `value_loss`."""
    return run_paired(LOG_COSH, (input, target), (), reduction, keywords)


class LogCoshLoss(OwnLoss):
    """See `gpuloss.functional.log_cosh_loss`."""

    def forward(self, input: Tensor, target: Tensor, **step: Unpack[Step]) -> Tensor:
        return log_cosh_loss(input, target, **self.settings(), **step)


def _quantile_terms(input: Tensor, target: Tensor, quantile: float, complement: float) -> Tensor:
    shortfall = target - input
    above, below = shortfall.new_full((), quantile), shortfall.new_full((), -complement)
    return torch.maximum(product(above, shortfall), product(below, shortfall))


QUANTILE = declare("quantile", _quantile_terms)
__all__ += ["QuantileLoss", "quantile_loss"]


@public
def quantile_loss(
    input: Tensor,
    target: Tensor,
    quantile: float = 0.5,
    *,
    reduction: str = "mean",
    **keywords: Unpack[Keywords],
) -> Tensor:
    """max(quantile d, (quantile - 1) d) for d = target - input. Shapes pair as in `value_loss`."""
    complement = 1 - checks.number("quantile", quantile)
    parameters = checks.parameters(QUANTILE, quantile=quantile, complement=complement)
    return run_paired(QUANTILE, (input, target), parameters, reduction, keywords)


class QuantileLoss(OwnLoss):
    """See `gpuloss.functional.quantile_loss`."""

    def __init__(self, quantile: float = 0.5, **settings: Unpack[Settings]) -> None:
        super().__init__(**settings)
        self.quantile = quantile

    def forward(self, input: Tensor, target: Tensor, **step: Unpack[Step]) -> Tensor:
        return quantile_loss(input, target, self.quantile, **self.settings(), **step)
