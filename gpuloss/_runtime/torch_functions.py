"""The functions of torch.nn.functional, as objects to patch and as code that no patch reaches."""

import functools
import inspect
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch.nn.functional

# The ops that those functions end in.
native: Any = torch._C._nn


@functools.cache
def find(name: str) -> FunctionType | None:
    """torch's own object, even under another library's wrapper. None if it is lost or absent."""
    found: Any = inspect.unwrap(getattr(torch.nn.functional, name, None))  # type: ignore[arg-type]
    is_torchs = getattr(found, "__globals__", None) is vars(torch.nn.functional)
    return found if is_torchs else None


@functools.cache
def unpatched(name: str) -> Callable[..., Any] | None:
    """A copy of it. Every public function takes one at import."""
    function = find(name)
    if function is None:
        replacement: Callable[..., Any] | None = getattr(torch.nn.functional, name, None)
        return replacement
    copy = FunctionType(function.__code__, function.__globals__, name, function.__defaults__)
    for attribute in (*functools.WRAPPER_ASSIGNMENTS, "__kwdefaults__"):
        setattr(copy, attribute, getattr(function, attribute))
    return copy
