"""Objects that take the place of a call's tensors and numbers, and show only what a shortcut's key
holds. Code that asks for more raises, so it is never skipped."""

import operator
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

_SHOWN = {"__class__", "place", "requires_grad", "layout", "is_nested"}
_SHOWN |= {"shape", "ndim", "dim", "numel", "dtype", "is_floating_point", "is_complex"}
_SHOWN |= {"device", "is_cpu", "is_cuda", "is_meta"}
_COMPARISONS = {"<": operator.lt, "l": operator.le, "=": operator.eq}
_ARITHMETIC = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}


class NotInKeyError(Exception):
    """Not an AttributeError, which `hasattr` would swallow."""


class StandIn(Tensor):
    """A tensor without values or strides. It is a real one, since torch's C++ reads the memory of
    whatever `isinstance` takes for a tensor."""

    place: int  # among the call's tensors
    __torch_function__: Any = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, *_: Any, **__: Any) -> NoReturn:  # type: ignore[override,unused-ignore]
        raise NotInKeyError("its values")

    def __getattribute__(self, name: str) -> Any:
        if name not in _SHOWN:
            raise NotInKeyError(name)
        return super().__getattribute__(name)


def stand_in(
    place: int, shape: torch.Size, dtype: torch.dtype, device: torch.device, trained: bool
) -> StandIn:
    tensor = Tensor._make_wrapper_subclass(
        StandIn, shape, dtype=dtype, device=device, requires_grad=trained
    )
    tensor.place = place
    return tensor


class Numbers:
    """What was done with a call's numbers, as csrc/torch/shortcuts.cpp repeats it."""

    def __init__(self) -> None:
        self.given: list[Number] = []
        self.constants: list[Number] = []
        self.results: list[Number] = []
        self.operations: list[tuple[str, Number, Number, bool]] = []

    def add(self, value: float, to: list["Number"]) -> "Number":
        to.append(Number(self, value))
        return to[-1]

    def of(self, value: Any) -> "Number":
        if type(value) is Number:
            return value
        if type(value) not in (int, float):
            raise NotInKeyError(f"a number's use with {type(value).__name__}")
        return self.add(value, self.constants)

    def place(self, number: "Number") -> int:
        """Once all are known."""
        return [id(each) for each in self.given + self.constants + self.results].index(id(number))


def _operator(kind: str, swapped: bool = False) -> Callable[["Number", Any], Any]:
    def apply(self: "Number", other: Any) -> Any:
        numbers = self.numbers
        first, second = (numbers.of(other), self) if swapped else (self, numbers.of(other))
        result = (_COMPARISONS | _ARITHMETIC)[kind](first.value, second.value)
        if kind == "/":
            bool(second)  # Python refuses to divide by 0
        numbers.operations.append((kind, first, second, bool(result)))
        return result if kind in _COMPARISONS else numbers.add(result, numbers.results)

    return apply


class Number:
    """A number that notes each use. A shortcut then serves all that pass the same comparisons, and
    reading its value narrows that to this one."""

    def __init__(self, numbers: Numbers, value: float) -> None:
        self.numbers, self.value = numbers, value

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return type(self.value)

    __add__, __radd__ = _operator("+"), _operator("+", swapped=True)
    __sub__, __rsub__ = _operator("-"), _operator("-", swapped=True)
    __mul__, __rmul__ = _operator("*"), _operator("*", swapped=True)
    __truediv__, __rtruediv__ = _operator("/"), _operator("/", swapped=True)
    __lt__, __gt__ = _operator("<"), _operator("<", swapped=True)
    __le__, __ge__ = _operator("l"), _operator("l", swapped=True)
    __eq__ = _operator("=")

    def __bool__(self) -> bool:
        return self != 0

    def _read(self) -> Any:
        if self != self.value:
            raise NotInKeyError("NaN")
        return self.value

    def __float__(self) -> float:
        return float(self._read())

    def __index__(self) -> int:
        return operator.index(self._read())
