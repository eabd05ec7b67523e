"""A model's head as one matrix product, through PEFT's wrappers and between its own hooks."""

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch._compile import _disable_dynamo

from gpuloss._runtime.heads.dispatch import autocast_dtype

_LORA = "peft.tuners.lora.layer.Linear"
_TRAINED_COPY = "peft.utils.other.ModulesToSaveWrapper"
_SHARDERS = ("torch.distributed.fsdp.", "deepspeed.")
# FSDP2 gathers a DTensor before the head runs. One of tensor parallelism comes with hooks.
_PLAIN_WEIGHTS = ("Parameter", "Tensor", "DTensor", "FakeTensor")
_FEATURES_MULTIPLE = 8  # which the kernel for Hopper needs


class Factors(NamedTuple):
    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    is_copy: bool = False  # nothing else can change or free the weight

    def dtype(self) -> torch.dtype:
        """Of the product."""
        wide = self.weight.dtype == torch.float64
        return self.weight.dtype if wide else autocast_dtype(self.weight) or self.weight.dtype


Use = Callable[[Factors], Tensor]


def _kind(value: Any) -> str:
    """FSDP2 derives a class of its own from a module's."""
    kind = next(x for x in type(value).__mro__ if not x.__name__.startswith("FSDP"))
    return f"{kind.__module__}.{kind.__name__}"


def _is_linear(module: Any) -> bool:
    return type(module).forward is nn.Linear.forward


def _name_of_forward(module: nn.Module) -> str:
    """A `device_map` wraps it, to move tensors between devices."""
    return "_old_forward" if "_hf_hook" in module.__dict__ else "forward"


def _active_copy(wrapper: Any) -> Any:
    names = wrapper.active_adapters
    if (
        wrapper.disable_adapters
        or not names
        or any(x not in wrapper.modules_to_save for x in names)
    ):
        return wrapper.original_module
    return wrapper.modules_to_save[names[0]]


def _active_loras(layer: Any) -> list[str]:
    if layer.disable_adapters or layer.merged:
        return []
    return [name for name in layer.active_adapters if name in layer.lora_A]


def _is_from(packages: str | tuple[str, ...], function: Any) -> bool:
    return str(getattr(getattr(function, "func", function), "__module__", "")).startswith(packages)


def hooks_on_output(module: nn.Module, harmless: tuple[str, ...] = _SHARDERS) -> list[Any]:
    """Without those that only gather weights, move tensors or count."""
    own = [
        *module._forward_hooks.values(),
        *module._backward_hooks.values(),
        *module._backward_pre_hooks.values(),
    ]
    everywhere = nn.modules.module._global_forward_hooks.values()
    wrapping = module.__dict__.get("_hf_hook")
    of_accelerate = [] if wrapping is None else getattr(wrapping, "hooks", [wrapping])
    return [
        *[hook for hook in own if not _is_from(harmless, hook)],
        *[hook for hook in everywhere if not _is_from("torch.", hook)],
        *[
            hook
            for hook in of_accelerate
            if hasattr(hook, "hooks") or not _is_from("accelerate.", hook.post_forward)
        ],
    ]


def _why_not_own_forward(module: nn.Module) -> str | None:
    own = module.__dict__.get(_name_of_forward(module))
    if own is not None and getattr(own, "__func__", None) is not type(module).forward:
        return "has a forward that has been replaced"
    for hook in hooks_on_output(module):
        return (
            f"has a hook that expects its logits, {getattr(hook, '__name__', type(hook).__name__)}"
        )
    return None


def _why_not_lora(layer: Any) -> str | None:
    names = _active_loras(layer)
    if any(name in layer.lora_variant for name in names):
        return "has a variant of LoRA, such as DoRA, which is not one product"
    if layer.disable_adapters and layer.merged:
        return "has merged adapters that are disabled"
    causes = [why_unfusable(x) for x in (layer.base_layer, *[layer.lora_B[name] for name in names])]
    return next((cause for cause in causes if cause), None)


def why_unfusable(head: Any) -> str | None:
    if not isinstance(head, nn.Module):
        return "is missing"
    if _is_linear(head):
        weight = head._parameters.get("weight")
        if weight is not None and type(weight).__name__ not in _PLAIN_WEIGHTS:
            return f"has a weight of type {_kind(weight)}"
        return _why_not_own_forward(head)
    kind = _kind(head)
    if kind not in (_LORA, _TRAINED_COPY):
        return f"is a {kind}, not a torch.nn.Linear"
    if any(_is_from("peft.", hook) for hook in head._forward_pre_hooks.values()):
        return "gets another adapter for each sequence"
    inner = _why_not_lora(head) if kind == _LORA else why_unfusable(_active_copy(head))
    return _why_not_own_forward(head) or inner


def count_classes(head: Any) -> int:
    if _is_linear(head):
        # transformers ties and resizes weights without always telling the layer.
        weight = head.weight
        shape = getattr(weight, "ds_shape", weight.shape)
        classes: int = shape[0]
        return classes
    return count_classes(head.base_layer if _kind(head) == _LORA else _active_copy(head))


def restore(attributes: dict[str, Any], name: str, earlier: Any) -> None:
    attributes[name] = earlier
    if earlier is None:
        del attributes[name]


@_disable_dynamo
def _between_hooks(module: nn.Module, function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """That is where FSDP, DeepSpeed and offloading have put the weight in its place."""
    own, name, thread = vars(module), _name_of_forward(module), threading.get_ident()
    earlier, usual = own.get(name), getattr(module, name)
    own[name] = lambda x: (function if threading.get_ident() == thread else usual)(x)
    try:
        result: Tensor = module(x)
    finally:
        restore(own, name, earlier)
    return result


def _joined(first: Factors, second: Factors) -> Factors:
    """The sum of two products as one, whose features are those of both."""
    dtype, spare = first.dtype(), -second.weight.shape[1] % _FEATURES_MULTIPLE
    hidden, weight = (
        torch.cat([a.to(dtype), nn.functional.pad(b.to(dtype), (0, spare))], -1)
        for a, b in zip(first[:2], second[:2], strict=True)
    )
    biases = [x.to(dtype) for x in (first.bias, second.bias) if x is not None]
    return Factors(hidden, weight, sum(biases[1:], biases[0]) if biases else None, is_copy=True)


def _with_loras(layer: Any, names: Sequence[str], x: Tensor, use: Use, so_far: Factors) -> Tensor:
    if not names:
        return use(so_far)
    name, scaling = names[0], layer.scaling[names[0]]
    down = layer.lora_A[name]
    low = down(layer.lora_dropout[name](layer._cast_input_dtype(x, down.weight.dtype)))

    def add(up: Factors) -> Tensor:
        scaled = Factors(
            up.hidden * scaling, up.weight, None if up.bias is None else up.bias * scaling
        )
        return _with_loras(layer, names[1:], x, use, _joined(so_far, scaled))

    return with_factors(layer.lora_B[name], low, add)


def with_factors(head: Any, hidden: Tensor, use: Use) -> Tensor:
    """What `use` makes of the factors whose product is head(hidden)."""

    def forward(x: Tensor) -> Tensor:
        if _is_linear(head):
            return use(Factors(x, head.weight, head.bias))
        if _kind(head) != _LORA:
            return with_factors(_active_copy(head), x, use)
        adding = functools.partial(_with_loras, head, _active_loras(head), x, use)
        return with_factors(head.base_layer, x, adding)

    if head._forward_pre_hooks or head._forward_hooks or "forward" in head.__dict__:
        return _between_hooks(head, forward, hidden)
    return forward(hidden)
