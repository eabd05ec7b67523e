"""The logits that a fused call returns."""

import sys
import traceback
from collections.abc import Callable
from typing import Any, NoReturn, cast

import torch
from torch import Tensor
from torch._compile import _disable_dynamo
from torch.utils._pytree import tree_map_only

from gpuloss._runtime.backend import UnsupportedError
from gpuloss._runtime.public import Unwrapping
from gpuloss.integrations.transformers._pending import PendingLogits, is_in_a_function

_CURE = "Call the model without labels to get them, or undo the patch with unpatch_model."
_FIELDS = (
    "shape",
    "ndim",
    "dtype",
    "device",
    "layout",
    "is_cpu",
    "is_cuda",
    "is_meta",
    "is_sparse",
)
_FIELDS_OF_AUTOGRAD = ("requires_grad", "grad_fn", "is_leaf", "_base")
_DESCRIPTIONS = {
    *(getattr(Tensor, name).__get__ for name in (*_FIELDS, *_FIELDS_OF_AUTOGRAD)),
    *(getattr(x, y) for x in (torch, Tensor) for y in ("numel", "is_floating_point", "is_complex")),
    *(Tensor.size, Tensor.dim, Tensor.element_size, Tensor.__len__),
}
# accelerate converts every output. DDP and DeepSpeed copy it inside an autograd.Function.
_CONVERSIONS, _COPIES = (Tensor.float, Tensor.to), (Tensor.clone, Tensor.detach)


def _check_observer() -> None:
    """FSDP and DeepSpeed hook every output, only to learn when backward starts."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        module = str(frame.f_globals.get("__name__"))
        if module.startswith(("torch.distributed.", "deepspeed.")):
            return
        if not module.startswith(("torch.", "gpuloss.")):
            break
    raise UnsupportedError(
        f"Under patch_model, the loss's gradient does not pass through the logits. {_CURE}"
    )


class _Linked(torch.autograd.Function):
    """Gives the result of `make` the gradient of the logits that it is a copy of."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, make: Callable[[], Tensor]) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.place = (logits.device, logits.dtype)
        return make()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, None]:
        return None if gradient is None else gradient.to(*ctx.place), None


class LazyLogits(Unwrapping, Tensor):
    """Logits that are computed at their first use."""

    _compute: Callable[[], Tensor] | None
    _value: Tensor

    def __new__(
        cls, shape: torch.Size, like: Tensor, compute: Callable[[], Tensor]
    ) -> "LazyLogits":
        self: Any = Tensor._make_wrapper_subclass(cls, shape, dtype=like.dtype, device=like.device)
        self._compute = compute
        return cast(LazyLogits, self)

    def _real(self) -> Tensor:
        if self._compute is not None:
            # The first use may be under no_grad, and a later one not.
            with torch.inference_mode(False), torch.enable_grad():
                self._value, self._compute = _Linked.apply(self, self._compute), None
        return self._value

    def _converted(self, convert: Callable[[Tensor], Tensor]) -> Tensor:
        compute, empty = self._compute, torch.empty(0, dtype=self.dtype, device=self.device)
        like = convert(empty)
        if like is empty:
            return self
        if compute is None or like.device.type != empty.device.type or not like.is_floating_point():
            return convert(self._real())
        later = LazyLogits(self.shape, like, lambda: convert(compute()))
        return cast(Tensor, _Linked.apply(self, lambda: later))

    @classmethod
    @_disable_dynamo
    def __torch_function__(
        cls, func: Callable[..., Any], _types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func in (Tensor.register_hook, Tensor.retain_grad):
            _check_observer()
        elif func not in _DESCRIPTIONS:
            is_lazy = func in _CONVERSIONS or (func in _COPIES and is_in_a_function())
            if is_lazy and isinstance(args[0], cls):
                return args[0]._converted(lambda x: func(x, *args[1:], **(kwargs or {})))
            args, kwargs = tree_map_only(cls, cls._real, (args, kwargs or {}))
            return func(*args, **kwargs)
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Callable[..., Any], _types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        """From C++, where autograd has seen this tensor already."""

        def value_of(logits: LazyLogits) -> Tensor:
            return logits._value.detach() if logits._compute is None else logits._compute()

        args, kwargs = tree_map_only(cls, value_of, (args, kwargs or {}))
        return func(*args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._real().__reduce_ex__(protocol)


class _Deferred(torch.autograd.Function):
    """Lazy logits in the graph, where FSDP and DDP look for a model's outputs."""

    @staticmethod
    def forward(
        ctx: Any, logits: PendingLogits, make: Callable[..., Tensor], *factors: Tensor
    ) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*factors)
        ctx.make, is_unchanged = make, logits.source.is_unchanged

        def compute() -> Tensor:
            if not is_unchanged():
                raise UnsupportedError(
                    "patch_model computes these logits at their first use, but the head's weight "
                    f"has changed or been sharded since the call. Use them before the step. {_CURE}"
                )
            with torch.no_grad():
                return make(*factors).detach()  # a Function's view could not be written to

        return LazyLogits(logits.shape, logits.form.outline, compute)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        if gradient is None:
            return (None,) * len(ctx.needs_input_grad)
        is_needed, keeps_graph = ctx.needs_input_grad[2:], torch.is_grad_enabled()
        with torch.enable_grad():
            # Aliases, since the hidden states depend on a tied weight.
            factors = [x if x is None else x.view_as(x) for x in ctx.saved_tensors]
            logits = ctx.make(*factors)
        wanted: list[Any] = [x for x, needed in zip(factors, is_needed, strict=True) if needed]
        found = iter(torch.autograd.grad(logits, wanted, gradient, create_graph=keeps_graph))
        return None, None, *(next(found) if needed else None for needed in is_needed)


def on_demand(logits: PendingLogits) -> Tensor:
    source, steps = logits.source, logits.steps()
    assert source.factors is not None
    autocast = source.autocast

    def make(hidden: Tensor, weight: Tensor, bias: Tensor | None, *addends: Tensor) -> Tensor:
        left = iter(addends)
        with torch.autocast(hidden.device.type, autocast, autocast is not None):
            value = torch.nn.functional.linear(hidden, weight, bias)
            for step in steps:
                value = value + next(left) if step.name == "__add__" else step.apply(value)
        return value

    addends = [step.arguments[0] for step in steps if step.name == "__add__"]
    return cast(Tensor, _Deferred.apply(logits, make, *source.factors[:3], *addends))


class _MissingError(UnsupportedError, AttributeError):
    """`hasattr` must still work."""


class MissingLogits(tuple[()]):
    """As an empty tuple, it passes through DataParallel's gather."""

    def _refuse(self, *_arguments: Any, **_keywords: Any) -> NoReturn:
        raise _MissingError(
            "Under torch.compile, torch.func or DataParallel, a training call of a model under "
            f"patch_model has no logits. {_CURE}"
        )

    __getattr__ = __getitem__ = __add__ = __sub__ = __mul__ = __rmul__ = __truediv__ = _refuse

    @classmethod
    def __torch_function__(cls, *_arguments: Any, **_keywords: Any) -> NoReturn:
        cls()._refuse()

    def __repr__(self) -> str:
        return "<no logits, under patch_model>"


MISSING = MissingLogits()
