"""Which models can be patched."""

import inspect
from typing import Any, NoReturn, cast

from torch import nn

from gpuloss._runtime.backend import UnsupportedError
from gpuloss.integrations.transformers import _heads
from gpuloss.integrations.transformers._loss import (
    causal_lm_loss,
    loss_function_of,
    other_objective,
    usual_loss_function,
)

# torch.compile, FSDP and DeepSpeed keep the model under these names.
_WRAPPED = ("_orig_mod", "_fsdp_wrapped_module", "module")


def _refuse(model: nn.Module, cause: str) -> NoReturn:
    advice = "" if why_loss_stays(model) else " patch_loss needs no fusion, and still saves memory."
    name = type(language_model(model)).__name__
    raise UnsupportedError(f"patch_model cannot fuse the head of {name}: {cause}.{advice}")


def _wrappers(model: nn.Module) -> list[nn.Module]:
    """From `model` down to the language model."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    inner = next((model._modules[name] for name in _WRAPPED if name in model._modules), None)
    if inner is None and hasattr(type(model), "get_base_model"):
        inner = cast(Any, model).get_base_model()
    return [model] if inner is None else [model, *_wrappers(inner)]


def language_model(model: nn.Module) -> nn.Module:
    return _wrappers(model)[-1]


def _adapter_with_a_loss(model: nn.Module) -> str | None:
    if any(getattr(wrapper, "peft_type", None) == "CPT" for wrapper in _wrappers(model)):
        return "context-aware prompt tuning computes its own loss from the logits"
    return None


def has_the_causal_loss(model: nn.Module) -> bool:
    own = loss_function_of(model)
    return not other_objective(model) and (
        own is causal_lm_loss or own is usual_loss_function(model)
    )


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
    if not has_the_causal_loss(inner):
        return "it has a loss_function of its own"
    return _adapter_with_a_loss(model)


def _owners(model: nn.Module, path: str) -> list[Any]:
    """From `model` down to the module that holds the head."""
    owners = [model]
    for name in path.split(".")[:-1]:
        owners.append(getattr(owners[-1], name))
    return owners


def place_of_head(model: nn.Module, path: str) -> tuple[Any, str]:
    return _owners(model, path)[-1], path.split(".")[-1]


def has_a_loss_function_above(model: nn.Module, path: str) -> bool:
    return any(_calls_loss_function(type(owner)) for owner in _owners(model, path))


def why_logits_stay(model: nn.Module, path: str) -> str | None:
    """Why the head at that path cannot be put off until the loss."""
    if not (has_the_causal_loss(model) or loss_function_of(model) is usual_loss_function(model)):
        return "it has a loss_function of its own"
    # FSDP would take the weight back as such a module returns. DeepSpeed waits for the head.
    for owner in _owners(model, path)[1:]:
        if _heads.hooks_on_output(owner, harmless=("deepspeed.",)):
            return f"{path} is inside a {type(owner).__name__} that has a hook"
    parent, name = place_of_head(model, path)
    cause = _heads.why_unfusable(parent._modules.get(name))
    return cause and f"{path} {cause}"


def path_of_head(model: nn.Module) -> str:
    """In the language model. Raises if it cannot be fused."""
    inner: Any = language_model(model)
    head = inner.get_output_embeddings() if hasattr(inner, "get_output_embeddings") else None
    paths = [name for name, module in inner.named_modules() if name and module is head]
    paths += [name for name, _ in inner.named_modules() if name.split(".")[-1] == "lm_head"]
    path = next(iter(paths), None)
    if path is None:
        _refuse(model, "get_output_embeddings() finds no head")
    if cause := _adapter_with_a_loss(model) or why_logits_stay(inner, path):
        _refuse(model, cause)
    return str(path)
