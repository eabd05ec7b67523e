"""What a patched model's forward gets in place of its logits."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from gpuloss._runtime.backend import UnsupportedError


class _UnsupportedAttributeError(UnsupportedError, AttributeError):
    """`hasattr` must still work."""


def _refuse(use: str, error: type[Exception] = UnsupportedError) -> NoReturn:
    raise error(
        f"patch_model cannot fuse this model's head: its forward applies {use} to the logits. "
        "Unpatch it, and call patch_loss instead."
    )


class PendingLogits:
    """Stands for scale * head(hidden), or with a softcap for softcap * tanh of that.

    It follows the model's own scaling and capping, and refuses all else. So the loss never rests on
    a guess at what the model would have done.
    """

    def __init__(self, hidden: Tensor, scale: float = 1.0, softcap: float | None = None) -> None:
        self.hidden, self.scale, self.softcap = hidden, scale, softcap

    def __mul__(self, factor: Any) -> "PendingLogits":
        if not isinstance(factor, int | float) or not factor > 0:
            _refuse(f"a factor of {factor!r}")
        if self.softcap is None:
            return PendingLogits(self.hidden, self.scale * factor)
        return PendingLogits(self.hidden, self.scale, self.softcap * factor)

    __rmul__ = __mul__

    def __truediv__(self, divisor: Any) -> "PendingLogits":
        if not isinstance(divisor, int | float) or not divisor > 0:
            _refuse(f"a divisor of {divisor!r}")
        return self * (1 / divisor)

    def tanh(self) -> "PendingLogits":
        if self.softcap is not None:
            _refuse("a second tanh")
        return PendingLogits(self.hidden, self.scale, 1.0)

    def logit_scale(self) -> float:
        """As linear_cross_entropy takes it, which divides by the softcap itself."""
        return self.scale if self.softcap is None else self.scale * self.softcap

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], _types: Any, args: Any = (), kwargs: Any = None
    ) -> "PendingLogits":
        if function is not torch.tanh or kwargs:
            _refuse(function.__name__)
        result: PendingLogits = args[0].tanh()
        return result

    def __getitem__(self, _index: Any) -> NoReturn:
        _refuse("an index")

    def __getattr__(self, name: str) -> NoReturn:
        _refuse(name, _UnsupportedAttributeError)

    def float(self) -> "PendingLogits":
        return self
