"""A loss with heads as the op takes it, and its value from whole logits."""

from typing import NamedTuple

import torch
from torch import Tensor

from gpuloss._runtime import dispatch, dtypes
from gpuloss._runtime.formulas import reject, squashed
from gpuloss._runtime.keywords import Keywords
from gpuloss._runtime.loss import BY_NAME, NONE

BAD_ID = "a class index in ids is out of bounds"  # as the core says it


class Head(NamedTuple):
    input: Tensor
    weight: Tensor
    bias: Tensor | None

    def is_trained(self) -> bool:
        input, weight, bias = self
        needs = (
            input.requires_grad or weight.requires_grad or (bias is not None and bias.requires_grad)
        )
        return needs and torch.is_grad_enabled()

    def dtype(self, autocast: torch.dtype | None) -> torch.dtype:
        """Of the products."""
        widest = dtypes.widest(*[tensor for tensor in self if tensor is not None])
        return widest if autocast is None or widest == torch.float64 else autocast


class Call(NamedTuple):
    name: str
    # The loss's inputs, with a head's input in place of its logits. Then each head's weight, and
    # its bias if it is `biased`. Last, any ids, whose logits follow the loss's outputs.
    tensors: list[Tensor]
    biased: list[bool]
    # The loss's. A scale and a softcap for each head may follow.
    parameters: list[float]
    reduction: int
    mask: Tensor | None
    divisor: Tensor | None
    dtype: torch.dtype
    autocast: torch.dtype | None
    strip_rows: int

    def ids(self) -> Tensor | None:
        return None if self.tensors[-1].is_floating_point() else self.tensors[-1]

    def input_count(self) -> int:
        return len(self.tensors) - len(self.biased) - sum(self.biased) - (self.ids() is not None)

    def own_parameters(self) -> list[float]:
        return self.parameters[: len(BY_NAME[self.name].parameters)]

    def transform(self, head: int) -> tuple[float, float]:
        """That head's scale and softcap."""
        rest = self.parameters[len(BY_NAME[self.name].parameters) :]
        return (rest[2 * head], rest[2 * head + 1]) if rest else (1.0, 0.0)

    def places(self) -> list[list[int]]:
        """Where each head's input, weight and any bias are in `tensors`."""
        places, weight = [], self.input_count()
        for input, biased in enumerate(self.biased):
            places.append([input, weight, weight + 1] if biased else [input, weight])
            weight += 1 + biased
        return places

    def heads(self) -> list[Head]:
        groups = [[self.tensors[index] for index in head] for head in self.places()]
        return [Head(group[0], group[1], group[2] if len(group) > 2 else None) for group in groups]

    def others(self) -> list[Tensor]:
        """The loss's inputs after the logits: a target, then any class weight."""
        return self.tensors[len(self.biased) : self.input_count()]

    def wanted(self) -> int:
        """A bit for each tensor that needs a gradient."""
        recording = torch.is_grad_enabled()
        return sum([1 << i for i, x in enumerate(self.tensors) if recording and x.requires_grad])

    def kept(self) -> Tensor | None:
        """The rows that are neither masked nor ignored, or None if there can be no others."""
        label = BY_NAME[self.name].label_input
        kept = self.tensors[label].long() != int(self.parameters[0]) if label else None
        if self.mask is None:
            return kept
        return self.mask != 0 if kept is None else kept & (self.mask != 0)


def whole_logits(head: Head, autocast: torch.dtype | None, kept: Tensor | None) -> Tensor:
    """Of factors that are rounded to the products' dtype, but at least in float32."""
    input, weight, bias = head
    if kept is not None:  # a gradient of 0 would not cancel a NaN on the way to the weight's
        input = torch.where(kept.unsqueeze(-1), input, 0.0)
    dtype = head.dtype(autocast)
    wide = dtypes.arithmetic(dtype)
    factors = [x.to(dtype).to(wide) for x in (input, weight, bias) if x is not None]
    if autocast is None:
        return torch.nn.functional.linear(*factors)
    with torch.autocast(input.device.type, enabled=False):
        return torch.nn.functional.linear(*factors)


def transformed(logits: Tensor, scale: float, softcap: float) -> Tensor:
    values, unit = squashed(logits, scale, softcap)
    return values if unit == 1 else values * unit


def _picked(logits: Tensor, ids: Tensor, kept: Tensor | None) -> Tensor:
    if kept is not None:
        ids = torch.where(kept.unsqueeze(-1), ids, 0)
    reject((ids < 0) | (ids >= logits.shape[-1]), IndexError, BAD_ID)
    picked = logits.gather(-1, ids).T
    return picked if kept is None else torch.where(kept, picked, 0.0)


def evaluate_whole(call: Call, statistics: list[Tensor] | None = None) -> Tensor:
    """Holds all the logits, and so has every derivative. Appends each token's `statistics`."""
    heads, loss, ids = call.heads(), BY_NAME[call.name], call.ids()
    kept = call.kept() if any(head.is_trained() for head in heads) else None
    logits = [
        transformed(whole_logits(head, call.autocast, kept), *call.transform(index))
        for index, head in enumerate(heads)
    ]
    inputs, parameters = (*logits, *call.others()), tuple(call.own_parameters())
    if statistics is not None:
        of_tokens = (logits[0].detach(), inputs[1]), (parameters[0], *parameters[-2:])
        statistics.append(
            dispatch.run(BY_NAME["capped_token_stats"], *of_tokens, NONE, {"mask": call.mask})
        )
    usual = call.dtype == dispatch.result_dtype(loss, inputs, inputs[0])
    out_dtype = None if usual else call.dtype
    keywords: Keywords = {"mask": call.mask, "divisor": call.divisor, "out_dtype": out_dtype}
    result = dispatch.run(loss, inputs, parameters, call.reduction, keywords)
    if ids is None:
        return result
    return torch.cat([result, _picked(logits[0], ids, call.kept()).to(call.dtype)])
