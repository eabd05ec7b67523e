"""A loss with heads as the op takes it, and its value from whole logits."""

from typing import NamedTuple

import torch
from torch import Tensor

from gpuloss._runtime import dispatch, dtypes
from gpuloss._runtime.keywords import Keywords
from gpuloss._runtime.loss import BY_NAME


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
    # its bias if it is `biased`.
    tensors: list[Tensor]
    biased: list[bool]
    parameters: list[float]
    reduction: int
    mask: Tensor | None
    divisor: Tensor | None
    dtype: torch.dtype
    autocast: torch.dtype | None
    strip_rows: int

    def input_count(self) -> int:
        return len(self.tensors) - len(self.biased) - sum(self.biased)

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
    input, weight, bias = head
    if kept is not None:  # a gradient of 0 would not cancel a NaN on the way to the weight's
        input = torch.where(kept.unsqueeze(-1), input, 0.0)
    if autocast or weight.dtype != input.dtype or (bias is not None and bias.dtype != input.dtype):
        dtype = head.dtype(autocast)
        input, weight, bias = (
            input.to(dtype),
            weight.to(dtype),
            None if bias is None else bias.to(dtype),
        )
    return torch.nn.functional.linear(input, weight, bias)


def evaluate_whole(call: Call) -> Tensor:
    """Holds all the logits, and so has every derivative."""
    heads, loss = call.heads(), BY_NAME[call.name]
    kept = call.kept() if any(head.is_trained() for head in heads) else None
    inputs = (*[whole_logits(head, call.autocast, kept) for head in heads], *call.others())
    usual = call.dtype == dispatch.result_dtype(loss, inputs, inputs[0])
    out_dtype = None if usual else call.dtype
    keywords: Keywords = {"mask": call.mask, "divisor": call.divisor, "out_dtype": out_dtype}
    return dispatch.run(loss, inputs, tuple(call.parameters), call.reduction, keywords)
