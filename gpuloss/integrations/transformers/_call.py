"""One call of a patched model.

The model's own forward runs. For that call its head returns a stand-in for the logits, which the
model's cross-entropy turns into a call of linear_cross_entropy.
"""

import contextlib
import dataclasses
import functools
import threading
import types
import warnings
import weakref
from collections.abc import Callable
from typing import Any, TypedDict

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from gpuloss._runtime.heads.dispatch import is_transformed
from gpuloss.integrations.transformers import _loss, _outputs, _support
from gpuloss.integrations.transformers._pending import (
    HeadCall,
    PendingLogits,
    is_in_a_function,
    is_pending,
)


class Setting(TypedDict):
    """Of a patched model. As plain data, it needs no gpuloss to be unpickled."""

    path: str  # of the head
    skip_ignored: bool
    compiles: bool
    identity: str


SETTING = "_gpuloss_setting"
_WARNED: set[str] = set()
_LOCKS: weakref.WeakKeyDictionary[nn.Module, threading.RLock] = weakref.WeakKeyDictionary()
# The usual loss takes 10 bytes a logit. Evaluation copies the weight, at 2 bytes an element.
_FEATURES_PER_TOKEN_TO_TIE = 5


def warn_once(identity: str, message: str) -> None:
    if identity not in _WARNED:
        _WARNED.add(identity)
        warnings.warn(message, stacklevel=2)


# torch.compile then calls it while it traces. Its decorator would import the compiler.
vars(warn_once)["_dynamo_marked_constant"] = True


def _is_compiled() -> bool:
    """Also between the graphs of a call that torch.compile has broken up."""
    return (
        is_dynamo_compiling() or torch._C._dynamo.eval_frame.get_eval_frame_callback() is not None
    )


class _DeferringHead:
    """To other threads it is the head itself."""

    def __init__(self, call: "FusedCall", head: nn.Module) -> None:
        self._call, self._head = call, head
        self._thread = None if is_dynamo_compiling() else threading.get_ident()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._head, name)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        is_mine = is_dynamo_compiling() or self._thread in (None, threading.get_ident())
        if is_mine and len(arguments) == 1 and not keywords:
            return self._call.defer(self._head, arguments[0])
        return self._head(*arguments, **keywords)


class FusedCall:
    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.setting: Setting = model.__dict__[SETTING]
        self.head_calls: list[HeadCall] = []
        self.has_called_head = False

    def warn(self, cause: str) -> None:
        warn_once(
            self.setting["identity"],
            f"gpuloss's patch_model computes all logits of {type(self.model).__name__}: {cause}.",
        )

    def defer(self, head: nn.Module, hidden: Any) -> Any:
        self.has_called_head = True
        if not isinstance(hidden, Tensor) or hidden.dim() < 2 or is_in_a_function():
            return head(hidden)
        tokens, features = hidden.shape[:-1].numel(), hidden.shape[-1]
        if not torch.is_grad_enabled() and tokens * _FEATURES_PER_TOKEN_TO_TIE <= features:
            return head(hidden)
        self.head_calls.append(HeadCall(head, hidden, self.setting["skip_ignored"], self.warn))
        return self.head_calls[-1].logits()

    def _returned(self, logits: PendingLogits, can_wait: bool) -> Any:
        if is_pending(logits) and logits.source.factors is not None:
            return _outputs.on_demand(logits) if can_wait else _outputs.MISSING
        if logits.value is None:
            logits.source.make_real(logits, "its loss is no cross-entropy of them")
        return logits.value

    def _without_stand_ins(self, output: Any, can_wait: bool) -> Any:
        if isinstance(output, PendingLogits):
            return self._returned(output, can_wait)
        if type(output) in (tuple, list) or (
            isinstance(output, tuple) and hasattr(output, "_make")
        ):
            items = [self._without_stand_ins(x, can_wait) for x in output]
            return getattr(type(output), "_make", type(output))(items)
        if isinstance(output, dict):
            for name, item in list(output.items()):
                output[name] = self._without_stand_ins(item, can_wait)
        elif isinstance(output, types.SimpleNamespace) or dataclasses.is_dataclass(output):
            self._without_stand_ins(getattr(output, "__dict__", None), can_wait)
        return output

    def _with_deferring_head(self, parent: Any, name: str, forward: Callable[[], Any]) -> Any:
        model: Any = self.model
        head, loss_function = parent._modules[name], _loss.loss_function_of(model)
        # That loss would be fused anyway, but with its divisor outside the gradient.
        is_causal = _support.has_the_causal_loss(model)
        try:
            parent._modules[name] = _DeferringHead(self, head)
            if is_causal:
                model._loss_function = functools.partial(_loss.fused_or, loss_function)
            return forward()
        finally:
            parent._modules[name] = head
            if is_causal:
                model._loss_function = loss_function

    def run(self, forward: Callable[[], Any]) -> Any:
        model = self.model
        # Otherwise the logits cannot be left for later, and evaluation has to return them.
        can_wait = not (_is_compiled() or is_transformed() or vars(model).get("_is_replica"))
        if not (model.training or (can_wait and not torch.is_grad_enabled())):
            return forward()
        if _is_compiled() and not self.setting["compiles"]:
            self.warn("torch.compile hides the nn.CrossEntropyLoss in its forward")
            return forward()
        with _LOCKS.setdefault(model, threading.RLock()) if can_wait else contextlib.nullcontext():
            parent, name = _support.place_of_head(model, self.setting["path"])
            if isinstance(parent._modules.get(name), _DeferringHead):  # by a later patch_model
                return forward()
            # An adapter or a hook may have come since the patch.
            if cause := _support.why_logits_stay(model, self.setting["path"]):
                self.warn(cause)
                return forward()
            try:
                output = self._with_deferring_head(parent, name, forward)
                output = self._without_stand_ins(output, can_wait)
            finally:
                # These cycles would hold the hidden states until a garbage collection.
                while self.head_calls:
                    self.head_calls.pop().stand_ins.clear()
        if not self.has_called_head:
            self.warn("its forward does not call its head")
        return output
