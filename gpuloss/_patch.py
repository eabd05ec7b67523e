"""Makes the losses of torch.nn.functional run gpuloss's.

It exchanges their code and keeps the objects, since pickles and the tables of __torch_function__
know a function by its identity.
"""

import contextlib
import inspect
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from types import FunctionType
from typing import Any

from torch.overrides import has_torch_function

from gpuloss import functional
from gpuloss._runtime import checkpoints, torch_functions
from gpuloss._runtime.public import keywords_for_torch


class _Scope:
    """The patches in force, for all threads or for one that recomputes a checkpoint."""

    def __init__(self, patches: Iterable["Patch"] = ()) -> None:
        self.patches = set(patches)
        self.is_patched = bool(self.patches)  # compiled code depends on this, not on which they are


class _Thread(threading.local):
    def __init__(self) -> None:
        self.scope: _Scope = _everywhere


_lock = threading.Lock()
_everywhere = _Scope()
_scopes = {_everywhere}
_thread = _Thread()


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
        theirs: Any = torch_functions.unpatched(name)

        def entry(*arguments: Any, **keywords: Any) -> Any:
            if not _thread.scope.is_patched:
                return theirs(*arguments, **keywords)
            if has_torch_function((*arguments, *keywords.values())):
                # torch's code shows the call to the override, which comes back here if it wants.
                plain = keywords_for_torch(name, arguments, keywords)
                if plain is not None:
                    return theirs(*arguments, **plain)
            return ours(*arguments, **keywords)

        def traced(*arguments: Any, **keywords: Any) -> Any:
            return (ours if _thread.scope.is_patched else theirs)(*arguments, **keywords)

        # A compiler that starts under a patch takes what it finds one step behind torch's function
        # for an opaque op, and guards nothing in it. So `traced` stands two steps behind.
        def indexed(*arguments: Any, **keywords: Any) -> Any:
            return traced(*arguments, **keywords)

        vars(indexed)["_torchdynamo_inline"] = traced
        self.function, self.attributes = function, vars(function)
        self.code, self.defaults = function.__code__, function.__kwdefaults__
        # torch.compile limits recompilations per code object.
        self.patched_code = _trampoline.__code__.replace(co_name=name)
        self.patched_defaults = {**(self.defaults or {}), "_gpuloss_entry": entry}
        self.patched_attributes = _Uncopied(
            self.attributes,
            __wrapped__=theirs,
            __prepare_scriptable__=lambda: theirs,
            _torchdynamo_inline=indexed,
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
        # A compiler that started under the patch has `indexed` where torch's function belongs.
        if trace_rules := sys.modules.get("torch._dynamo.trace_rules"):
            rules = trace_rules.get_torch_obj_rule_map()
            if rule := rules.pop(self.patched_attributes["_torchdynamo_inline"], None):
                rules[self.function] = rule


_EXCHANGES = [
    _Exchange(name, function)
    for name, _ in inspect.getmembers(functional, inspect.isfunction)
    if (function := torch_functions.find(name))
]


@contextlib.contextmanager
def _changing_patches() -> Iterator[None]:
    with _lock:
        before = any(scope.is_patched for scope in _scopes)
        yield
        _thread.scope.is_patched = bool(_thread.scope.patches)
        if any(scope.is_patched for scope in _scopes) != before:
            for exchange in _EXCHANGES:
                exchange.undo() if before else exchange.apply()


@contextlib.contextmanager
def _replay(patches: frozenset["Patch"]) -> Iterator[None]:
    outer = _thread.scope
    with _changing_patches():
        _thread.scope = _Scope(patches)
        _scopes.add(_thread.scope)
    try:
        yield
    finally:
        with _changing_patches():
            _scopes.remove(_thread.scope)
            _thread.scope = outer


_SETTING = checkpoints.Setting(lambda: frozenset(_thread.scope.patches), _replay, frozenset())


class Patch:
    """One call of `patch`. As a context manager it undoes itself on exit."""

    def undo(self) -> None:
        """Restores torch's functions, unless another call of `patch` is still in force."""
        with _changing_patches():
            _thread.scope.patches.discard(self)

    def __enter__(self) -> "Patch":
        return self

    def __exit__(self, *_exception: object) -> None:
        self.undo()


def patch() -> Patch:
    """Makes the losses of torch.nn and torch.nn.functional use gpuloss, in every thread.

    That includes modules that exist already, and functions that were imported by name. Use it as a
    context manager, or end it with the result's `undo` or with `unpatch`.
    """
    checkpoints.carry(_SETTING)
    handle = Patch()
    with _changing_patches():
        _thread.scope.patches.add(handle)
    return handle


def unpatch() -> None:
    """Undoes every call of `patch`."""
    with _changing_patches():
        _thread.scope.patches.clear()
