"""Fuses a model's head with its loss.

The model's own forward still runs. For that one call its `lm_head` returns a stand-in for the
logits, and its `loss_function` turns the stand-in into a call of linear_cross_entropy.
"""

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch._compile import _disable_dynamo

from gpuloss import functional
from gpuloss._runtime.backend import UnsupportedError
from gpuloss.integrations.transformers import _loss, _support
from gpuloss.integrations.transformers._logits import PendingLogits

_Model = TypeVar("_Model", bound=nn.Module)

# A patched model has this attribute, which holds `skip_ignored`.
_SETTING = "_gpuloss_skips_ignored"
# With a number: the forward that the model had of its own, if any. Unlike a closure, it is copied.
_EARLIER = "_forward_before_gpuloss"


class _PendingHead(nn.Module):
    def forward(self, hidden: Tensor) -> PendingLogits:
        return PendingLogits(hidden)


_PENDING_HEAD = _PendingHead()


@_disable_dynamo
def _within_a_call(head: nn.Module, function: Callable[[Tensor], Tensor], hidden: Tensor) -> Tensor:
    """Between the head's hooks, since that is where FSDP has gathered its weight."""
    own, name = vars(head), _support.name_of_forward(head)
    earlier, own[name] = own.get(name), function
    try:
        result: Tensor = head(hidden)
    finally:
        _restore(own, name, earlier)
    return result


def _restore(attributes: dict[str, Any], name: str, earlier: Any) -> None:
    attributes[name] = earlier
    if earlier is None:
        del attributes[name]


def _fused_loss(
    head: nn.Linear,
    skip_ignored: bool,
    /,
    logits: PendingLogits,
    labels: Tensor | None,
    vocab_size: int | None = None,
    num_items_in_batch: Tensor | int | None = None,
    ignore_index: int = -100,
    shift_labels: Tensor | None = None,
    **_model_arguments: Any,
) -> Tensor:
    if not isinstance(logits, PendingLogits):
        raise UnsupportedError(
            "patch_model cannot fuse this model's head: its forward bypasses lm_head"
        )
    target = _loss.next_tokens(logits.hidden.shape[:-1], labels, shift_labels, ignore_index)

    def loss_of(hidden: Tensor) -> Tensor:
        weight = head.weight
        _loss.check_vocabulary(vocab_size, weight.shape[0])
        return functional.linear_cross_entropy(
            hidden.reshape(-1, hidden.shape[-1]),
            weight,
            target.to(hidden.device),
            linear_bias=head.bias,
            ignore_index=ignore_index,
            softcap=logits.softcap,
            logit_scale=logits.logit_scale(),
            skip_ignored=skip_ignored,
            divisor=_loss.as_divisor(num_items_in_batch, hidden.device),
            out_dtype=torch.float32,
        )

    if head._forward_pre_hooks or head._forward_hooks or "forward" in head.__dict__:
        return _within_a_call(head, loss_of, logits.hidden)
    return loss_of(logits.hidden)


def _without_logits(output: Any) -> Any:
    if isinstance(output, tuple):
        return tuple(None if isinstance(item, PendingLogits) else item for item in output)
    fields = {name: item for name, item in output.items() if not isinstance(item, PendingLogits)}
    return type(output)(**fields)


def _fusing_forward(model: nn.Module, key: str) -> Any:
    unpatched = type(model).forward
    signature = inspect.signature(unpatched)
    place = list(signature.parameters).index("labels") - 1

    def forward(self: Any, *arguments: Any, **keywords: Any) -> Any:
        earlier = self.__dict__[key] or functools.partial(unpatched, self)
        labels = arguments[place] if place < len(arguments) else keywords.get("labels")
        is_on = _SETTING in self.__dict__ and not isinstance(self.lm_head, _PendingHead)
        if labels is None or not self.training or not is_on:
            return earlier(*arguments, **keywords)
        head = _support.fusable_head(self)  # an adapter or a hook may have come since
        loss_function = self.loss_function
        self._modules["lm_head"] = _PENDING_HEAD
        self.loss_function = functools.partial(_fused_loss, head, self.__dict__[_SETTING])
        try:
            return _without_logits(earlier(*arguments, **keywords))
        finally:
            self._modules["lm_head"] = head
            self.loss_function = loss_function

    # Trainer reads the signature to choose a data set's columns, and accelerate unwraps.
    vars(forward).update(__signature__=signature, key=key)
    if vars(model)[key] is not None:
        vars(forward)["__wrapped__"] = vars(model)[key]
    return forward


def _replicate_for_data_parallel(model: nn.Module) -> nn.Module:
    """A replica must not run the forward that is bound to its original."""
    replica: nn.Module = type(model)._replicate_for_data_parallel(model)
    if isinstance(model.forward, types.MethodType):
        vars(replica)["forward"] = types.MethodType(model.forward.__func__, replica)
    return replica


def patch_model(model: _Model, *, skip_ignored: bool = False) -> _Model:
    """Makes a model in training mode that is given `labels` return its loss without computing all
    its logits, which are then None. Evaluation and `generate` stay as they are.

    Changes `model`, which may be a PEFT model, and returns it. Raises UnsupportedError if the loss
    could differ. See `gpuloss.functional.linear_cross_entropy` for `skip_ignored`.
    """
    _support.check_adapters(model)
    inner = _support.language_model(model)
    _support.fusable_head(inner)
    own = vars(unpatch_model(inner))
    key = f"{_EARLIER}{sum(name.startswith(_EARLIER) for name in own)}"
    own[key], own[_SETTING] = own.get("forward"), bool(skip_ignored)
    for method in (_fusing_forward(inner, key), _replicate_for_data_parallel):
        own[method.__name__] = types.MethodType(method, inner)
    return model


def patch_loss(model: _Model) -> _Model:
    """Makes `causal_lm_loss` the model's loss, so that its logits get no float32 copy.

    Changes `model`, which may be a PEFT model, and returns it. Raises UnsupportedError if the loss
    would differ, or if the model would not call it.
    """
    if cause := _support.why_loss_stays(model):
        name = type(_support.language_model(model)).__name__
        raise UnsupportedError(f"patch_loss cannot replace the loss of {name}: {cause}.")
    inner: Any = _support.language_model(model)
    inner.loss_function = _loss.causal_lm_loss
    return model


def unpatch_model(model: _Model) -> _Model:
    """Undoes `patch_model`, if it was called, and returns the model."""
    own = vars(_support.language_model(model))
    own.pop(_SETTING, None)
    # If another library has wrapped the forward since, its wrapper stays, and this one only idles.
    forward = getattr(own.get("forward"), "__func__", None)
    if getattr(forward, "__globals__", None) is globals():
        _restore(own, "forward", own.pop(vars(forward)["key"]))
        own.pop(_replicate_for_data_parallel.__name__, None)
    return model
