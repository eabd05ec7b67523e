"""Finds which call of the core a function's arguments lead to, so that csrc/torch/shortcuts.cpp can
skip Python the next time. The function is rehearsed on stand-ins, so no check can read a property
of an argument that the key lacks."""

import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from gpuloss._runtime import dtypes
from gpuloss._runtime.extension import core
from gpuloss._runtime.loss import BY_NAME
from gpuloss._runtime.stand_ins import NotInKeyError, Numbers, stand_in

_MOST_KEYS, _MOST_ATTEMPTS_PER_KEY = 512, 8

Shortcuts = dict[bytes, tuple[object, ...]]


class _Rehearsal:
    def __init__(self) -> None:
        self.numbers, self.tensors = Numbers(), 0
        self.head: tuple[int, int | None, torch.dtype] | None = None
        self.logits: Any = None
        self.calls: list[tuple[Any, ...]] = []
        self.results = [object(), object(), object()]

    def stand_in(self, value: Any) -> Any:
        if type(value) in (int, float):
            return self.numbers.add(value, self.numbers.given)
        if not isinstance(value, Tensor):
            return value
        self.tensors += 1
        return stand_in(
            self.tensors - 1, value.shape, value.dtype, value.device, value.requires_grad
        )

    def shortcut(self, result: Any) -> object:
        (call,) = self.calls
        name, inputs, parameters, dim, code, mask, divisor, host_divisor, dtype, *hints = call
        expected, host_expected, overwrites, monitored = hints
        returned = result if monitored else (result,)
        if overwrites or any(a is not b for a, b in zip(returned, self.results, strict=False)):
            raise NotInKeyError("what else the function did")
        if self.head and inputs[0] is not self.logits:
            raise NotInKeyError("what became of the logits")
        numbers = self.numbers
        parameters = [numbers.of(value) for value in parameters]
        optional = [None if x is None else numbers.of(x) for x in (host_divisor, host_expected)]
        host_divisor, host_expected = (None if x is None else numbers.place(x) for x in optional)
        mask, divisor, expected = (
            None if x is None else x.place for x in (mask, divisor, expected)
        )
        return core.make_shortcut(
            [constant.value for constant in numbers.constants],
            [
                (kind, numbers.place(a), numbers.place(b), is_so)
                for kind, a, b, is_so in numbers.operations
            ],
            name,
            [tensor.place for tensor in inputs],
            [numbers.place(value) for value in parameters],
            dim,
            code,
            mask,
            divisor,
            host_divisor,
            dtype,
            expected,
            host_expected,
            self.head,
            type(result) if monitored else None,
        )


class _Thread(threading.local):
    rehearsal: _Rehearsal | None = None


_thread = _Thread()


def forbid() -> None:
    """Comes before an effect that must not be skipped, such as a warning."""
    if _thread.rehearsal:
        raise NotInKeyError("an effect")


def loss(*call: Any) -> Sequence[Any]:
    """`core.loss`, unless this is a rehearsal."""
    rehearsal = _thread.rehearsal
    if rehearsal is None:
        return core.loss(*call)
    rehearsal.calls.append(call)
    return rehearsal.results[: 1 + (len(BY_NAME[call[0]].statistic_names) if call[-1] else 0)]


def whole_logits(input: Any, weight: Any, bias: Any, dtype: torch.dtype) -> Any:
    """Likewise for `core.whole_logits`, whose result must be the first input of the loss."""
    rehearsal = _thread.rehearsal
    if rehearsal is None:
        return core.whole_logits(input, weight, bias, dtype)
    factors = [x for x in (input, weight, bias) if x is not None]
    trained = torch.is_grad_enabled() and any(x.requires_grad for x in factors)
    shape = torch.Size([input.shape[0], weight.shape[0]])
    rehearsal.head = (weight.place, None if bias is None else bias.place, dtype)
    rehearsal.logits = stand_in(input.place, shape, dtypes.arithmetic(dtype), input.device, trained)
    return rehearsal.logits


def _rehearse(
    function: Callable[..., Any], arguments: tuple[Any, ...], keywords: dict[str, Any]
) -> object | None:
    rehearsal = _thread.rehearsal = _Rehearsal()
    try:
        standing = [rehearsal.stand_in(value) for value in arguments]
        named = {name: rehearsal.stand_in(value) for name, value in keywords.items()}
        return rehearsal.shortcut(function(*standing, **named))
    except Exception:  # torch's own functions refuse a stand-in in several ways
        return None
    finally:
        _thread.rehearsal = None


def call_and_remember(
    shortcuts: Shortcuts,
    key: bytes,
    function: Callable[..., Any],
    arguments: tuple[Any, ...],
    keywords: dict[str, Any],
) -> Any:
    result = function(*arguments, **keywords)
    attempts = shortcuts.get(key)
    if attempts is None:  # where shapes vary, most keys never come again
        if len(shortcuts) >= _MOST_KEYS:
            shortcuts.clear()
        shortcuts[key] = ()
    elif len(attempts) < _MOST_ATTEMPTS_PER_KEY:
        shortcuts[key] = (*attempts, _rehearse(function, arguments, keywords))
    return result
