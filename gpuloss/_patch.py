"""Puts gpuloss's functions into torch.nn.functional, where torch's classes look them up."""

import threading
from typing import Any

import torch.nn.functional

from gpuloss import functional

_NAMES = [
    name for name in functional.__all__ if hasattr(torch.nn.functional, name) and name != "ctc_loss"
]

_lock = threading.Lock()
_active: set["Patch"] = set()
_replaced: dict[str, Any] = {}


def _restore() -> None:
    for name, previous in _replaced.items():
        # Whoever has replaced it since then keeps their function.
        if getattr(torch.nn.functional, name) is getattr(functional, name):
            setattr(torch.nn.functional, name, previous)
    _replaced.clear()


class Patch:
    """One call of `patch`. As a context manager it undoes itself on exit."""

    def undo(self) -> None:
        """Restores torch's functions, unless another call of `patch` is still in force."""
        with _lock:
            _active.discard(self)
            if not _active:
                _restore()

    def __enter__(self) -> "Patch":
        return self

    def __exit__(self, *_exception: object) -> None:
        self.undo()


def patch() -> Patch:
    """Makes the losses of torch.nn and torch.nn.functional use gpuloss, in every thread.

    That includes modules that exist already, but not a function that was imported by name before.
    Use it as a context manager, or end it with the result's `undo` or with `unpatch`.
    """
    handle = Patch()
    with _lock:
        for name in _NAMES:
            ours, current = getattr(functional, name), getattr(torch.nn.functional, name)
            if current is not ours:
                _replaced[name] = current
                setattr(torch.nn.functional, name, ours)
        _active.add(handle)
    return handle


def unpatch() -> None:
    """Undoes every call of `patch`."""
    with _lock:
        _active.clear()
        _restore()
