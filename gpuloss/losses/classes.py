"""Cross-entropy: negative log-likelihoods of scores against class indices or class
probabilities."""

import math
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from gpuloss._distributed import dtensors, shards
from gpuloss._runtime import checks, dtypes
from gpuloss._runtime.dispatch import run
from gpuloss._runtime.formulas import (
    at_classes,
    check_classes,
    log_softmax,
    logsumexp,
    product,
    scaled_for_softmax,
    squashed,
    weights_at,
    with_last_axes,
)
from gpuloss._runtime.heads import guess
from gpuloss._runtime.keywords import Keywords, Step, Unpack
from gpuloss._runtime.loss import MEAN, declare
from gpuloss._runtime.modules import DropIn, HoldsGroup
from gpuloss._runtime.public import public
from gpuloss._runtime.torch_functions import native

__all__ = ["CrossEntropyLoss", "NLLLoss", "NLLLoss2d", "cross_entropy", "nll_loss"]

_FAR_INDEX = -(2**53)
_SCALAR_TYPES = {torch.float32: "Float", torch.float64: "Double", torch.int32: "Int"}


def _log_softmax_and_z_loss(
    logits: Tensor, z_loss: float, scale: float, softcap: float
) -> tuple[Tensor, Tensor | float]:
    logits, scale = squashed(logits, scale, softcap)
    log_p = log_softmax(scaled_for_softmax(logits, scale))
    return log_p, 0.0 if z_loss == 0 else z_loss * logsumexp(logits, scale).square()


def nll_terms(
    log_p: Tensor, classes: Tensor, weight: Tensor | None, ignore_index: float
) -> tuple[Tensor, Tensor]:
    kept = classes.long() != int(ignore_index)
    classes = torch.where(kept, classes.long(), 0)
    check_classes(classes, log_p.shape[-1], IndexError)
    terms = -at_classes(log_p, classes)
    if weight is None:
        return torch.where(kept, terms, 0.0), kept
    weights = torch.where(kept, weights_at(weight, classes), 0.0)
    return torch.where(kept, product(weights, terms), 0.0), weights


def _cross_entropy_terms(
    logits: Tensor,
    classes: Tensor,
    weight: Tensor | None,
    ignore_index: float,
    smoothing: float,
    *options: float,
) -> tuple[Tensor, Tensor]:
    kept = classes.long() != int(ignore_index)
    log_p, rest = _log_softmax_and_z_loss(torch.where(kept.unsqueeze(-1), logits, 0.0), *options)
    terms, counts = nll_terms(log_p, classes, weight, ignore_index)
    if smoothing != 0:
        shares = -log_p if weight is None else product(weight, -log_p)
        rest = rest + (shares * (smoothing / logits.shape[-1])).sum(-1)
    if smoothing < 1:
        rest = rest + (1 - smoothing) * terms
    return torch.where(kept, rest, 0.0), counts


def _soft_cross_entropy_terms(
    logits: Tensor, target: Tensor, weight: Tensor | None, smoothing: float, *options: float
) -> Tensor:
    if smoothing != 0:
        target = target * (1 - smoothing) + smoothing / max(logits.shape[-1], 1)
    log_p, z_term = _log_softmax_and_z_loss(logits, *options)
    return product(target if weight is None else product(target, weight), -log_p).sum(-1) + z_term


def _nll_op(
    reduction: int,
    numbers: Sequence[float],
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
) -> Any:
    return native.nll_loss_nd(input, target, weight, reduction, int(numbers[0]))


def _adds_to_torchs(numbers: Sequence[float]) -> bool:
    z_loss, logit_scale, softcap = numbers[-3:]
    return z_loss != 0 or logit_scale != 1 or softcap != 0


def _cross_entropy_op(
    reduction: int,
    numbers: Sequence[float],
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
) -> Any:
    ignore_index, smoothing = numbers[:2]
    if _adds_to_torchs(numbers):
        return None
    return native.cross_entropy_loss(input, target, weight, reduction, int(ignore_index), smoothing)


def _soft_cross_entropy_op(
    reduction: int,
    numbers: Sequence[float],
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
) -> Any:
    if _adds_to_torchs(numbers):
        return None
    if weight is not None and torch.compiler.is_compiling():
        return None  # it cannot take a weight of symbolic size
    weight = None if weight is None else weight.flatten()
    return native.cross_entropy_loss(input, target, weight, reduction, -100, numbers[0])


def _smooths_nothing(inputs: Sequence[Tensor], parameters: Sequence[float], code: int) -> bool:
    """Under loss_parallel, the gradient of smoothing would skip the softmax."""
    return parameters[1] == 0 and dtensors.suits_torch_op(inputs, parameters, code)


def _index_slope(others: Sequence[Tensor], parameters: Sequence[float]) -> Tensor | float:
    return guess.softmax_slope(guess.largest(others[1]) if others[1:] else 1.0, parameters)


def _probability_slope(others: Sequence[Tensor], parameters: Sequence[float]) -> Tensor | float:
    mass = guess.largest(torch.linalg.vector_norm(others[0].detach(), 1, -1))
    return guess.softmax_slope(mass * guess.largest(others[1]) if others[1:] else mass, parameters)


_OF_INDICES = {"result_dtype": dtypes.first, "floating": (0,), "bad_data": IndexError}
NLL = declare(
    "nll", nll_terms, torch_op=_nll_op, suits_dtensors=dtensors.suits_torch_op, **_OF_INDICES
)
CROSS_ENTROPY = declare(
    "cross_entropy",
    _cross_entropy_terms,
    torch_op=_cross_entropy_op,
    suits_dtensors=_smooths_nothing,
    head_slope=_index_slope,
    **_OF_INDICES,
)
SOFT_CROSS_ENTROPY = declare(
    "soft_cross_entropy",
    _soft_cross_entropy_terms,
    result_dtype=dtypes.widest,
    torch_op=_soft_cross_entropy_op,
    floating=(0,),
    head_slope=_probability_slope,
)


def not_indices(target: Tensor) -> RuntimeError:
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
        raise not_indices(target)
    # As a parameter, a symbolic one would compile again for each value, and a huge one would round.
    if _is_symbolic(ignore_index) or abs(ignore_index) > 2**53:
        target = target.long()  # or the index would wrap to a byte
        return torch.where(target == ignore_index, _FAR_INDEX, target), float(_FAR_INDEX)
    return target, float(ignore_index)


def index_inputs(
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
        checks.constant("weight", inputs[2])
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
    **keywords: Unpack[Keywords],
) -> Tensor:
    """-weight[target] * input[target] along axis 1, as in torch.

    `input` holds log-probabilities as [N, C, ...] or [C]. `target` holds class indices in that
    shape without C, and `weight` is [C]. "mean" divides by the weights of the targets that are not
    `ignore_index`.
    """
    code = checks.reduction(reduction, size_average, reduce)
    inputs = checks.tensors(NLL, input, target, weight)
    inputs, ignored, dim = index_inputs(inputs, checks.integer("ignore_index", ignore_index))
    return run(NLL, inputs, (ignored,), code, keywords, dim)


def check_probabilities(target: Tensor) -> None:
    if not target.is_floating_point():
        raise RuntimeError(
            f"Expected floating point type for target with class probabilities, got {target.dtype}"
        )


def probability_inputs(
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
    return (input, target, weight if dim == -1 else with_last_axes(weight, -1 - dim)), dim


def _is_in_a_parameter(tensor: Tensor) -> bool:
    return not is_compiling() and any(
        isinstance(x, torch.nn.Parameter) for x in (tensor, tensor._base)
    )


def cross_entropy_options(
    label_smoothing: float, z_loss: float, logit_scale: float, softcap: float | None
) -> tuple[float, ...]:
    smoothing, z_loss = (
        checks.number("label_smoothing", label_smoothing),
        checks.number("z_loss", z_loss),
    )
    if smoothing > 1:
        raise RuntimeError(f"label_smoothing must be between 0.0 and 1.0. Got: {smoothing}")
    if not 0 <= z_loss < math.inf:
        raise ValueError(f"z_loss must be finite and not negative, but is {z_loss}")
    return checks.parameters(
        SOFT_CROSS_ENTROPY,
        smoothing=smoothing if smoothing > 0 else 0.0,  # torch ignores a negative one
        z_loss=z_loss,
        scale=checks.positive("logit_scale", logit_scale),
        softcap=0.0 if softcap is None else checks.positive("softcap", softcap),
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
    **keywords: Unpack[Keywords],
) -> Tensor:
    """The cross-entropy of softmax(input) along axis 1, as in torch.

    `input` is [N, C, ...] or [C], and `weight` [C]. `target` holds class indices in the input's
    shape without C, or probabilities in the input's shape. With indices, "mean" divides by the
    weights of the targets that are not `ignore_index`. `label_smoothing` is the share of the target
    that is spread over all classes.

    The logits are multiplied by `logit_scale`, and then capped by softcap * tanh(x / softcap). Each
    kept row adds z_loss * logsumexp^2. `inplace` lets backward overwrite `input` with its gradient.

    With `vocab_group`, this rank has the classes from `vocab_start` on, by default in the ranks'
    order. Every rank gets the loss over all of them.
    """
    code = checks.reduction(reduction, size_average, reduce)
    inputs = checks.tensors(CROSS_ENTROPY, input, target, weight)
    ignore_index = checks.integer("ignore_index", ignore_index)
    parameters = cross_entropy_options(label_smoothing, z_loss, logit_scale, softcap)
    if inplace and keywords.get("expect_grad") is not None:
        raise ValueError(
            "inplace=True cannot go with expect_grad: a wrong guess needs the logits again"
        )
    if inplace and _is_in_a_parameter(input):
        raise ValueError(
            "inplace=True would overwrite input, which is a Parameter or a view of one"
        )
    if checks.same_shape(target.shape, input.shape):
        loss = SOFT_CROSS_ENTROPY
        inputs, dim = probability_inputs(input, target, weight, ignore_index)
        if input.shape[dim] == 0 and code == MEAN and keywords.get("divisor") is None:
            keywords["divisor"] = 0  # torch's mean over no classes is NaN
    else:
        loss = CROSS_ENTROPY
        inputs, ignored, dim = index_inputs(inputs, ignore_index)
        parameters = (ignored, *parameters)
    shard = shards.vocabulary(vocab_group, vocab_start)
    if shard is not None:
        return shards.cross_entropy(
            shard, loss, inputs, parameters, code, keywords, dim, bool(inplace)
        )
    return run(loss, inputs, parameters, code, keywords, dim, inplace=bool(inplace))


class NLLLoss(DropIn, nn.NLLLoss):
    """torch's class, fused. See `gpuloss.functional.nll_loss`."""

    def __init__(
        self,
        weight: Tensor | None = None,
        size_average: bool | None = None,
        ignore_index: int = -100,
        reduce: bool | None = None,
        reduction: str = "mean",
        *,
        out_dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(weight, size_average, ignore_index, reduce, reduction)
        self.out_dtype = out_dtype

    def forward(
        self,
        input: Tensor,
        target: Tensor,
        **step: Unpack[Step],
    ) -> Tensor:
        return nll_loss(
            input,
            target,
            weight=self.weight,
            ignore_index=self.ignore_index,
            reduction=self.reduction,
            out_dtype=self.out_dtype,
            **step,
        )


with warnings.catch_warnings():
    warnings.simplefilter("ignore", FutureWarning)  # torch also warns of deriving from its class

    class NLLLoss2d(NLLLoss, nn.NLLLoss2d):
        """A deprecated name of `NLLLoss`, as in torch. It takes the same arguments."""

        def __new__(cls, *_arguments: Any, **_keywords: Any) -> "NLLLoss2d":
            warnings.warn("NLLLoss2d is deprecated. Use NLLLoss.", FutureWarning, stacklevel=2)
            return object.__new__(cls)


class CrossEntropyLoss(DropIn, HoldsGroup, nn.CrossEntropyLoss):
    """torch's class, fused. See `gpuloss.functional.cross_entropy`."""

    softcap: float | None = None
    logit_scale: float = 1.0
    z_loss: float = 0.0
    inplace: bool = False
    vocab_group: "torch.distributed.ProcessGroup | None" = None
    vocab_start: int | None = None

    def __init__(
        self,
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
        out_dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(weight, size_average, ignore_index, reduce, reduction, label_smoothing)
        self.softcap = softcap
        self.logit_scale = logit_scale
        self.z_loss = z_loss
        self.inplace = inplace
        self.vocab_group = vocab_group
        self.vocab_start = vocab_start
        self.out_dtype = out_dtype

    def forward(
        self,
        input: Tensor,
        target: Tensor,
        **step: Unpack[Step],
    ) -> Tensor:
        return cross_entropy(
            input,
            target,
            weight=self.weight,
            ignore_index=self.ignore_index,
            reduction=self.reduction,
            label_smoothing=self.label_smoothing,
            softcap=self.softcap,
            logit_scale=self.logit_scale,
            z_loss=self.z_loss,
            inplace=self.inplace,
            vocab_group=self.vocab_group,
            vocab_start=self.vocab_start,
            out_dtype=self.out_dtype,
            **step,
        )
