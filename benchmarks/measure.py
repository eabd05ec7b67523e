"""Runs one workload: checks that the contenders agree, then times them."""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import torch
from torch import Tensor

from benchmarks import timing
from benchmarks.workloads import LOSSES, Function, Workload


def _step(function: Function, leaf: Tensor, *rest: Tensor) -> None:
    function(leaf, *rest).backward()
    leaf.grad = None


def _value_and_gradient(function: Function, leaf: Tensor, *rest: Tensor) -> list[Tensor]:
    value = function(leaf, *rest)
    return [value.detach(), *torch.autograd.grad(value, leaf)]


def _disagreement(workload: Workload, name: str, got: list[Tensor], want: list[Tensor]) -> float:
    """The larger relative error, of the value and of the gradient."""
    pairs = ((a.float(), b.float()) for a, b in zip(got, want, strict=True))
    error: float = torch.stack([(a - b).norm() / b.norm() for a, b in pairs]).max().item()
    # This guards against timing different things; the tests hold the real bounds. Torch ops round
    # every step in bfloat16, and FastAP's gradient jumps at each bin.
    coarse = workload.dtype != torch.float32 or workload.group == "products"
    if not error < (3e-2 if coarse else 1e-4):
        raise SystemExit(f"{workload.name}: {name} differs from gpuloss by {error:.1e}")
    return error


def _contenders(workload: Workload, skipped: Collection[str]) -> dict[str, Function]:
    fused, plain = workload.functions()
    torch.compiler.reset()
    compiled = torch.compile(plain, dynamic=False)
    others = {"eager": plain, "compile": compiled, **LOSSES[workload.loss].peers}
    return {"gpuloss": fused, **{name: f for name, f in others.items() if name not in skipped}}


def measure(workload: Workload, bandwidth: float, skipped: Collection[str]) -> dict[str, Any]:
    first, *rest = workload.inputs()
    leaf = first.detach().requires_grad_()
    contenders = _contenders(workload, skipped)
    want = _value_and_gradient(contenders["gpuloss"], leaf, *rest)
    errors = {}
    for name, function in list(contenders.items())[1:]:
        try:
            got = _value_and_gradient(function, leaf, *rest)
        except torch.OutOfMemoryError:
            print(f"  {name} ran out of memory", flush=True)
            del contenders[name]
            continue
        errors[name] = _disagreement(workload, name, got, want)

    forwards: dict[str, Callable[[], object]] = {
        name: partial(function, first, *rest) for name, function in contenders.items()
    }
    steps = {name: partial(_step, function, leaf, *rest) for name, function in contenders.items()}
    peaks = {name: timing.peak_mebibytes(step) for name, step in steps.items()}
    if workload.group == "small":
        steps["sum"] = partial(_step, torch.sum, leaf)
    loops = 15 if workload.group == "small" else 5
    result = {
        "name": workload.name,
        "group": workload.group,
        "forward_us": timing.microseconds(forwards, loops),
        "step_us": timing.microseconds(steps, loops),
        "step_peak_mib": peaks,
        "disagreement": errors,
    }
    if workload.group == "large":
        read = sum(tensor.nbytes for tensor in (first, *rest))
        result["limit_us"] = {
            "forward": 1e6 * read / bandwidth,
            "step": 1e6 * (2 * read + first.nbytes) / bandwidth,
        }
    return result
