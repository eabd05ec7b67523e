"""Losses of scores against class indices or class probabilities."""

import math

import torch
from torch import Tensor
from torch.compiler import is_compiling

from gpuloss import _checks, _shards
from gpuloss._dispatch import run
from gpuloss._public import public
from gpuloss._table import (
    CROSS_ENTROPY,
    MEAN,
    MULTI_MARGIN,
    MULTILABEL_MARGIN,
    NLL,
    SOFT_CROSS_ENTROPY,
)

_FAR_INDEX = -(2**53)
_SCALAR_TYPES = {torch.float32: "Float", torch.float64: "Double", torch.int32: "Int"}


def _not_indices(target: Tensor) -> RuntimeError:
    found = _SCALAR_TYPES.get(target.dtype, target.dtype)
    return RuntimeError(f"target holds class indices: expected scalar type Long but found {found}")


def check_class_weight(weight: Tensor, classes: int) -> None:
    if weight.shape != (classes,):
        raise RuntimeError(
            f"weight tensor should be defined either for all {classes} classes or no classes, "
            f"but has shape {list(weight.shape)}"
        )


def fitted_target(shape: list[int], target: Tensor) -> Tensor:
    """Raises unless the target has the input's shape without the classes, or nearly so."""
    given = list(target.shape)
    if not shape:
        raise ValueError("Expected input to have 1 or more dimensions (got 0)")
    if len(shape) == 1 and given == [1]:
        return target[0]
    expected = shape[:1] + shape[2:] if len(shape) > 1 else []
    if given == expected:
        return target
    if given[:1] != expected[:1] and (expected or len(given) == 1):
        raise ValueError(
            f"Expected input batch_size ({shape[0] if expected else 1}) to match target batch_size "
            f"({given[0] if given else 0}), with input {shape} and target {given}"
        )
    raise RuntimeError(f"Expected target size {expected}, got {given}, for input {shape}")


def _is_symbolic(number: int) -> bool:
    if not is_compiling():
        return False
    from torch.fx.experimental.symbolic_shapes import has_static_value  # loads SymPy

    return not has_static_value(number)


def ignoring(target: Tensor, ignore_index: int) -> tuple[Tensor, float]:
    """Returns the classes and ignore_index as the core takes them."""
    if target.dtype != torch.int64 and target.dtype != torch.uint8:
        raise _not_indices(target)
    # As a parameter, a symbolic one would compile again for each value, and a huge one would round.
    if _is_symbolic(ignore_index) or abs(ignore_index) > 2**53:
        return torch.where(target == ignore_index, _FAR_INDEX, target.long()), float(_FAR_INDEX)
    return target, float(ignore_index)


def _index_inputs(
    inputs: tuple[Tensor, ...], ignore_index: int
) -> tuple[tuple[Tensor, ...], float, int]:
    """Returns the inputs and ignore_index as the core takes them, and the axis of the classes."""
    input, target = inputs[0], inputs[1]
    shape = input.shape
    if len(shape) != 2 or target.shape != (shape[0],):
        target = fitted_target(list(shape), target)
    target, ignored = ignoring(target, ignore_index)
    dim = 1 - len(shape) or -1
    if len(inputs) > 2:
        check_class_weight(inputs[2], shape[dim])
        _checks.constant("weight", inputs[2])
    return (input, target, *inputs[2:]), ignored, dim


@public
def nll_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    *,
    mask: Tensor | None = None,
    divisor: Tensor | float | None = None,
    out_dtype: torch.dtype | None = None,
    expect_grad: Tensor | float | None = None,
) -> Tensor:
    """-weight[target] * input[target] along axis 1, as in torch.

    "mean" divides by the weights of the targets that are not ignored.
    """
    code = _checks.reduction(reduction, size_average, reduce)
    inputs = _checks.tensors(NLL, input, target, weight)
    inputs, ignored, dim = _index_inputs(inputs, _checks.integer("ignore_index", ignore_index))
    return run(NLL, inputs, (ignored,), code, mask, divisor, out_dtype, expect_grad, dim)


def check_probabilities(target: Tensor) -> None:
    if not target.is_floating_point():
        raise RuntimeError(
            f"Expected floating point type for target with class probabilities, got {target.dtype}"
        )


def _probability_inputs(
    input: Tensor, target: Tensor, weight: Tensor | None, ignore_index: int
) -> tuple[tuple[Tensor, ...], int]:
    check_probabilities(target)
    if ignore_index >= 0:
        raise RuntimeError(
            f"ignore_index is not supported for floating point target, but is {ignore_index}"
        )
    if input.dim() == 0:
        raise IndexError("input needs an axis of classes, but has no dimensions")
    dim = 1 - input.dim() or -1
    if weight is None:
        return (input, target), dim
    check_class_weight(weight, input.shape[dim])
    return (input, target, weight if dim == -1 else weight[(..., *[None] * (-1 - dim))]), dim


def _is_in_a_parameter(tensor: Tensor) -> bool:
    return not is_compiling() and any(
        isinstance(x, torch.nn.Parameter) for x in (tensor, tensor._base)
    )


def cross_entropy_options(
    label_smoothing: float, z_loss: float, logit_scale: float, softcap: float | None
) -> tuple[float, ...]:
    smoothing, z_loss = (
        _checks.number("label_smoothing", label_smoothing),
        _checks.number("z_loss", z_loss),
    )
    if smoothing > 1:
        raise RuntimeError(f"label_smoothing must be between 0.0 and 1.0. Got: {smoothing}")
    if not 0 <= z_loss < math.inf:
        raise ValueError(f"z_loss must be finite and not negative, but is {z_loss}")
    return (
        smoothing if smoothing > 0 else 0.0,  # torch ignores a negative one
        z_loss,
        _checks.positive("logit_scale", logit_scale),
        0.0 if softcap is None else _checks.positive("softcap", softcap),
    )


@public
def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    *,
    softcap: float | None = None,
    logit_scale: float = 1.0,
    z_loss: float = 0.0,
    inplace: bool = False,
    vocab_group: "torch.distributed.ProcessGroup | None" = None,
    vocab_start: int | None = None,
    mask: Tensor | None = None,
    divisor: Tensor | float | None = None,
    out_dtype: torch.dtype | None = None,
    expect_grad: Tensor | float | None = None,
) -> Tensor:
    """The cross-entropy of softmax(input) along axis 1, as in torch.

    `target` holds class indices, or probabilities in the input's shape. With indices, "mean"
    divides by the weights of the targets that are not ignored.

    The logits are multiplied by `logit_scale`, and then capped by softcap * tanh(x / softcap).
    Each kept row adds z_loss * logsumexp^2. `inplace` lets backward overwrite `input` with its
    gradient.

    With `vocab_group`, this rank has the classes from `vocab_start` on, and every rank gets the
    loss over all of them.
    """
    code = _checks.reduction(reduction, size_average, reduce)
    inputs = _checks.tensors(CROSS_ENTROPY, input, target, weight)
    ignore_index = _checks.integer("ignore_index", ignore_index)
    parameters = cross_entropy_options(label_smoothing, z_loss, logit_scale, softcap)
    if inplace and expect_grad is not None:
        raise ValueError(
            "inplace=True cannot go with expect_grad: a wrong guess needs the logits again"
        )
    if inplace and _is_in_a_parameter(input):
        raise ValueError(
            "inplace=True would overwrite input, which is a Parameter or a view of one"
        )
    if _checks.same_shape(target.shape, input.shape):
        loss = SOFT_CROSS_ENTROPY
        inputs, dim = _probability_inputs(input, target, weight, ignore_index)
        if input.shape[dim] == 0 and code == MEAN and divisor is None:
            divisor = 0  # torch's mean over no classes is NaN
    else:
        loss = CROSS_ENTROPY
        inputs, ignored, dim = _index_inputs(inputs, ignore_index)
        parameters = (ignored, *parameters)
    shard = _shards.vocabulary(vocab_group, vocab_start)
    if shard is not None:
        if expect_grad is not None:
            _checks.expect_grad(expect_grad, input)
        return _shards.cross_entropy(
            shard, loss, inputs, parameters, code, mask, divisor, out_dtype, dim, bool(inplace)
        )
    return run(
        loss,
        inputs,
        parameters,
        code,
        mask,
        divisor,
        out_dtype,
        expect_grad,
        dim,
        inplace=bool(inplace),
    )


def _check_scores(shape: torch.Size) -> None:
    if len(shape) > 2 or (shape and shape[-1] == 0):
        raise RuntimeError(
            "Expected non-empty vector or matrix with optional 0-dim batch size, but got: "
            f"{list(shape)} as input"
        )


@public
def multi_margin_loss(
    input: Tensor,
    target: Tensor,
    p: int = 1,
    margin: float = 1.0,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    *,
    mask: Tensor | None = None,
    divisor: Tensor | float | None = None,
    out_dtype: torch.dtype | None = None,
    expect_grad: Tensor | float | None = None,
) -> Tensor:
    """sum(max(0, margin - input[target] + input[i])^p) / C over the other classes, as in torch."""
    code = _checks.reduction(reduction, size_average, reduce)
    inputs = _checks.tensors(MULTI_MARGIN, input, target, weight)
    if p != 1 and p != 2:
        raise ValueError(f"only p == 1 and p == 2 supported, but p is {p}")
    if weight is not None and weight.dim() != 1:
        raise ValueError(f"weight must be one-dimensional, but has shape {list(weight.shape)}")
    shape = input.shape
    _check_scores(shape)
    if len(shape) != 2 or target.shape != (shape[0],):
        rows = shape[0] if len(shape) == 2 else 1
        if target.dim() > 1 or target.numel() != rows:
            # In the words of both older and newer versions of torch.
            raise RuntimeError(
                f"inconsistent target size, expected {rows} but got {list(target.shape)}: the "
                "target tensor should be 1-D with size equal to the batch's. "
                f"Expected target size [{rows}], but got {list(target.shape)}"
            )
        inputs = (input.reshape(*target.shape, -1), *inputs[1:])
    if weight is not None:
        classes = inputs[0].shape[-1]
        if weight.shape[0] != classes:
            raise RuntimeError(
                f"inconsistent weight size, expected {classes} but got {list(weight.shape)}"
            )
        _checks.constant("weight", weight)
    if target.dtype != torch.int64:
        raise _not_indices(target)
    parameters = (float(p), _checks.number("margin", margin))
    return run(MULTI_MARGIN, inputs, parameters, code, mask, divisor, out_dtype, expect_grad)


@public
def multilabel_margin_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    *,
    mask: Tensor | None = None,
    divisor: Tensor | float | None = None,
    out_dtype: torch.dtype | None = None,
    expect_grad: Tensor | float | None = None,
) -> Tensor:
    """sum(max(0, 1 - input[j] + input[i])) / C over listed j and unlisted i, as in torch.

    Each row of `target` lists classes, up to its first -1.
    """
    code = _checks.reduction(reduction, size_average, reduce)
    inputs = _checks.tensors(MULTILABEL_MARGIN, input, target)
    shape = input.shape
    _check_scores(shape)
    if len(shape) < 2 and target.dim() < 2 and target.numel() == input.numel():
        inputs = (input.reshape(-1), target.reshape(-1))
    elif target.shape != shape:
        raise RuntimeError(
            f"inconsistent target size: {list(target.shape)} for input of size: {list(shape)}"
        )
    if target.dtype != torch.int64:
        raise _not_indices(target)
    return run(MULTILABEL_MARGIN, inputs, (), code, mask, divisor, out_dtype, expect_grad)
