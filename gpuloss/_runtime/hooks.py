"""What the binding and the dispatcher ask of Python."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gpuloss._runtime import compile_cache, fallback, rebuild
from gpuloss._runtime.extension import core
from gpuloss._runtime.formulas import BAD_MASK
from gpuloss._runtime.heads.call import Call, evaluate_whole
from gpuloss._runtime.loss import BY_NAME


def _reference(
    biased: list[int], autocast: torch.dtype | None, name: str, tensors: list[Tensor], *rest: Any
) -> Tensor:
    if not biased:
        return fallback.evaluate(name, tensors, *rest)
    parameters, _, code, mask, divisor, _, dtype = rest
    heads = [bool(has_bias) for has_bias in biased]
    return evaluate_whole(
        Call(name, tensors, heads, parameters, code, mask, divisor, dtype, autocast, 0)
    )


def _reference_backward(
    upstream: Tensor,
    wanted: int,
    biased: list[int],
    autocast: torch.dtype | None,
    name: str,
    tensors: list[Tensor],
    *rest: Any,
) -> list[Tensor]:
    return fallback.gradients_of(
        lambda views: _reference(biased, autocast, name, views, *rest), tensors, upstream, wanted
    )


def _nesting(name: str, parameters: Sequence[float]) -> str:
    nestings = BY_NAME[name].nestings
    return nestings[-1 if parameters and parameters[0] else 0]


@functools.cache
def _is_from_ampere(device: torch.device) -> bool:
    return torch.cuda.get_device_capability(device) >= (8, 0)


def _widens_bfloat16(device: torch.device) -> bool:
    """Before Ampere, torch refuses a bfloat16 product with a float32 result."""
    return device.type == "cuda" and _is_from_ampere(device)


@functools.cache
def _memory_of(device: torch.device) -> int:
    """In bytes. Any but a GPU counts as 32 GiB."""
    if device.type != "cuda" or not torch.cuda.is_available():
        return 2**35
    return int(torch.cuda.get_device_properties(device).total_memory)


def _slope_budget(device: torch.device) -> int:
    """How many bytes of the logits' gradient a call may keep until backward."""
    return _memory_of(device) // 32


def _reject_data(name: str, cause: str) -> None:
    raise (ValueError if cause == BAD_MASK else BY_NAME[name].bad_data)(cause)


core.set_hooks(
    reference=_reference,
    reference_backward=_reference_backward,
    nesting=_nesting,
    widens_bfloat16=_widens_bfloat16,
    slope_budget=_slope_budget,
    explain_wrong_build=rebuild.for_this_gpu,
    reject_data=_reject_data,
    note_tracing=compile_cache.note_tracing,
)
_library = torch.library.Library("gpuloss", "IMPL")
_library.impl("loss", fallback.evaluate, "FuncTorchDynamicLayerFrontMode")
_library.impl("monitored_loss", fallback.evaluate_monitored, "FuncTorchDynamicLayerFrontMode")
