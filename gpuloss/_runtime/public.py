"""The entry to every public function: shortcuts, overrides, torch.fx and TorchScript."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch.compiler import is_dynamo_compiling
from torch.overrides import handle_torch_function, has_torch_function

from gpuloss._runtime import torch_functions
from gpuloss._runtime.backend import state
from gpuloss._runtime.extension import core
from gpuloss._runtime.keywords import spelled_out
from gpuloss._runtime.shortcuts import Shortcuts, call_and_remember

_Function = TypeVar("_Function", bound=Callable[..., Any])

# What gpuloss adds to torch's functions, and the value at which each changes nothing.
OWN_KEYWORDS: dict[str, Any] = {
    "mask": None,
    "divisor": None,
    "out_dtype": None,
    "expect_grad": None,
    "exact": False,
    "from_logits": False,
    "softcap": None,
    "logit_scale": 1.0,
    "z_loss": 0.0,
    "inplace": False,
    "skip_ignored": False,
    "return_stats": False,
    "vocab_group": None,
    "vocab_start": None,
}
_INHERITED = (
    None,
    cast(Any, torch.Tensor.__torch_function__).__func__,
    torch._C._disabled_torch_function_impl,
)


class Unwrapping:
    """A stand-in for a tensor, whose __torch_function__ calls any function with the real one."""


def is_unused(keyword: str, value: Any) -> bool:
    plain = value is None or isinstance(value, int | float)
    return plain and keyword in OWN_KEYWORDS and value == OWN_KEYWORDS[keyword]


def keywords_for_torch(
    name: str, arguments: tuple[Any, ...], keywords: dict[str, Any]
) -> dict[str, Any] | None:
    """Those of the same call of torch's function, if that would bring it whole to an override."""
    given = {k: v for k, v in keywords.items() if not is_unused(k, v)}
    weighs_l1 = name == "l1_loss" and (len(arguments) > 5 or keywords.get("weight") is not None)
    return None if weighs_l1 or any(keyword in given for keyword in OWN_KEYWORDS) else given


def _overrides(value: Any) -> bool:
    handler = getattr(type(value), "__torch_function__", None)
    return getattr(handler, "__func__", handler) not in _INHERITED and has_torch_function((value,))


def public(function: _Function) -> _Function:
    function = spelled_out(function)
    theirs = torch_functions.unpatched(function.__name__)
    shortcuts: Shortcuts = {}
    try_shortcut = core.try_shortcut

    def redirect(arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        others = [value for value in (*arguments, *keywords.values()) if _overrides(value)]
        if any(isinstance(value, torch.fx.Proxy | Unwrapping) for value in others):
            given = {k: v for k, v in keywords.items() if not is_unused(k, v)}
            return handle_torch_function(wrapper, others, *arguments, **given)
        if others and theirs and state.mode != "native":
            # A type with its own __torch_function__ knows torch's functions, and not these.
            plain = keywords_for_torch(function.__name__, arguments, keywords)
            if plain is not None:
                return theirs(*arguments, **plain)
        return function(*arguments, **keywords)

    @functools.wraps(function)
    def wrapper(*arguments: Any, **keywords: Any) -> Any:
        if is_dynamo_compiling():
            return function(*arguments, **keywords)
        found = try_shortcut(shortcuts, arguments, keywords, state.mode)
        if found is None:
            return redirect(arguments, keywords)
        if isinstance(found, bytes):
            return call_and_remember(shortcuts, found, function, arguments, keywords)
        return found

    # torch.compile limits recompilations per code object, which all wrappers would share.
    entry: Any = wrapper
    entry.__code__ = entry.__code__.replace(co_name=function.__name__)
    # Pickles name a function by its public path.
    entry.__module__ = "gpuloss.functional"
    if theirs:
        entry.__prepare_scriptable__ = lambda: theirs
    return cast(_Function, wrapper)
