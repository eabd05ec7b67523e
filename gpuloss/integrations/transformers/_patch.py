"""Gives a model a forward that fuses its head with its loss."""

import functools
import inspect
import types
import uuid
from typing import Any, TypeVar

from torch import nn

from gpuloss._runtime.backend import UnsupportedError
from gpuloss.integrations.transformers import _loss, _support, _trainers
from gpuloss.integrations.transformers._call import SETTING, FusedCall, Setting
from gpuloss.integrations.transformers._heads import restore

_Model = TypeVar("_Model", bound=nn.Module)

# With a number: the forward that the model had of its own, if any. Unlike a closure, it is copied.
_EARLIER = "_forward_before_gpuloss"


def _fusing_forward(model: nn.Module, key: str) -> Any:
    unpatched = type(model).forward
    signature = inspect.signature(unpatched)
    names = list(signature.parameters)[1:]
    place = names.index("labels") if "labels" in names else len(names) + 1

    def forward(self: Any, *arguments: Any, **keywords: Any) -> Any:
        earlier = self.__dict__[key] or functools.partial(unpatched, self)
        labels = arguments[place] if place < len(arguments) else keywords.get("labels")
        if _trainers.SMOOTHING in keywords:
            earlier = functools.partial(_trainers.with_smoothed_loss, earlier)
        elif labels is None or SETTING not in self.__dict__ or keywords.get(_trainers.TRL_HEAD):
            return earlier(*arguments, **keywords)
        return FusedCall(self).run(functools.partial(earlier, *arguments, **keywords))

    # Trainer reads the signature to choose a data set's columns, and accelerate unwraps.
    vars(forward).update(__signature__=signature, gpuloss_key=key)
    if vars(model)[key] is not None:
        vars(forward)["__wrapped__"] = vars(model)[key]
    return forward


def train(model: nn.Module, mode: bool = True) -> nn.Module:
    """Every trainer calls this, whichever of the two was made first."""
    setting = vars(model).get(SETTING)
    # accelerate unwraps by putting back the forward that it found.
    if setting and not hasattr(model.forward, "gpuloss_key"):
        _install(model, setting)
    _trainers.meet_the_caller(model)
    return type(model).train(model, mode)


def _replicate_for_data_parallel(model: nn.Module) -> nn.Module:
    """A replica must not run the forward that is bound to its original."""
    replica: nn.Module = type(model)._replicate_for_data_parallel(model)
    for name, value in vars(model).items():
        if isinstance(value, types.MethodType) and value.__self__ is model:
            vars(replica)[name] = types.MethodType(value.__func__, replica)
    return replica


def _install(model: nn.Module, setting: Setting) -> None:
    own = vars(model)
    key = f"{_EARLIER}{sum(name.startswith(_EARLIER) for name in own)}"
    own[key], own[SETTING] = own.get("forward"), setting
    for method in (_fusing_forward(model, key), train, _replicate_for_data_parallel):
        own[method.__name__] = types.MethodType(method, model)


def patch_model(model: _Model, *, skip_ignored: bool = False) -> _Model:
    """Makes a model that is given `labels` return its loss without computing all its logits.

    The output's `logits` are computed if they are used. Calls without labels stay as they are.
    Changes `model`, which may be a PEFT model, and returns it. Raises UnsupportedError for a head
    that cannot be fused. See `gpuloss.functional.linear_cross_entropy` for `skip_ignored`.
    """
    path, inner = _support.path_of_head(model), _support.language_model(model)
    setting = Setting(
        path=path,
        skip_ignored=bool(skip_ignored),
        compiles=_support.has_a_loss_function_above(inner, path),
        identity=uuid.uuid4().hex,
    )
    _install(unpatch_model(inner), setting)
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
    own.pop(SETTING, None)
    # If another library has wrapped the forward since, its wrapper stays, and this one only idles.
    forward = getattr(own.get("forward"), "__func__", None)
    if getattr(forward, "__globals__", None) is globals():
        restore(own, "forward", own.pop(vars(forward)["gpuloss_key"]))
        for method in (train, _replicate_for_data_parallel):
            own.pop(method.__name__, None)
    return model
