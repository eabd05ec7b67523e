"""Which models and heads can be fused."""

import inspect
from typing import Any, NoReturn, cast

from torch import nn

from gpuloss._runtime.backend import UnsupportedError
from gpuloss.integrations.transformers._loss import causal_lm_loss, other_objective

_FAMILIES = (
    "Llama Mistral Ministral Mixtral Qwen2 Qwen2Moe Qwen3 Qwen3Moe Gemma Gemma2 Gemma3 Granite "
    "GraniteMoe Cohere Cohere2"
)
ARCHITECTURES = (
    *(f"{family}ForCausalLM" for family in _FAMILIES.split()),
    "Gemma3ForConditionalGeneration",
    "GPT2LMHeadModel",
)


def _refuse(model: nn.Module, cause: str) -> NoReturn:
    advice = "" if why_loss_stays(model) else " patch_loss needs no fusion, and still saves memory."
    raise UnsupportedError(
        f"patch_model cannot fuse the head of {type(model).__name__}: {cause}.{advice}"
    )


def _wrappers(model: nn.Module) -> list[nn.Module]:
    """From `model` down to the language model."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    inner = model._modules.get("_orig_mod")  # of torch.compile
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        inner = model.module
    elif inner is None and hasattr(type(model), "get_base_model"):
        inner = cast(Any, model).get_base_model()
    return [model] if inner is None else [model, *_wrappers(inner)]


def language_model(model: nn.Module) -> nn.Module:
    return _wrappers(model)[-1]


def _adapter_with_a_loss(model: nn.Module) -> str | None:
    if any(getattr(wrapper, "peft_type", None) == "CPT" for wrapper in _wrappers(model)):
        return "context-aware prompt tuning computes its own loss from the logits"
    return None


def check_adapters(model: nn.Module) -> None:
    if cause := _adapter_with_a_loss(model):
        _refuse(model, cause)


def _has_the_causal_loss(model: nn.Module) -> bool:
    from transformers.loss.loss_utils import ForCausalLMLoss

    return model.loss_function is ForCausalLMLoss or model.loss_function is causal_lm_loss


def _calls_loss_function(kind: type) -> bool:
    for base in kind.__mro__:
        if "forward" in vars(base):
            names = inspect.unwrap(vars(base)["forward"]).__code__.co_names
            if "loss_function" in names or not {"super", "forward"} <= set(names):
                return "loss_function" in names
    return False


def why_loss_stays(model: nn.Module) -> str | None:
    """Why causal_lm_loss would change the model's loss, or never be called."""
    inner = language_model(model)
    if not (hasattr(inner, "loss_function") and _calls_loss_function(type(inner))):
        return "its forward does not call loss_function"
    if objective := other_objective(inner):
        return f"its loss is {objective}, not that of the next token"
    if not _has_the_causal_loss(inner):
        return "it has a loss_function of its own"
    return _adapter_with_a_loss(model)


def name_of_forward(head: nn.Module) -> str:
    """A `device_map` wraps it, to move tensors between devices."""
    return "_old_forward" if "_hf_hook" in head.__dict__ else "forward"


def _check_architecture(model: nn.Module) -> None:
    owner = next(base for base in type(model).__mro__ if "forward" in base.__dict__)
    if not (
        owner.__module__.startswith("transformers.models.") and owner.__name__ in ARCHITECTURES
    ):
        _refuse(model, f"its forward is not that of {', '.join(ARCHITECTURES)}")
    if not _has_the_causal_loss(model):
        _refuse(model, "it has a loss_function of its own")


def _is_from(package: str, function: Any) -> bool:
    return str(getattr(getattr(function, "func", function), "__module__", "")).startswith(package)


def _hooks_on_output(head: nn.Module) -> list[Any]:
    """Without those that only gather weights, move tensors or count."""
    own = [
        *head._forward_hooks.values(),
        *head._backward_hooks.values(),
        *head._backward_pre_hooks.values(),
    ]
    everywhere = nn.modules.module._global_forward_hooks.values()
    wrapping = head.__dict__.get("_hf_hook")
    of_accelerate = [] if wrapping is None else getattr(wrapping, "hooks", [wrapping])
    return [
        *[hook for hook in own if not _is_from("torch.distributed.fsdp.", hook)],
        *[hook for hook in everywhere if not _is_from("torch.", hook)],
        *[
            hook
            for hook in of_accelerate
            if hasattr(hook, "hooks") or not _is_from("accelerate.", hook.post_forward)
        ],
    ]


def fusable_head(model: nn.Module) -> nn.Linear:
    _check_architecture(model)
    head = model._modules.get("lm_head")
    if not isinstance(head, nn.Linear) or type(head).forward is not nn.Linear.forward:
        kind = f"{type(head).__module__}.{type(head).__name__}"
        _refuse(model, f"lm_head is a {kind}, not a plain torch.nn.Linear")
    own_forward = head.__dict__.get(name_of_forward(head))
    if own_forward is not None and getattr(own_forward, "__func__", None) is not nn.Linear.forward:
        _refuse(model, "the forward of lm_head has been replaced")
    for hook in _hooks_on_output(head):
        _refuse(model, f"lm_head has a hook that expects its logits, {hook!r}")
    return head
