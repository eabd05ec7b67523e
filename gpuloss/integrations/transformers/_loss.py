"""The loss of a causal language model, with the arguments that its forward passes."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from gpuloss import functional
from gpuloss._runtime.backend import UnsupportedError
from gpuloss.integrations.transformers._pending import is_pending


def next_tokens(
    tokens: Sequence[int], labels: Tensor | None, shift_labels: Tensor | None, ignore_index: int
) -> Tensor:
    """Each position's target, flat. Shifting the labels spares a copy of the logits."""
    if shift_labels is None:
        if labels is None:
            raise ValueError("labels and shift_labels are both None")
        shift_labels = torch.nn.functional.pad(labels[..., 1:], (0, 1), value=ignore_index)
    if shift_labels.numel() != torch.Size(tokens).numel():
        raise ValueError(
            f"the labels have shape {list(shift_labels.shape)}, "
            f"but there are logits for {list(tokens)} tokens"
        )
    return shift_labels.reshape(-1)


def as_divisor(
    num_items_in_batch: Tensor | int | None, device: torch.device
) -> Tensor | int | None:
    if not isinstance(num_items_in_batch, Tensor):
        return num_items_in_batch
    if num_items_in_batch.numel() != 1:
        raise ValueError(
            f"num_items_in_batch must be one number, but has shape {list(num_items_in_batch.shape)}"
        )
    return num_items_in_batch.reshape(()).to(device)


def check_vocabulary(vocab_size: int | None, classes: int) -> None:
    if vocab_size is not None and vocab_size != classes:
        raise ValueError(f"vocab_size is {vocab_size}, but the logits have {classes} classes")


def usual_loss_function(model: Any) -> Any:
    """The one that transformers gives the model."""
    from transformers.loss.loss_utils import LOSS_MAPPING, ForCausalLMLoss

    return LOSS_MAPPING.get(getattr(model, "loss_type", ""), ForCausalLMLoss)


def loss_function_of(model: Any) -> Any:
    """Its property of that name logs a warning in a model that never asks."""
    own = getattr(model, "_loss_function", None)
    return usual_loss_function(model) if own is None else own


def other_objective(model: Any) -> str | None:
    """The name of the model's usual loss, unless that is the causal one."""
    from transformers.loss.loss_utils import ForCausalLMLoss

    own = usual_loss_function(model)
    return None if own is ForCausalLMLoss else getattr(own, "__name__", str(own))


def token_loss(logits: Any, target: Tensor, divisor: Tensor | int | None, **options: Any) -> Tensor:
    """In float32, of real or pending logits and a flat target."""
    divisor, flat = as_divisor(divisor, logits.device), logits.reshape(-1, logits.shape[-1])
    if is_pending(flat):
        loss: Tensor = flat.cross_entropy(target, divisor, out_dtype=torch.float32, **options)
        return loss
    return functional.cross_entropy(
        flat, target.to(logits.device), divisor=divisor, out_dtype=torch.float32, **options
    )


def _check_caller(model: Any) -> None:
    """A masked or encoder-decoder model passes the same arguments, so only it can tell."""
    if getattr(model, "_loss_function", None) is causal_lm_loss and (own := other_objective(model)):
        raise UnsupportedError(
            f"causal_lm_loss scores each position against the next label, but the loss of "
            f"{type(model).__name__} is {own}. Leave its loss_function as it was."
        )


def causal_lm_loss(
    logits: Tensor,
    labels: Tensor | None,
    vocab_size: int | None = None,
    num_items_in_batch: Tensor | int | None = None,
    ignore_index: int = -100,
    shift_labels: Tensor | None = None,
    **_model_arguments: Any,
) -> Tensor:
    """transformers' causal loss without its float32 copy of the logits. `patch_loss` makes it
    a model's `loss_function`.

    Position i is scored against `labels[..., i + 1]`, or against `shift_labels[..., i]` if those
    are given. The sum is divided by `num_items_in_batch`, or else by the labels not ignored.
    """
    if not torch.compiler.is_dynamo_compiling():
        _check_caller(sys._getframe(1).f_locals.get("self"))
    check_vocabulary(vocab_size, logits.shape[-1])
    target = next_tokens(logits.shape[:-1], labels, shift_labels, ignore_index)
    return token_loss(logits, target, num_items_in_batch, ignore_index=ignore_index)


def fused_or(usual: Callable[..., Tensor], /, logits: Any, *rest: Any, **keywords: Any) -> Tensor:
    """A causal model's `loss_function` during a fused call."""
    if is_pending(logits):
        return causal_lm_loss(logits, *rest, **keywords)
    return usual(logits, *rest, **keywords)
