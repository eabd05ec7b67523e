"""Trainers that keep the labels from the model, so that the patch alone would do nothing."""

import functools
import inspect
import sys
import traceback
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from gpuloss.integrations import trl
from gpuloss.integrations.transformers import _loss, _support
from gpuloss.integrations.transformers._call import SETTING, warn_once

# Keywords of a model's forward. DataParallel splits the labels, and shares the rest.
TRL_HEAD, SMOOTHING, _SMOOTHED_LABELS = "fused_lm_head", "gpuloss_smoothing", "gpuloss_labels"


class _Smoothing:
    def __init__(self, smoother: Any, shifts: bool, divisor: Tensor | int) -> None:
        self.epsilon, self.ignore_index = smoother.epsilon, smoother.ignore_index
        self.shifts, self.divisor = shifts, divisor


def with_smoothed_loss(forward: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    """Inside the model's call, a sharded head is whole and DDP sees that it is used."""
    smoothing, labels = keywords.pop(SMOOTHING), keywords.pop(_SMOOTHED_LABELS)
    output = forward(*arguments, **keywords)
    if keywords.get("labels") is not None:  # Trainer does not smooth under sequence parallelism
        return output
    logits, ignored = output["logits"], smoothing.ignore_index
    target = _loss.next_tokens(
        logits.shape[:-1], labels, None if smoothing.shifts else labels, ignored
    )
    output["loss"] = _loss.token_loss(
        logits, target, smoothing.divisor, ignore_index=ignored, label_smoothing=smoothing.epsilon
    )
    return output


def _smoothing_compute_loss(
    trainer: Any,
    usual: Callable[..., Any],
    /,
    model: nn.Module,
    inputs: Any,
    return_outputs: bool = False,
    num_items_in_batch: Tensor | int | None = None,
) -> Any:
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    from transformers.trainer import _is_peft_model  # type: ignore[attr-defined]

    inner: Any = _support.language_model(model)
    smoother, labels = trainer.label_smoother, inputs.get("labels")
    rest = {"return_outputs": return_outputs, "num_items_in_batch": num_items_in_batch}
    is_smoothed = smoother is not None and labels is not None
    if not (is_smoothed and SETTING in vars(inner) and inner.config.return_dict):
        return usual(model, inputs, **rest)
    # Trainer goes by this name, which some wrappers hide.
    named = trainer.accelerator.unwrap_model(model)
    name = (named.base_model.model if _is_peft_model(named) else named)._get_name()
    shifts = name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values()
    divisor = num_items_in_batch
    if divisor is None or "num_items_in_batch" not in inspect.signature(smoother).parameters:
        divisor = (labels[..., int(shifts) :] != smoother.ignore_index).sum()
    elif isinstance(divisor, Tensor):
        divisor = divisor.flatten()[0]  # it is repeated for DataParallel
    added = {SMOOTHING: _Smoothing(smoother, shifts, divisor), _SMOOTHED_LABELS: labels}

    def found_loss(outputs: Any, *rest: Any, shift_labels: bool = False, **keywords: Any) -> Any:
        if "loss" in outputs and shift_labels == shifts:
            return outputs["loss"].sum()
        return smoother(outputs, *rest, shift_labels=shift_labels, **keywords)

    trainer.label_smoother = found_loss
    try:
        return usual(model, {**inputs, **added}, **rest)
    finally:
        trainer.label_smoother = smoother


def _calling_trainer() -> Any:
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_globals.get("__name__") == "transformers.trainer" and "self" in frame.f_locals:
            return frame.f_locals["self"]
    return None


def meet_the_caller(model: nn.Module) -> None:
    trainer = _calling_trainer()
    if trainer is None or SETTING not in vars(model):
        return
    from transformers import Trainer
    from transformers.trainer_pt_utils import LabelSmoother

    identity = vars(model)[SETTING]["identity"]
    if any(kind.__module__.startswith("trl.trainer.") for kind in type(trainer).__mro__):
        if not trl.is_patched():
            warn_once(
                identity,
                "TRL's trainers compute their loss outside the model's forward, so patch_model "
                "does nothing there. Call gpuloss.integrations.trl.patch() instead.",
            )
    elif trainer.label_smoother is None and trainer.compute_loss_func is None:
        return
    elif (
        trainer.compute_loss_func is not None
        or type(trainer.label_smoother) is not LabelSmoother
        or type(trainer).compute_loss is not Trainer.compute_loss
    ):
        warn_once(
            identity,
            f"gpuloss's patch_model does nothing in this {type(trainer).__name__}: a loss of its "
            "own keeps the labels from the model.",
        )
    elif "compute_loss" not in vars(trainer):
        usual = trainer.compute_loss
        trainer.compute_loss = functools.partial(_smoothing_compute_loss, trainer, usual)
