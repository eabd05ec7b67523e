"""Where a tensor comes from, in the graph that AOTAutograd is tracing."""

import inspect
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.fx import Node

# Besides the ops that torch tags as pointwise. Inductor's tracing decomposes some of them.
_FUSED = {
    *("_to_copy", "convert_element_type", "copy", "cat", "constant_pad_nd", "flip", "repeat"),
    *("_softmax", "_log_softmax", "native_layer_norm", "native_dropout", "glu"),
    *("embedding", "gather", "index", "_unsafe_index", "index_select"),
    *("full", "full_like", "ones", "ones_like", "zeros", "zeros_like"),
}
_CASTS = ("_to_copy", "convert_element_type")
_NEVER_RECOMPUTED = ("mm", "addmm", "bmm", "baddbmm", "convolution")
_RESHAPES = ("view", "_unsafe_view")


def _op_name(node: Node) -> str | None:
    op = node.target
    return op.overloadpacket.__name__ if isinstance(op, torch._ops.OpOverload) else None


def _first_argument(node: Node) -> Node:
    argument = node.args[0]
    assert isinstance(argument, Node)
    return argument


def node_of(tensor: Tensor) -> Node | None:
    """None unless the tensor is being traced."""
    from torch.fx.experimental import proxy_tensor  # loads SymPy

    mode = proxy_tensor.get_proxy_mode()
    if mode is None or not isinstance(tensor, FunctionalTensor):
        return None
    slot: Any = proxy_tensor.get_proxy_slot(tensor.from_functional(), mode.tracer, None)
    return None if slot is None else slot.proxy.node


def as_now(value: Any) -> Any:
    """The same node of the graph, whatever is later written to the tensor."""
    if not isinstance(value, FunctionalTensor):
        return value
    return FunctionalTensor.to_functional(value.from_functional())


def _is_view(node: Node) -> bool:
    is_part = node.target is operator.getitem
    return is_part or getattr(node.target, "is_view", False) or _op_name(node) in _RESHAPES


def is_fused(node: Node) -> bool:
    """Whether Inductor could compute it inside its consumer, and never store it."""
    while _is_view(node):
        node = _first_argument(node)
    name = _op_name(node)
    if name == "convolution":
        return node.args[2] is not None  # Inductor adds the bias apart
    return name in _FUSED or torch.Tag.pointwise in getattr(node.target, "tags", ())


def _written_inputs() -> list[bool] | None:
    """Which of its inputs the graph writes to. AOTAutograd has found that out before it traces,
    but keeps it on its stack alone."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_globals.get("__name__", "").startswith("torch._functorch._aot_autograd"):
            for value in frame.f_locals.values():
                if type(value).__name__ == "ViewAndMutationMeta":
                    return [each.mutates_data for each in value.input_info]
        frame = frame.f_back
    return None


def may_be_overwritten(nodes: Sequence[Node]) -> bool:
    """Whether one stems from an input that the graph writes to, such as a memory bank. Inductor
    would let backward read that input's new values, without an error."""
    written = _written_inputs()
    if written is None or not any(written):
        return written is None
    placeholders = nodes[0].graph.find_nodes(op="placeholder")
    inputs = [node for node in placeholders if not node.name.startswith("tangents")]
    if len(inputs) != len(written):
        return True
    sources, pending = set(nodes), list(nodes)
    while pending:
        node = pending.pop()
        if _op_name(node) not in _NEVER_RECOMPUTED:
            pending += set(node.all_input_nodes) - sources
            sources.update(node.all_input_nodes)
    return any(changes and node in sources for node, changes in zip(inputs, written, strict=True))


def _before_reshape(node: Node) -> Node:
    is_reshaped = _op_name(node) in _RESHAPES and node.meta["val"].is_contiguous()
    return _first_argument(node) if is_reshaped else node


def _lies_as_its_source(node: Node) -> bool:
    from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

    own, source = node.meta["val"], _first_argument(node).meta["val"]
    is_alike = statically_known_true(sym_eq(own.stride(), source.stride()))
    return is_alike and own.device == source.device


def _undone(tensor: Tensor, node: Node, inverse: Callable[[Tensor], Tensor]) -> Tensor:
    """Autograd sees the inverse, which Inductor joins with the op itself in backward. Forward gets
    the source's own node, or Inductor would copy it."""
    from torch.fx.experimental import proxy_tensor

    op = _before_reshape(node)
    source, is_reshaped = _first_argument(op), op is not node
    before: Any = inverse(tensor.view(source.meta["val"].shape) if is_reshaped else tensor)
    mode: Any = proxy_tensor.get_proxy_mode()
    slot: Any = proxy_tensor.get_proxy_slot(before.from_functional(), mode.tracer)
    slot.proxy = mode.tracer.proxy(source)
    result: Tensor = before.view(tensor.shape) if is_reshaped else before
    return result


def widened_from(node: Node) -> Node | None:
    """The half tensor of which this is a cast to float32, reshaped at most once."""
    node = _before_reshape(node)
    if _op_name(node) not in _CASTS:
        return None
    source = _first_argument(node)
    wide, narrow = node.meta["val"].dtype, source.meta["val"].dtype
    widens = narrow in (torch.float16, torch.bfloat16) and wide == torch.float32
    return source if widens and _lies_as_its_source(node) else None


def narrowed(tensor: Tensor, node: Node) -> Tensor:
    """Undoes that cast, if there is one."""
    source = widened_from(node)
    if source is None:
        return tensor
    dtype = source.meta["val"].dtype
    return _undone(tensor, node, lambda x: x.to(dtype))


def unscaled(tensor: Tensor, least: float, most: float) -> tuple[Tensor, float]:
    """Undoes a stored tensor's product with a number in that range, and returns the number too."""
    node = node_of(tensor)
    if node is None:
        return tensor, 1.0
    op = _before_reshape(node)
    if _op_name(op) not in ("mul", "div") or op.kwargs:
        return tensor, 1.0
    source, number = op.args
    if not (isinstance(source, Node) and isinstance(number, int | float) and number > 0):
        return tensor, 1.0
    factor = number if _op_name(op) == "mul" else 1 / number
    is_stored = not is_fused(source) and source.meta["val"].dtype == tensor.dtype
    if not (is_stored and least <= factor <= most and _lies_as_its_source(op)):
        return tensor, 1.0
    return _undone(tensor, node, lambda x: x / factor), factor
