"""What a model may do to its logits before the loss, and still have them fused.

Each rule takes the arguments of the tensor's method that it is named for. It returns the form of
the result, or None if that needs real logits.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor


@dataclass
class Form:
    """scale * (head(hidden) + bias)[..., :classes], or with a softcap, softcap * tanh of that.

    torch.compile could not carry a named tuple over a graph break.
    """

    # The logits with one class: it has their tokens, dtype and device.
    outline: Tensor
    classes: int
    # These choose and arrange the tokens, whatever the width of the last axis.
    moves: tuple[Callable[[Tensor], Tensor], ...] = ()
    bias: Tensor | None = None
    scale: float = 1.0
    softcap: float | None = None

    def shape(self) -> torch.Size:
        return torch.Size([*self.outline.shape[:-1], self.classes])

    def moved(self, move: Callable[[Tensor], Tensor]) -> "Form":
        return replace(self, outline=move(self.outline), moves=(*self.moves, move))


def _is_positive(number: Any) -> bool:
    return isinstance(number, int | float) and 0 < number < float("inf")


def _multiply(form: Form, factor: Any) -> Form | None:
    if not _is_positive(factor):
        return None
    if form.softcap is None:
        return replace(form, scale=form.scale * factor)
    return replace(form, softcap=form.softcap * factor)


def _divide(form: Form, divisor: Any) -> Form | None:
    return _multiply(form, 1 / divisor) if _is_positive(divisor) else None


def _tanh(form: Form) -> Form | None:
    return replace(form, softcap=1.0) if form.softcap is None else None


def _add(form: Form, bias: Any) -> Form | None:
    if form.softcap is not None or type(bias) not in (Tensor, torch.nn.Parameter):
        return None
    if not (
        0 < bias.dim() <= form.outline.dim() and bias.numel() == bias.shape[-1] == form.classes
    ):
        return None
    own = bias.flatten() / form.scale
    return replace(
        form,
        outline=form.outline.to(torch.promote_types(form.outline.dtype, bias.dtype)),
        bias=own if form.bias is None else form.bias[: form.classes] + own,
    )


def _conversion(name: str) -> Callable[..., Form | None]:
    def convert(form: Form, *arguments: Any, **keywords: Any) -> Form | None:
        outline = getattr(form.outline, name)(*arguments, **keywords)
        is_alike = outline.is_floating_point() and outline.device == form.outline.device
        return replace(form, outline=outline) if is_alike else None

    return convert


def _reshape(form: Form, *sizes: Any, **_keywords: Any) -> Form | None:
    shape = sizes[0] if len(sizes) == 1 else sizes
    if not isinstance(shape, tuple | list) or not shape:
        return None
    tokens = tuple(shape[:-1])
    if shape[-1] != form.classes and (
        shape[-1] != -1 or torch.Size(tokens).numel() != form.outline.numel()
    ):
        return None
    return form.moved(lambda x: x.reshape((*tokens, x.shape[-1])))


def _flatten(form: Form, start_dim: int = 0, end_dim: int = -1) -> Form | None:
    if end_dim in (-1, form.outline.dim() - 1):
        return None
    return form.moved(lambda x: x.flatten(start_dim, end_dim))


def _axes_taken(item: Any) -> int:
    if isinstance(item, Tensor) and item.dtype in (torch.bool, torch.uint8):
        return item.dim()
    return 0 if item is None or item is Ellipsis else 1


def _index(form: Form, index: Any) -> Form | None:
    items = index if isinstance(index, tuple) else (index,)
    if not items or any(isinstance(item, bool | list | tuple) for item in items):
        return None
    named = sum([_axes_taken(item) for item in items])
    if named < form.outline.dim() and not any(item is Ellipsis for item in items[:-1]):
        return form.moved(lambda x: x[items])
    last = items[-1]
    if not isinstance(last, slice) or last.start not in (None, 0) or last.step not in (None, 1):
        return None
    classes = len(range(form.classes)[last])
    of_tokens = (*items[:-1], slice(None))
    return replace(form, classes=classes).moved(lambda x: x[of_tokens]) if classes else None


RULES: dict[str, Callable[..., Form | None]] = {
    "__add__": _add,
    "__getitem__": _index,
    "__mul__": _multiply,
    "__rmul__": _multiply,
    "__truediv__": _divide,
    "flatten": _flatten,
    "reshape": _reshape,
    "tanh": _tanh,
    "view": _reshape,
    **{name: _conversion(name) for name in ("contiguous", "float", "to", "type_as")},
}
