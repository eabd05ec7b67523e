"""The keywords that all losses share. A function takes them as `**keywords: Unpack[Keywords]`,
which type checkers understand, and `spelled_out` shows them to everything else."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypedDict, TypeVar, cast, get_args, get_type_hints

import torch
from torch import Tensor
from typing_extensions import Unpack

__all__ = [
    "CombinedKeywords",
    "CombinedStep",
    "Keywords",
    "PairKeywords",
    "PairStep",
    "RatioKeywords",
    "RatioSettings",
    "Settings",
    "Step",
    "SumKeywords",
    "Unpack",
    "spelled_out",
]

_Function = TypeVar("_Function", bound=Callable[..., Any])


# And None for the others.
_DEFAULTS = {
    "reduction": "mean",
    "activation": "softmax",
    "batch": False,
    "include_background": True,
    "ignore_index": -100,
    "intersection": "min",
    "squared": False,
    "smooth": 1e-5,
    "absent": "keep",
}


class PairStep(TypedDict, total=False):
    """What the forward of a class on pairs takes."""

    mask: Tensor | None
    divisor: Tensor | float | None


class PairKeywords(PairStep, total=False):
    out_dtype: torch.dtype | None


class Step(PairStep, total=False):
    """What the forward of any other class takes."""

    expect_grad: Tensor | float | None


class Keywords(PairKeywords, Step, total=False):
    pass


class Settings(TypedDict, total=False):
    """What the constructor of a loss that torch lacks takes."""

    reduction: str
    out_dtype: torch.dtype | None


class _SumSettings(TypedDict, total=False):
    activation: str
    batch: bool
    batch_group: "torch.distributed.ProcessGroup | None"
    include_background: bool
    ignore_index: int
    intersection: str
    squared: bool


class SumKeywords(_SumSettings, total=False):
    """These and the next are for the overlap losses."""

    mask: Tensor | None


class RatioSettings(_SumSettings, Settings, total=False):
    smooth: float | tuple[float, float]
    absent: str
    weight: Tensor | None


class RatioKeywords(RatioSettings, Step, total=False):
    pass


class CombinedStep(TypedDict, total=False):
    """A sum of two means takes no divisor."""

    mask: Tensor | None
    expect_grad: Tensor | float | None


class CombinedKeywords(RatioSettings, CombinedStep, total=False):
    pass


def spelled_out(function: _Function) -> _Function:
    """Gives each of those keywords a parameter of its own, with its default. It is real code,
    as a dataclass's __init__ is, since torch.fx reads that and not a __signature__."""
    signature = inspect.signature(function)
    *own, last = signature.parameters.values()
    if last.kind is not last.VAR_KEYWORD or not get_args(last.annotation):
        return function
    shared = get_type_hints(get_args(last.annotation)[0])
    positional = [each.name for each in own if each.kind is not each.KEYWORD_ONLY]
    named = [*(each.name for each in own if each.kind is each.KEYWORD_ONLY), *shared]
    passed = ", ".join([*positional, *(f"{name}={name}" for name in named)])
    listed = ", ".join([*positional, "*", *named])
    # A closure, since torch.compile would look for a global in the function's module.
    source = f"lambda _inner: lambda {listed}: _inner({passed})"
    spelled = eval(source, {"__name__": function.__module__})(function)
    spelled.__code__ = spelled.__code__.replace(co_name=function.__name__)
    for attribute in functools.WRAPPER_ASSIGNMENTS:
        setattr(spelled, attribute, getattr(function, attribute))
    spelled.__defaults__ = function.__defaults__
    spelled.__kwdefaults__ = (function.__kwdefaults__ or {}) | {
        name: _DEFAULTS.get(name) for name in shared
    }
    spelled.__annotations__ = {
        name: hint
        for name, hint in (function.__annotations__ | shared).items()
        if name != last.name
    }
    return cast(_Function, spelled)
