"""Remembers which call of the core a function's arguments led to. See csrc/torch/shortcuts.cpp."""

import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gpuloss._extension import core

_MOST_PER_FUNCTION = 512


class _Witness(threading.local):
    def __init__(self) -> None:
        self.events: list[Any] | None = None


_witness = _Witness()


class Product(NamedTuple):
    """A call of `core.whole_logits`."""

    logits: Tensor
    input: Tensor
    weight: Tensor
    bias: Tensor | None
    dtype: torch.dtype


def note(event: tuple[list[Tensor], tuple[Any, ...]] | Product | None) -> None:
    """Reports the results of the core with their call, the product that such a call will take, or
    None for an effect not to be skipped."""
    if _witness.events is not None:
        _witness.events.append(event)


def _shortcut(
    call: tuple[Any, ...],
    product: Product | None,
    arguments: tuple[Any, ...],
    named_tuple: type | None,
) -> object | None:
    """None unless the core got each tensor argument as it was, and no other: a view would have to
    be made again, and a tensor that served as a number may hold another one next time."""
    name, inputs, parameters, dim, code, mask, divisor, host_divisor, dtype = call
    others = [mask, divisor]
    if product:
        if inputs[0] is not product.logits:
            return None
        inputs, others = (product.input, *inputs[1:]), [*others, product.weight, product.bias]
    given = [id(value) for value in arguments if isinstance(value, Tensor)]
    used = [id(tensor) for tensor in (*inputs, *others) if tensor is not None]
    if len(set(given)) != len(given) or sorted(given) != sorted(used):
        return None

    def place(tensor: Tensor | None) -> Any:
        return None if tensor is None else given.index(id(tensor))

    head = (place(product.weight), place(product.bias), product.dtype) if product else None
    reduction = (code, place(mask), place(divisor), host_divisor, dtype)
    places = [place(tensor) for tensor in inputs]
    return core.make_shortcut(name, places, parameters, dim, *reduction, head, named_tuple)


def call_and_remember(
    shortcuts: dict[bytes, object],
    key: bytes,
    function: Callable[..., Any],
    arguments: tuple[Any, ...],
    keywords: dict[str, Any],
) -> Any:
    outer, events = _witness.events, list[Any]()
    _witness.events = events
    try:
        result = function(*arguments, **keywords)
    finally:
        _witness.events = outer
    named_tuple = type(result) if isinstance(result, tuple) else None
    returned = [id(item) for item in (result if named_tuple else (result,))]
    product = events.pop(0) if events and isinstance(events[0], Product) else None
    if len(events) == 1 and events[0] is not None and [id(x) for x in events[0][0]] == returned:
        shortcut = _shortcut(events[0][1], product, (*arguments, *keywords.values()), named_tuple)
        if shortcut is not None:
            if len(shortcuts) >= _MOST_PER_FUNCTION:
                shortcuts.clear()
            shortcuts[key] = shortcut
    return result
