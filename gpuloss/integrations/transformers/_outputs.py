"""The logits that a fused call returns."""

import contextlib
import sys
import traceback
from collections.abc import Callable
from typing import Any, NoReturn, cast

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from gpuloss._runtime.backend import UnsupportedError
from gpuloss.integrations.transformers._pending import PendingLogits

_CURE = "Call the model without labels to get them, or undo the patch with unpatch_model."
_DESCRIPTIONS = {
    *(getattr(Tensor, name).__get__ for name in ("shape", "dtype", "device", "ndim", "layout")),
    *(getattr(Tensor, name).__get__ for name in ("is_cuda", "requires_grad", "grad_fn")),
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.is_floating_point, Tensor.__len__),
}
_PASSERS = ("torch.nn.parallel.distributed", "deepspeed.runtime.zero.")
_CONVERSIONS = (Tensor.float, Tensor.to)  # accelerate does these to every output


def _is_passing_through() -> bool:
    """DistributedDataParallel and DeepSpeed send every output through an autograd.Function that
    copies it, only to learn when backward starts."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_name == "forward":
            return str(frame.f_globals.get("__name__")).startswith(_PASSERS)
    return False


def _is_in_a_function() -> bool:
    """In the forward of an autograd.Function, which cannot see that the logits have a gradient."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


class LazyLogits(Tensor):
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
            self._value, self._compute = self._compute(), None
        if _is_in_a_function() and self._value.requires_grad:
            raise UnsupportedError(
                "A torch.autograd.Function would get no gradient through the logits of a model "
                "under patch_model. Give it logits[...], which is a plain tensor."
            )
        return self._value

    def _converted(self, convert: Callable[[Tensor], Tensor]) -> Tensor:
        compute, empty = self._compute, torch.empty(0, dtype=self.dtype, device=self.device)
        like = convert(empty)
        if like is empty:
            return self
        if compute is None or like.device.type != empty.device.type:
            return convert(self._real())
        return LazyLogits(self.shape, like, lambda: _recording(convert, compute()))

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], _types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func in _DESCRIPTIONS:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **(kwargs or {}))
        if func in (Tensor.clone, Tensor.detach) and _is_passing_through():
            return LazyLogits(args[0].shape, args[0], args[0]._real)
        if func in _CONVERSIONS and isinstance(args[0], cls) and not _is_in_a_function():
            return args[0]._converted(lambda x: func(x, *args[1:], **(kwargs or {})))
        args, kwargs = tree_map_only(cls, cls._real, (args, kwargs or {}))
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, *_rest: Any, **_keywords: Any) -> NoReturn:  # type: ignore[override]
        raise UnsupportedError(
            f"The logits of a model under patch_model reached {func} from compiled code. "
            "Give that logits[...], which is a plain tensor."
        )

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._real().__reduce_ex__(protocol)


def _recording(convert: Callable[[Tensor], Tensor], logits: Tensor) -> Tensor:
    """The first use may be under no_grad, and a later one not."""
    with torch.inference_mode(False), torch.enable_grad():
        return convert(logits)


def on_demand(logits: PendingLogits) -> Tensor:
    source, steps = logits.source, logits.steps()
    assert source.factors is not None
    (hidden, weight, bias, _), is_unchanged = source.factors, source.is_unchanged
    autocast, records = source.autocast, source.records

    def compute() -> Tensor:
        if not is_unchanged():
            raise UnsupportedError(
                "patch_model computes these logits at their first use, but the head's weight has "
                f"changed or been sharded since the call. Use them before the step. {_CURE}"
            )
        with (
            torch.inference_mode(False) if records else contextlib.nullcontext(),
            torch.set_grad_enabled(records),
            torch.autocast(hidden.device.type, autocast, autocast is not None),
        ):
            value = torch.nn.functional.linear(hidden, weight, bias)
            for step in steps:
                value = step(value)
        return value

    return LazyLogits(logits.shape, logits.form.outline, compute)


class _MissingError(UnsupportedError, AttributeError):
    """`hasattr` must still work."""


class MissingLogits(tuple[()]):
    """As an empty tuple, it passes through DataParallel's gather."""

    def _refuse(self, *_arguments: Any, **_keywords: Any) -> NoReturn:
        raise _MissingError(
            "Under torch.compile or DataParallel, a training call of a model under patch_model "
            f"has no logits. {_CURE}"
        )

    __getattr__ = __getitem__ = __add__ = __sub__ = __mul__ = __rmul__ = __truediv__ = _refuse

    @classmethod
    def __torch_function__(cls, *_arguments: Any, **_keywords: Any) -> NoReturn:
        cls()._refuse()

    def __repr__(self) -> str:
        return "<no logits, under patch_model>"


MISSING = MissingLogits()
