"""Argument checks. They are the same in every backend mode, and name what the user passed."""

import inspect
import numbers
import operator
import warnings
from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn._reduction import legacy_get_string

from gpuloss._runtime import dtypes, shortcuts
from gpuloss._runtime.loss import ANY, LATTICE, MEAN, NONE, POINTWISE, REAL_OR_ZERO, SUM, Loss

_REDUCTIONS = {"none": NONE, "mean": MEAN, "sum": SUM}


def warn(message: str) -> None:
    """Points at the first caller outside the package."""
    if torch.compiler.is_compiling():
        return  # it would break the graph
    shortcuts.forbid()
    frame, level = inspect.currentframe(), 1
    while frame is not None and frame.f_globals.get("__name__", "").startswith("gpuloss."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)


def reduction(name: Any, size_average: bool | None = None, reduce: bool | None = None) -> int:
    if size_average is not None or reduce is not None:
        name = legacy_get_string(size_average, reduce, emit_warning=False)
        warn(f"size_average and reduce args will be deprecated. Use reduction='{name}' instead.")
    if isinstance(name, str) and name in _REDUCTIONS:
        return _REDUCTIONS[name]
    if name == "elementwise_mean":
        warn("reduction='elementwise_mean' is deprecated. Use reduction='mean' instead.")
        return MEAN
    # torch words this in two ways, and programs match on both.
    raise ValueError(
        f"{name} is not valid: {name} is not a valid value for reduction. "
        "Use 'none', 'mean' or 'sum'"
    )


def require_tensor(name: str, value: Any) -> Tensor:
    # isinstance is slow for Tensor, which has a metaclass.
    if type(value) is not Tensor and not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a Tensor, not {type(value).__name__}")
    return value


def tensors(loss: Loss, *inputs: Any) -> tuple[Tensor, ...]:
    """Drops a weight of None."""
    if inputs[-1] is None and len(inputs) > loss.input_count:
        inputs = inputs[:-1]
    for value in inputs:
        if type(value) is not Tensor and not isinstance(
            value, Tensor
        ):  # only then is its name worth finding
            require_tensor(loss.input_names[[item is value for item in inputs].index(True)], value)
    return inputs


def floating(loss: Loss, inputs: Sequence[Tensor]) -> None:
    for index in loss.floating:
        dtype = inputs[index].dtype
        if not (dtype.is_floating_point or dtype.is_complex):
            error = RuntimeError if index else NotImplementedError
            raise error(f"{loss.input_names[index]} must be floating-point, not {dtype}")


def constant(name: str, weight: Tensor) -> None:
    if weight.requires_grad and torch.is_grad_enabled():
        raise RuntimeError(
            f"As in torch, this loss is not differentiable with respect to argument '{name}', "
            "which cannot have requires_grad True"
        )


def number(name: str, value: Any) -> float:
    if isinstance(value, float):
        return value
    if isinstance(value, int):
        return value * 1.0  # unlike float(), this ties no shortcut to the value
    if isinstance(value, Tensor):
        if value.requires_grad or value.numel() != 1:
            what = "that requires grad" if value.requires_grad else f"of shape {list(value.shape)}"
            raise TypeError(f"{name} must be a number, not Tensor {what}")
    # torch.compile shows a NumPy number as a 0-d array.
    elif not isinstance(value, numbers.Real | torch.SymFloat) and getattr(value, "ndim", None) != 0:
        raise TypeError(f"{name} must be a number, not {type(value).__name__}")
    return float(value)


def parameters(loss: Loss, **values: Any) -> tuple[float, ...]:
    """In the descriptor's order, each checked against its range."""
    checked = []
    for own in loss.parameters:
        value = number(own.name, values[own.name])
        is_free = own.kind == ANY or (own.kind == REAL_OR_ZERO and value == 0)
        if not (is_free or own.least <= value <= own.most):
            raise ValueError(f"{own.name} must be {own.range}, but is {value}")
        checked.append(value)
    return tuple(checked)


def from_zero(name: str, value: Any) -> float:
    result = number(name, value)
    if not 0 <= result <= 1e18:
        raise ValueError(f"{name} must be from 0 to 1e18, but is {result}")
    return result


def positive(name: str, value: Any) -> float:
    """A factor or a divisor of logits. The ratio of any two of them fits float32."""
    result = number(name, value)
    if not 1e-18 <= result <= 1e18:
        raise ValueError(f"{name} must be positive, from 1e-18 to 1e18, but is {result}")
    return result


def integer(name: str, value: Any) -> int:
    if type(value) is int or isinstance(value, torch.SymInt):
        return cast(int, value)
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}")
    return int(value) if torch.compiler.is_compiling() else operator.index(value)


def same_device(name: str, tensor: Tensor, other_name: str, other: Tensor) -> None:
    """As in torch, a 0-d CPU tensor goes with any device."""
    if tensor.device != other.device and not (tensor.is_cpu and tensor.dim() == 0):
        raise RuntimeError(
            f"Expected all tensors to be on the same device, but {name} is on {tensor.device} "
            f"and {other_name} is on {other.device}"
        )


def same_shape(first: Sequence[int], second: Sequence[int]) -> bool:
    """Tuples compare their items before their lengths, which would tie unrelated symbolic sizes."""
    return len(first) == len(second) and first == second


def fits(sizes: Sequence[int], shape: Sequence[int]) -> bool:
    if len(sizes) > len(shape):
        return False
    return all(sizes[axis] == 1 or sizes[axis] == shape[axis] for axis in range(-len(sizes), 0))


def pairs_up(first: Sequence[int], second: Sequence[int]) -> bool:
    """Whether two shapes differ only by axes of size 1."""
    return same_shape([n for n in first if n != 1], [n for n in second if n != 1])


def paired(loss: Loss, *given: Tensor, broadcasts: bool = False) -> tuple[Tensor, ...]:
    """The first input decides the terms' shape, so that (N, 1) and (N,) never give N^2 terms."""
    first, *others = tensors(loss, *given)
    inputs = [first]
    for name, other in zip(loss.input_names[1:], others, strict=True):
        if same_shape(other.shape, first.shape) or (broadcasts and fits(other.shape, first.shape)):
            inputs.append(other)
        elif pairs_up(other.shape, first.shape):
            # A 0-d tensor has its own rules for dtype and device.
            inputs.append(other.reshape(first.shape) if other.dim() > 0 else other)
        else:
            raise ValueError(
                f"{loss.input_names[0]} has shape {list(first.shape)} and {name} "
                f"{list(other.shape)}, but they may differ only by axes of size 1"
                + (f", unless {name} broadcasts to that shape" if broadcasts else "")
            )
    return tuple(inputs)


def paired_mask(mask: Tensor | None, first: Tensor) -> Tensor | None:
    if not isinstance(mask, Tensor) or fits(mask.shape, first.shape):
        return mask
    return mask.reshape(first.shape) if pairs_up(mask.shape, first.shape) else mask


def broadcast_shape(names: Sequence[str], inputs: Sequence[Tensor]) -> list[int]:
    rank = max([tensor.dim() for tensor in inputs])
    shape = [1] * rank
    for tensor in inputs:
        for axis, size in enumerate(tensor.shape, rank - tensor.dim()):
            if shape[axis] == 1:
                shape[axis] = size
            elif size != 1 and size != shape[axis]:
                shapes = (f"{n} {list(t.shape)}" for n, t in zip(names, inputs, strict=False))
                raise RuntimeError(
                    f"The size of tensor a ({shape[axis]}) must match the size of tensor b "
                    f"({size}) at non-singleton dimension {axis}, with {' and '.join(shapes)}"
                )
    return shape


def broadcasts_to_input(name: str, tensor: Tensor, input: Tensor) -> None:
    if not same_shape(tensor.shape, input.shape) and not fits(tensor.shape, input.shape):
        shape = broadcast_shape(("input", name), (input, tensor))
        raise RuntimeError(
            f"output with shape {list(input.shape)} doesn't match the broadcast shape {shape}: "
            f"{name} has shape {list(tensor.shape)}, and must broadcast to the input"
        )


def mask(value: Any, terms: Sequence[int]) -> None:
    require_tensor("mask", value)
    if not fits(value.shape, terms):
        raise RuntimeError(
            f"mask has shape {list(value.shape)}, which does not broadcast to the unreduced "
            f"loss's shape {list(terms)}"
        )


def flat_mask(value: Any, terms: Sequence[int], lead: Tensor) -> Tensor | None:
    """One entry per term, on the device of `lead`."""
    if value is None:
        return None
    mask(value, terms)
    same_device("mask", value, "the rest", lead)
    return cast(Tensor, value).to(lead.device).expand(terms).flatten()


def term_shape(loss: Loss, inputs: Sequence[Tensor], dim: int) -> list[int]:
    if loss.engine == LATTICE:
        return list(inputs[loss.input_names.index("target_lengths")].shape)
    shape = broadcast_shape(loss.input_names, loss.leading(inputs))
    if loss.engine != POINTWISE:
        del shape[dim]
    return shape


def _scalar(name: str, value: Any) -> None:
    if isinstance(value, Tensor):
        if value.dim() != 0:
            raise ValueError(f"{name} must be 0-d, but has shape {list(value.shape)}")
    elif not isinstance(value, numbers.Real | torch.SymInt):
        raise TypeError(f"{name} must be a number or a 0-d Tensor, not {type(value).__name__}")


def divisor(value: Any, code: int) -> None:
    if code != MEAN:
        name = "sum" if code == SUM else "none"
        raise ValueError(f"divisor needs reduction='mean', but reduction is {name!r}")
    _scalar("divisor", value)


def expect_grad(value: Any, lead: Tensor) -> None:
    _scalar("expect_grad", value)
    if isinstance(value, Tensor):
        same_device("expect_grad", value, "the rest", lead)
        if value.dtype not in dtypes.READABLE:
            raise TypeError(f"expect_grad cannot have dtype {value.dtype}")


def out_dtype(value: Any) -> torch.dtype:
    if not isinstance(value, torch.dtype) or value not in dtypes.FLOATING:
        raise TypeError(f"out_dtype must be float16, bfloat16, float32 or float64, not {value!r}")
    return value
