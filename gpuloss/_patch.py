"""Makes the losses of torch.nn.functional run gpuloss's.

It exchanges their code and keeps the objects, since pickles and the tables of __torch_function__
know a function by its identity.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any

from torch.overrides import has_torch_function

from gpuloss import _checkpoints, _torch_functions, functional
from gpuloss._public import keywords_for_torch


class _Thread(threading.local):
    def __init__(self) -> None:
        self.replayed: set[Patch] | None = None  # while it recomputes a checkpoint


_lock = threading.Lock()
_thread = _Thread()
_everywhere: set["Patch"] = set()
_replays: dict[object, set["Patch"]] = {}


def _in_force() -> set["Patch"]:
    return _everywhere if _thread.replayed is None else _thread.replayed


def _trampoline(*arguments: Any, _gpuloss_entry: Callable[..., Any], **keywords: Any) -> Any:
    """It runs with torch's globals."""
    return _gpuloss_entry(*arguments, **keywords)


class _Uncopied(dict[str, Any]):
    """Attributes that functools.wraps does not hand on: compilers would skip such a wrapper."""

    def __iter__(self) -> Iterator[str]:
        return iter(())

    def keys(self) -> Any:
        return ()


class _Exchange:
    """One of torch's functions, with both of its contents."""

    def __init__(self, name: str, function: FunctionType) -> None:
        ours: Callable[..., Any] = getattr(functional, name)
        theirs: Any = _torch_functions.unpatched(name)

        def entry(*arguments: Any, **keywords: Any) -> Any:
            if not _in_force():
                return theirs(*arguments, **keywords)
            if has_torch_function((*arguments, *keywords.values())):
                # torch's code shows the call to the override, which comes back here if it wants.
                plain = keywords_for_torch(name, arguments, keywords)
                if plain is not None:
                    return theirs(*arguments, **plain)
            return ours(*arguments, **keywords)

        self.function, self.attributes = function, vars(function)
        self.code, self.defaults = function.__code__, function.__kwdefaults__
        # torch.compile limits recompilations per code object.
        self.patched_code = _trampoline.__code__.replace(co_name=name)
        self.patched_defaults = {**(self.defaults or {}), "_gpuloss_entry": entry}
        self.patched_attributes = _Uncopied(
            self.attributes,
            __wrapped__=theirs,
            __prepare_scriptable__=lambda: theirs,
            _torchdynamo_inline=ours,
        )

    # In these orders, another thread can call the function at any moment.

    def apply(self) -> None:
        self.function.__kwdefaults__ = self.patched_defaults
        self.function.__code__ = self.patched_code
        self.function.__dict__ = self.patched_attributes

    def undo(self) -> None:
        self.function.__dict__ = self.attributes
        self.function.__code__ = self.code
        self.function.__kwdefaults__ = self.defaults


_EXCHANGES = [
    _Exchange(name, function)
    for name in functional.__all__
    if name != "ctc_loss" and (function := _torch_functions.find(name))
]


@contextlib.contextmanager
def _changing_patches() -> Iterator[None]:
    def needed() -> bool:
        return bool(_everywhere) or any(_replays.values())

    with _lock:
        before = needed()
        yield
        if needed() != before:
            for exchange in _EXCHANGES:
                exchange.undo() if before else exchange.apply()


@contextlib.contextmanager
def _replay(patches: frozenset["Patch"]) -> Iterator[None]:
    """For the calling thread alone."""
    outer, key = _thread.replayed, object()
    with _changing_patches():
        _thread.replayed = _replays[key] = set(patches)
    try:
        yield
    finally:
        with _changing_patches():
            _thread.replayed = outer
            del _replays[key]


_SETTING = _checkpoints.Setting(lambda: frozenset(_in_force()), _replay, frozenset())


class Patch:
    """One call of `patch`. As a context manager it undoes itself on exit."""

    def undo(self) -> None:
        """Restores torch's functions, unless another call of `patch` is still in force."""
        with _changing_patches():
            _in_force().discard(self)

    def __enter__(self) -> "Patch":
        return self

    def __exit__(self, *_exception: object) -> None:
        self.undo()


def patch() -> Patch:
    """Makes the losses of torch.nn and torch.nn.functional use gpuloss, in every thread.

    That includes modules that exist already, and functions that were imported by name. Use it as a
    context manager, or end it with the result's `undo` or with `unpatch`.
    """
    _checkpoints.carry(_SETTING)
    handle = Patch()
    with _changing_patches():
        _in_force().add(handle)
    return handle


def unpatch() -> None:
    """Undoes every call of `patch`."""
    with _changing_patches():
        _in_force().clear()
