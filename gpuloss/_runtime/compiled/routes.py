"""The op gpuloss::compiled_loss, which AOTAutograd replaces by one of three routes.

The core is a wall to Inductor, and in a graph a step's scaling is always a pass of its own unless
it joins the producer's backward. With R bytes of inputs and W of gradients, a route moves:

    route        inputs in memory   behind a producer of one input of size W
    step         R + 3 W            R + 6 W
    two passes   2 R + W            2 R + 6 W
    formula      2 R + W            2 R + W
"""

import enum
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.fx import Node

from gpuloss._runtime import fallback
from gpuloss._runtime.compiled import producers, sums
from gpuloss._runtime.compiled.traced import SOFTMAXES, Formula, formula_for
from gpuloss._runtime.loss import BY_NAME, NONE, POINTWISE, Loss

_ops = torch.ops.gpuloss
# Two passes repeat some arithmetic, so they must save more than a few bytes.
_READS_PER_WRITE = 1.75
_LONG_ROW = 1024


class Route(enum.Enum):
    STEP = "step"  # gpuloss::loss, as in eager mode
    TWO_PASSES = "two passes"  # the core's backward kernel reads the inputs again
    FORMULA = "formula"  # torch ops, which Inductor fuses with their neighbours


def _is_trained(tensor: Tensor) -> bool:
    return torch.is_grad_enabled() and tensor.requires_grad


def _is_fused_past_casts(node: Node) -> bool:
    return producers.is_fused(producers.widened_from(node) or node)


def _stored_dtype(tensor: Tensor, node: Node) -> torch.dtype:
    source = producers.widened_from(node)
    return tensor.dtype if source is None else source.meta["val"].dtype


def _is_slow_softmax(logits: Tensor, node: Node, dim: int) -> bool:
    """Whether the core is ahead even behind a producer: with classes along an outer axis, or on
    long rows of halves that Inductor would load one at a time."""
    width = sums.expected(logits.shape[dim])
    is_odd = _stored_dtype(logits, node).itemsize == 2 and width > _LONG_ROW and width % 8 != 0
    return dim != -1 or is_odd


def choose(
    loss: Loss,
    inputs: Sequence[Tensor],
    nodes: Sequence[Node],
    dim: int,
    reduction: int,
    has_formula: bool,
) -> Route:
    counts = [sums.expected(x.numel()) for x in inputs]
    if not all(counts):
        return Route.STEP
    large = [index for index, count in enumerate(counts) if 2 * count > max(counts)]
    fused = {index for index in large if _is_fused_past_casts(nodes[index])}
    feeds_a_consumer = loss.engine == POINTWISE and reduction == NONE
    is_slow = loss.name in SOFTMAXES and _is_slow_softmax(inputs[0], nodes[0], dim)
    if has_formula and (fused or feeds_a_consumer) and not is_slow:
        return Route.FORMULA
    read = written = 0
    for index in large:
        dtype = _stored_dtype(inputs[index], nodes[index])
        read += counts[index] * dtype.itemsize
        if _is_trained(inputs[index]) and index not in fused:
            # A step's float16 gradient may wait in float32.
            written += counts[index] * (4 if dtype == torch.float16 else dtype.itemsize)
    return Route.TWO_PASSES if read < _READS_PER_WRITE * written else Route.STEP


class _TwoPasses(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, name: str, rest: tuple[Any, ...], *inputs: Tensor) -> Any:
        wanted = sum(needed << index for index, needed in enumerate(context.needs_input_grad[2:]))
        call = (name, [*map(producers.as_now, inputs)], *map(producers.as_now, rest))
        loss, *saved = _ops.loss_forward(*call, wanted)
        context.backward_pass = partial(
            _ops.loss_backward, *call, saved=saved[0] if saved else None, wanted=wanted
        )
        return loss

    @staticmethod
    def backward(context: Any, upstream: Tensor) -> Any:
        found = iter(context.backward_pass(upstream))
        return tuple(next(found) if needed else None for needed in context.needs_input_grad)


class _Terms(torch.autograd.Function):
    """A formula as a reference. It lives only while tracing, so it may hold on to tensors."""

    @staticmethod
    def forward(context: Any, formula: Formula, engine: int, *arguments: Any) -> Any:
        found = formula(*arguments)
        context.gradients = found.gradients
        context.upstream_dtype = arguments[0].dtype if engine == POINTWISE else torch.float64
        if found.counts is None:
            return found.terms.double()
        context.mark_non_differentiable(found.counts)
        return found.terms.double(), found.counts

    @staticmethod
    def backward(context: Any, upstream: Tensor, *_of_counts: Tensor) -> Any:
        found = dict(enumerate(context.gradients(upstream.to(context.upstream_dtype)), 2))
        return tuple(
            found.get(index) if needed else None
            for index, needed in enumerate(context.needs_input_grad)
        )


def _frozen(value: Any) -> Any:
    """The graph may go on to change a tensor in place. Inductor drops the copy."""
    return value.clone() if isinstance(value, Tensor) else value


def by_formula(formula: Formula, name: str, inputs: Sequence[Tensor], *rest: Any) -> Tensor:
    """Dtypes, weights, masks and means are those of the references."""
    loss = BY_NAME[name]
    loss = replace(loss, reference=partial(_Terms.apply, formula, loss.engine))
    arguments: list[Any] = [[*map(_frozen, inputs)], *map(_frozen, rest), sums.add_up]
    return fallback.evaluate_by(loss, *arguments)


def _step_with_the_scale(
    loss: Loss, inputs: Sequence[Tensor], parameters: Sequence[float], *rest: Any
) -> Any:
    """The core scales logits as it reads them, which saves a pass for `logits / temperature`."""
    index = [each.name for each in loss.parameters].index("scale")
    own, numbers = loss.parameters[index], list(parameters)
    logits, factor = producers.unscaled(
        inputs[0], own.least / numbers[index], own.most / numbers[index]
    )
    numbers[index] *= factor
    return _ops.loss(loss.name, [logits, *inputs[1:]], numbers, *rest)


def _compiled_loss(name: str, inputs: Sequence[Tensor], *rest: Any) -> Any:
    parameters, dim, reduction = rest[:3]
    tensors = [*inputs, *(x for x in rest if isinstance(x, Tensor))]
    nodes = [node for x in tensors if (node := producers.node_of(x)) is not None]
    is_plain = forward_ad._current_level < 0 and len({x.device for x in inputs}) == 1
    if len(nodes) < len(tensors) or not is_plain:
        return _ops.loss(name, inputs, *rest)
    if any(map(_is_trained, inputs)) and producers.may_be_overwritten(nodes):
        return _ops.loss(name, inputs, *rest)  # only a step never reads its inputs again
    loss, formula = BY_NAME[name], formula_for(name, parameters)
    route = choose(loss, inputs, nodes, dim, reduction, formula is not None)
    if formula is not None and route is Route.FORMULA:
        result = by_formula(formula, name, inputs, *rest)
        if reduction != NONE:
            return result
        # The graph so far was traced with the core's strides. This call is dead code.
        like = _ops.loss(name, [x.detach() for x in inputs], *rest)
        return result.new_empty_strided(like.shape, like.stride()).copy_(result)
    if reduction != NONE or loss.engine != POINTWISE:
        inputs = [producers.narrowed(x, node) for x, node in zip(inputs, nodes, strict=False)]
    if route is Route.STEP and name in SOFTMAXES:
        return _step_with_the_scale(loss, inputs, *rest)
    if route is Route.STEP:
        return _ops.loss(name, inputs, *rest)
    return _TwoPasses.apply(name, rest, *inputs)


_library = torch.library.Library("gpuloss", "FRAGMENT")
_library.define(
    str(_ops.loss.default._schema).replace("gpuloss::loss", "compiled_loss"),
    tags=(torch.Tag.pt2_compliant_tag,),
)
_library.impl("compiled_loss", _compiled_loss, "CompositeImplicitAutograd")
_library.impl("compiled_loss", fallback.evaluate, "FuncTorchDynamicLayerFrontMode")
