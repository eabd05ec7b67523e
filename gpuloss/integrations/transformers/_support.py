"""Which models and heads can be fused."""

from typing import NoReturn

from torch import nn

from gpuloss._backend import UnsupportedError
from gpuloss.integrations.transformers._loss import causal_lm_loss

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
    raise UnsupportedError(
        f"patch_model cannot fuse the head of {type(model).__name__}: {cause}. Assigning "
        "causal_lm_loss to model.loss_function needs no fusion, and still saves memory."
    )


def language_model(model: nn.Module) -> nn.Module:
    """What a PEFT model wraps, or else the model."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    unwrap = getattr(model, "get_base_model", None)
    inner: nn.Module = unwrap() if unwrap else model
    return inner


def name_of_forward(head: nn.Module) -> str:
    """A `device_map` wraps it, to move tensors between devices."""
    return "_old_forward" if "_hf_hook" in head.__dict__ else "forward"


def _check_architecture(model: nn.Module) -> None:
    owner = next(base for base in type(model).__mro__ if "forward" in base.__dict__)
    if not (
        owner.__module__.startswith("transformers.models.") and owner.__name__ in ARCHITECTURES
    ):
        _refuse(model, f"its forward is not that of {', '.join(ARCHITECTURES)}")
    from transformers.loss.loss_utils import ForCausalLMLoss

    if model.loss_function is not ForCausalLMLoss and model.loss_function is not causal_lm_loss:
        _refuse(model, "it has a loss_function of its own")


def fusable_head(model: nn.Module) -> nn.Linear:
    _check_architecture(model)
    head = model._modules.get("lm_head")
    if not isinstance(head, nn.Linear) or type(head).forward is not nn.Linear.forward:
        kind = f"{type(head).__module__}.{type(head).__name__}"
        _refuse(model, f"lm_head is a {kind}, not a plain torch.nn.Linear")
    own_forward = head.__dict__.get(name_of_forward(head))
    if own_forward is not None and getattr(own_forward, "__func__", None) is not nn.Linear.forward:
        _refuse(model, "the forward of lm_head has been replaced")
    for hooks in (head._forward_hooks, head._backward_hooks, head._backward_pre_hooks):
        for hook in hooks.values():
            function = getattr(hook, "func", hook)
            if not getattr(function, "__module__", "").startswith("torch.distributed.fsdp"):
                _refuse(model, f"lm_head has a hook that expects its logits, {function!r}")
    return head
