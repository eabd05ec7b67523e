"""What a patched model's forward gets in place of its logits.

It follows what `_forms` has a rule for, up to a cross-entropy, which it fuses with the head. For
anything else the head runs after all, and so does each step since. So the loss never rests on a
guess at what the model would have done.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from gpuloss import functional
from gpuloss._runtime import dtypes
from gpuloss._runtime.backend import UnsupportedError
from gpuloss._runtime.heads.dispatch import autocast_dtype
from gpuloss._runtime.public import Unwrapping
from gpuloss.integrations.transformers import _heads
from gpuloss.integrations.transformers._forms import RULES, Form

_SUMS = (torch.add, Tensor.add)


def is_in_a_function() -> bool:
    """In the forward of a torch.autograd.Function."""
    if torch.compiler.is_dynamo_compiling():
        return False
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


class Step:
    """A call of a tensor's method."""

    def __init__(self, name: str, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        self.name, self.arguments, self.keywords = name, arguments, keywords

    def apply(self, logits: Tensor) -> Tensor:
        result: Tensor = getattr(logits, self.name)(*self.arguments, **self.keywords)
        return result


def _watch(weight: Tensor) -> Callable[[], bool]:
    """Returns a test that the weight is as it is now. Not every optimiser counts its writes, and
    sharding frees the weight, so the version is not enough."""
    shape, version, column = weight.shape, weight._version, weight.detach()[:, :1].clone()
    return lambda: (
        (weight.shape, weight._version) == (shape, version)
        and weight.untyped_storage().nbytes() >= weight.nbytes
        and (weight.device, weight.dtype) == (column.device, column.dtype)
        and torch.equal(weight.detach()[:, :1], column)
    )


class HeadCall:
    """A call of the head that has been put off."""

    def __init__(
        self, head: nn.Module, hidden: Tensor, skip_ignored: bool, warn: Callable[[str], None]
    ) -> None:
        self.head, self.hidden, self.skip_ignored, self.warn = head, hidden, skip_ignored, warn
        self.autocast, self.records = autocast_dtype(hidden), torch.is_grad_enabled()
        self.stand_ins: list[PendingLogits] = []
        self.factors: _heads.Factors | None = None  # once a loss is fused
        self.is_unchanged: Callable[[], bool] = lambda: True

    def logits(self) -> "PendingLogits":
        is_cast = self.autocast is not None and self.hidden.dtype != torch.float64
        outline = self.hidden.new_empty(
            (*self.hidden.shape[:-1], 1), dtype=self.autocast if is_cast else None
        )
        return PendingLogits(self, Form(outline, _heads.count_classes(self.head)), None)

    def autocast_as_it_was(self) -> contextlib.AbstractContextManager[Any]:
        if autocast_dtype(self.hidden) == self.autocast:
            return contextlib.nullcontext()
        return torch.autocast(self.hidden.device.type, self.autocast, self.autocast is not None)

    def keep(self, factors: _heads.Factors) -> None:
        """For logits on demand, while a sharded head is whole."""
        self.factors = factors
        if torch.compiler.is_dynamo_compiling():
            return
        if factors.bias is not None:
            self.factors = factors._replace(bias=factors.bias.clone())
        if not factors.is_copy:
            self.is_unchanged = _watch(factors.weight)

    def make_real(self, logits: "PendingLogits", cause: str) -> None:
        """With all the others, in their order, since the model may go on to write to one."""
        self.warn(cause)
        with self.autocast_as_it_was(), torch.set_grad_enabled(self.records):
            for each in (*self.stand_ins, logits):
                each.evaluate()


def _cross_entropy(
    input: Any,
    target: Any,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor | None:
    is_usual = size_average is None and reduce is None and isinstance(target, Tensor)
    if not (is_usual and is_pending(input) and input.dim() == 2 and target.dim() == 1):
        return None
    loss: Tensor = input.cross_entropy(
        target,
        weight=weight,
        ignore_index=ignore_index,
        reduction=reduction,
        label_smoothing=label_smoothing,
        out_dtype=input.dtype if input.source.autocast is None else dtypes.arithmetic(input.dtype),
    )
    return loss


class PendingLogits(Unwrapping):
    """The head's output, or what a step makes of an earlier stand-in."""

    def __init__(
        self, source: HeadCall, form: Form, origin: "tuple[PendingLogits, Step] | None"
    ) -> None:
        self.source, self.form, self.origin = source, form, origin
        self.value: Any = None
        source.stand_ins.append(self)

    @property
    def shape(self) -> torch.Size:
        return self.form.shape() if self.value is None else self.value.shape

    @property
    def dtype(self) -> torch.dtype:
        return self.form.outline.dtype

    @property
    def device(self) -> torch.device:
        return self.form.outline.device

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def dim(self) -> int:
        return len(self.shape)

    def size(self, dim: int | None = None) -> torch.Size | int:
        return self.shape if dim is None else self.shape[dim]

    def evaluate(self) -> Any:
        if self.value is None and self.origin is None:
            self.value = self.source.head(self.source.hidden)
        elif self.value is None and self.origin is not None:
            self.value = self.origin[1].apply(self.origin[0].evaluate())
        return self.value

    def real(self, use: str) -> Tensor:
        if self.source.records and is_in_a_function():
            raise UnsupportedError(
                "Under patch_model, a torch.autograd.Function in the model's forward would get no "
                "gradient through the logits. Give it logits.clone(), which is a tensor."
            )
        if self.value is None:
            self.source.make_real(self, f"its forward applies {use} to them")
        value: Tensor = self.value
        return value

    def steps(self) -> list[Step]:
        """From the head's output to this."""
        return [] if self.origin is None else [*self.origin[0].steps(), self.origin[1]]

    def follow(self, name: str, *arguments: Any, **keywords: Any) -> Any:
        """Tensor's method of that name."""
        is_alone = not any(isinstance(x, PendingLogits) for x in (*arguments, *keywords.values()))
        has_rule = is_pending(self) and is_alone and name in RULES
        form = RULES[name](self.form, *arguments, **keywords) if has_rule else None
        if form is None:
            return Step(name, *_real_in((arguments, keywords), name)).apply(self.real(name))
        if name == "__add__":  # a parameter will change, and a sharded one is only lent
            arguments = (arguments[0].clone(),)
        return PendingLogits(self.source, form, (self, Step(name, arguments, keywords)))

    def cross_entropy(self, target: Tensor, divisor: Any = None, **options: Any) -> Tensor:
        """Of one `target` for each token, in one axis."""
        source, form = self.source, self.form

        def loss_of(factors: _heads.Factors) -> Tensor:
            if not (factors.is_copy or source.records):
                # The logits can then be had at any time, whatever becomes of the model.
                copy = factors.weight.to(factors.dtype(), copy=True)
                factors = factors._replace(weight=copy, is_copy=True)
            source.keep(factors)
            hidden, weight, bias, _ = factors
            for move in form.moves:
                hidden = move(hidden)
            if form.classes < weight.shape[0]:
                weight, bias = (
                    weight[: form.classes],
                    None if bias is None else bias[: form.classes],
                )
            if form.bias is not None:
                added = form.bias[: form.classes].to(weight.device, weight.dtype)
                bias = added if bias is None else bias + added
            loss: Tensor = functional.linear_cross_entropy(
                hidden.reshape(-1, hidden.shape[-1]),
                weight,
                target.to(hidden.device),
                linear_bias=bias,
                softcap=form.softcap,
                logit_scale=form.scale * (form.softcap or 1),  # which it divides by the cap
                skip_ignored=source.skip_ignored,
                divisor=divisor.to(hidden.device) if isinstance(divisor, Tensor) else divisor,
                **options,
            )
            return loss

        with source.autocast_as_it_was():
            return _heads.with_factors(source.head, source.hidden, loss_of)

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], _types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        keywords = kwargs or {}
        if function is torch.tanh and len(args) == 1 and not keywords:
            return args[0].follow("tanh")
        if function in _SUMS and len(args) == 2 and not keywords and is_pending(args[0]):
            return args[0].follow("__add__", args[1])  # as torch.compile spells it
        if function is nn.functional.cross_entropy:
            loss = _cross_entropy(*args, **keywords)
            if loss is not None:
                return loss
        args, keywords = _real_in((args, keywords), function.__name__)
        return function(*args, **keywords)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or not hasattr(Tensor, name):
            raise AttributeError(f"'Tensor' object has no attribute {name!r}")
        return getattr(self.real(name), name)


def is_pending(logits: Any) -> bool:
    """In another grad mode than the head's, a step could not be repeated later."""
    is_put_off = isinstance(logits, PendingLogits) and logits.value is None
    return is_put_off and logits.source.records == torch.is_grad_enabled()


def _real_in(tree: Any, use: str) -> Any:
    return tree_map_only(PendingLogits, lambda x: x.real(use), tree)


def _method(name: str) -> Callable[..., Any]:
    def method(self: PendingLogits, *arguments: Any, **keywords: Any) -> Any:
        return self.follow(name, *arguments, **keywords)

    return method


_BINARY = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")
_OTHERS = ("matmul", "rmatmul", "neg", "abs", "lt", "le", "gt", "ge", "eq", "ne")
_OTHERS_ON_ITEMS = ("setitem", "iter", "len")
_OPERATORS = [
    *_OTHERS,
    *_OTHERS_ON_ITEMS,
    *(f"{way}{name}" for name in _BINARY for way in ("", "r", "i")),
]
for _name in {*RULES, *(f"__{name}__" for name in _OPERATORS)}:
    setattr(PendingLogits, _name, _method(_name))
