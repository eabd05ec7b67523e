"""The fused head in TRL's trainers: `pip install gpuloss[trl]`.

SFT, DPO, KTO, GRPO and RLOO get their log-probabilities from one of TRL's functions, and
distillation its loss from another. `patch` replaces both.
"""

import importlib.util
import inspect
import threading
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from gpuloss import _patch, functional
from gpuloss._runtime.backend import UnsupportedError
from gpuloss._runtime.heads.dispatch import autocast_dtype
from gpuloss.losses.linear_tokens import stats_and_logits

__all__ = ["is_patched", "patch", "unpatch"]

_VERSIONS = "1.20 or 1.21"
_OUTPUTS = ("entropy", "log_sum_sq_probs", "mean_logits", "is_top1")
_UTILS, _DISTILLATION = "trl.trainer.utils", "trl.trainer.distillation_trainer"


def _ready(parameter: Any, hidden: Tensor, classes: int | None) -> Any:
    """Whole, without the rows that pad it, and in the dtype that TRL multiplies in."""
    if parameter is None:
        return None
    whole = parameter.full_tensor() if hasattr(parameter, "full_tensor") else parameter
    # DeepSpeed empties the parameter before backward, but not an alias of it.
    whole = whole.view_as(whole) if torch.is_grad_enabled() else whole.detach()
    if classes is not None and classes < len(whole):
        whole = whole[:classes]
    return whole if autocast_dtype(hidden) else whole.to(hidden.dtype)


def _within_support(leads: Tensor, support: Tensor, targets: Tensor) -> Tensor:
    """The targets' log-probabilities, from how far each logit of the sorted support leads them."""
    is_new = support.diff(prepend=torch.full_like(support[:, :1], -1)) > 0
    is_rival = is_new & (support >= 0) & (support != targets[:, None])
    rivals = leads.masked_fill(~is_rival, torch.finfo(leads.dtype).min)
    return -torch.nn.functional.softplus(rivals.logsumexp(-1))


def _mean_logits(
    head: tuple[Tensor, Tensor, Tensor],
    bias: Tensor | None,
    scale: float,
    softcap: float | None,
    logsumexp: Tensor,
) -> Tensor:
    (hidden, weight, _), dtype = head, logsumexp.dtype
    if softcap is None:  # the mean logit is then the mean class's
        means = (hidden * weight.mean(0, dtype=dtype)).sum(-1)
        return scale * (means if bias is None else means + bias.mean(dtype=dtype))
    return logsumexp - functional.linear_cross_entropy(
        *head,
        linear_bias=bias,
        reduction="none",
        label_smoothing=1.0,
        logit_scale=scale,
        softcap=softcap,
        out_dtype=dtype,
    )


def _log_probs(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    temperature: float,
    chunk_size: int,
    final_logit_softcapping: float | None = None,
    logit_scale: float = 1.0,
    outputs: tuple[str, ...] = _OUTPUTS,
    support_ids: Tensor | None = None,
    score_ids: Tensor | None = None,
    vocab_size: int | None = None,
) -> tuple[Tensor | None, ...]:
    """Returns the targets' log-probabilities, `_OUTPUTS`, and the log-probabilities of `score_ids`.

    Both kinds of ids are padded with -1. The support narrows the log-probabilities alone.
    """
    weight, bias = (_ready(x, hidden, vocab_size) for x in (weight, bias))
    head, softcap = (hidden, weight, targets), final_logit_softcapping
    options: dict[str, Any] = {"linear_bias": bias, "logit_scale": logit_scale, "softcap": softcap}
    support = None if support_ids is None else support_ids.long().sort().values
    listed = [ids.long().clamp_min(0) for ids in (support, score_ids) if ids is not None]
    ids = torch.cat([targets[:, None], *listed], 1) if listed else None
    stats, logits = stats_and_logits(*head, ids, temperature=temperature, **options)
    log_probs, scores = stats.log_prob, None
    if logits is not None:
        leads = logits[:, 1:] - logits[:, :1]
    if support is not None:
        log_probs = _within_support(leads[:, : support.shape[1]], support, targets)
    if score_ids is not None:
        leads = leads[:, leads.shape[1] - score_ids.shape[1] :]
        scores = (log_probs[:, None] + leads).masked_fill(score_ids < 0, 0.0)
    found = {"entropy": stats.entropy, "is_top1": stats.argmax == targets}
    with torch.no_grad():
        if "log_sum_sq_probs" in outputs:
            sharper = functional.linear_log_probs(*head, temperature=temperature / 2, **options)
            found["log_sum_sq_probs"] = 2 * stats.log_prob - sharper
        if "mean_logits" in outputs:
            transform = (logit_scale / temperature, softcap and softcap / temperature)
            found["mean_logits"] = _mean_logits(head, bias, *transform, stats.logsumexp)
    return log_probs, *(found[name] if name in outputs else None for name in _OUTPUTS), scores


def _divergence_loss(
    student_hidden_states: Tensor,
    teacher_hidden_states: Tensor,
    student_lm_head_weight: Tensor,
    teacher_lm_head_weight: Tensor,
    completion_mask: Tensor,
    beta: float,
    num_items_in_batch: Tensor | int | None = None,
    student_lm_head_bias: Tensor | None = None,
    teacher_lm_head_bias: Tensor | None = None,
    student_logit_scale: float = 1.0,
    teacher_logit_scale: float = 1.0,
    student_final_logit_softcapping: float | None = None,
    teacher_final_logit_softcapping: float | None = None,
    temperature: float = 1.0,
    vocab_size: int | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the loss, the sum of the student's entropies, and the count of tokens.

    This is the caller of TRL's ChunkedDivergenceFunction, whose terms would cost two more products.
    """
    student, teacher = student_hidden_states, teacher_hidden_states.detach()
    kept = completion_mask != 0
    count = kept.sum()
    divisor = count.clamp_min(1) if num_items_in_batch is None else num_items_in_batch
    kind = {0.0: "kl", 1.0: "reverse_kl"}.get(beta, "js")
    shared: dict[str, Any] = {"temperature": temperature, "mask": kept, "skip_ignored": True}
    of_student = (student_lm_head_weight, student_lm_head_bias)
    of_teacher = (teacher_lm_head_weight, teacher_lm_head_bias)
    gathering = importlib.import_module(_UTILS).maybe_gather_lm_head_ctx
    with gathering(*of_student), gathering(*of_teacher):
        weight, bias = (_ready(x, student, vocab_size) for x in of_student)
        with torch.no_grad():
            teacher_weight, teacher_bias = (_ready(x, teacher, vocab_size) for x in of_teacher)
            stats = functional.linear_token_stats(
                student,
                weight,
                torch.zeros_like(kept, dtype=torch.int64),
                linear_bias=bias,
                logit_scale=student_logit_scale,
                softcap=student_final_logit_softcapping,
                **shared,
            )
        loss = functional.linear_distillation_loss(
            student,
            weight,
            teacher,
            teacher_weight,
            kind,
            student_bias=bias,
            teacher_bias=teacher_bias,
            student_logit_scale=student_logit_scale,
            student_softcap=student_final_logit_softcapping,
            teacher_logit_scale=teacher_logit_scale,
            teacher_softcap=teacher_final_logit_softcapping,
            divisor=divisor.to(student.device) if isinstance(divisor, Tensor) else divisor,
            **(shared | {"beta": beta} if kind == "js" else shared),
        )
    return loss, stats.entropy.sum(), count


# A module of TRL's, a name in it, and what replaces that.
_SEAMS = (
    (_UTILS, "_ChunkedLogProbFunction", SimpleNamespace(apply=_log_probs)),
    (_DISTILLATION, "_chunked_divergence_loss", _divergence_loss),
)


def _parameters(function: Callable[..., Any]) -> list[tuple[str, Any]]:
    """With their defaults, which name the outputs. TRL 1.20 lacks the last, `vocab_size`."""
    parameters = inspect.signature(function).parameters.values()
    found = [(x.name, x.default) for x in parameters if x.name != "ctx"]
    return found[:-1] if found[-1:] == [("vocab_size", None)] else found


def _check_seam(module: str, name: str, ours: Any) -> None:
    version = importlib.import_module("trl").__version__
    found = importlib.util.find_spec(module) and importlib.import_module(module)
    theirs = getattr(found, name, None)
    if theirs is None:
        cause = f"it has no {module}.{name}"
    elif _parameters(getattr(theirs, "forward", theirs)) != _parameters(
        getattr(ours, "apply", ours)
    ):
        cause = f"its {module}.{name} takes other arguments"
    else:
        return
    raise UnsupportedError(
        f"gpuloss cannot patch TRL {version}: {cause}. Install TRL {_VERSIONS}, or a newer "
        "gpuloss. Nothing has been changed."
    )


_lock = threading.Lock()
_handles: set["Patch"] = set()
_originals: dict[tuple[str, str], Any] = {}


def _undo(*handles: "Patch") -> None:
    with _lock:
        _handles.difference_update(handles)
        while _originals and not _handles:
            (module, name), original = _originals.popitem()
            setattr(importlib.import_module(module), name, original)


class Patch(_patch.Patch):
    """One call of `patch`. As a context manager it undoes itself on exit."""

    def undo(self) -> None:
        """Restores TRL's functions, unless another call of `patch` is still in force."""
        _undo(self)


def patch() -> Patch:
    """Makes TRL's SFT, DPO, KTO, GRPO, RLOO and distillation trainers use the fused head.

    That includes trainers that exist already. Raises UnsupportedError for a version of TRL whose
    functions do not fit. Use it as a context manager, or end it with the result's `undo` or with
    `unpatch`.
    """
    with _lock:
        if not _handles:
            for seam in _SEAMS:
                _check_seam(*seam)
            for module, name, ours in _SEAMS:
                _originals[module, name] = getattr(importlib.import_module(module), name)
                setattr(importlib.import_module(module), name, ours)
        handle = Patch()
        _handles.add(handle)
    return handle


def unpatch() -> None:
    """Undoes every call of `patch`."""
    _undo(*_handles)


def is_patched() -> bool:
    """Whether any call of `patch` is in force."""
    return bool(_handles)
