"""Runs one workload: checks that the contenders agree, then times them."""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import torch
from torch import Tensor

import gpuloss
from benchmarks import peers, timing, workers
from benchmarks.losses import LOSSES, Function
from benchmarks.workloads import Workload

_WRONG_ON_CUDA = "multilabel margin"  # torch's gradient is, in some rows
_BOUND_BY_MEMORY = ("large", "tokens", "segments")


def _loss_in(result: Tensor | tuple[Tensor, ...]) -> Tensor:
    return result[0] if isinstance(result, tuple) else result


def step(
    function: Function, inputs: list[Tensor], leaves: list[Tensor], upstream: Tensor | None = None
) -> None:
    _loss_in(function(*inputs)).backward(upstream)
    for leaf in leaves:
        leaf.grad = None


def _value_and_gradients(
    function: Function, inputs: list[Tensor], leaves: list[Tensor], upstream: Tensor | None
) -> list[Tensor]:
    value = _loss_in(function(*inputs))
    return [value.detach(), *torch.autograd.grad(value, leaves, upstream)]


def fewest_bytes(
    workload: Workload, inputs: list[Tensor], upstream: Tensor | None = None
) -> dict[str, int]:
    loss = LOSSES[workload.loss]
    read = sum(x.nbytes for index, x in enumerate(inputs) if index not in loss.unread)
    terms = 0 if upstream is None else upstream.nbytes
    gradients = sum(inputs[index].nbytes for index in loss.trained)
    return {"forward": read + terms, "step": loss.reads * read + 2 * terms + gradients}


def _expected(workload: Workload, tracked: list[Tensor], upstream: Tensor | None) -> list[Tensor]:
    """The plain formula's value and gradients, in float32: bfloat16 rounds too much to judge by. A
    lattice's logarithms need float64, which only gpuloss's torch ops have for both losses."""
    if workload.group == "sequences":
        exact = [x.detach().double() if x.is_floating_point() else x for x in tracked]
        leaves = [exact[index].requires_grad_() for index in LOSSES[workload.loss].trained]
        with gpuloss.backend("torch"):
            return _value_and_gradients(workload.functions()[0], exact, leaves, upstream)
    wide = [x.detach().float() if x.is_floating_point() else x for x in tracked]
    if workload.loss == _WRONG_ON_CUDA:
        wide = [x.cpu() for x in wide]
    leaves = [wide[index].requires_grad_() for index in LOSSES[workload.loss].trained]
    plain = workload.in_loop(workload.functions()[1])
    return [x.cuda() for x in _value_and_gradients(plain, wide, leaves, upstream)]


def _disagreement(workload: Workload, name: str, got: list[Tensor], want: list[Tensor]) -> float:
    """The largest relative error, of the value and of the gradients."""
    pairs = ((a.float(), b.float()) for a, b in zip(got, want, strict=True))
    error: float = torch.stack([(a - b).norm() / b.norm() for a, b in pairs]).max().item()
    # This guards against timing different things; the tests hold the real bounds. FastAP's gradient
    # jumps at each bin. Torch ops cannot be judged in bfloat16, or where their gradient is wrong.
    rounded = workload.dtype != torch.float32
    if name == peers.APPROXIMATE:
        return error
    if name in ("eager", "compile") and (rounded or workload.loss == _WRONG_ON_CUDA):
        return error
    if name == "eager" and workload.group == "sequences":  # it loses digits as they get longer
        return error
    if not error < (2e-2 if rounded or workload.group == "products" else 1e-4):
        raise ValueError(f"{workload.name}: {name} differs from the plain formula by {error:.1e}")
    return error


def _three_products(input: Tensor, weight: Tensor) -> None:
    logits = input @ weight.T
    logits @ weight, logits.T @ input


def _contenders(workload: Workload, skipped: Collection[str]) -> dict[str, Function]:
    fused, plain = workload.functions()
    compiled = workers.compiled(plain)
    others = {"eager": plain, "compile": compiled, **LOSSES[workload.loss].peers}
    if not workload.compiled:
        others = {"eager": plain}
    chosen = {"gpuloss": fused, **{name: f for name, f in others.items() if name not in skipped}}
    return {name: workload.in_loop(function) for name, function in chosen.items()}


def prepare(
    bandwidth: float, skipped: Collection[str], workload: Workload
) -> Callable[[], dict[str, Any]]:
    contenders = _contenders(workload, skipped)
    if compiled := contenders.get("compile"):
        inputs = workload.inputs()
        compiled(*inputs)
        leaves = [inputs[index].requires_grad_() for index in LOSSES[workload.loss].trained]
        step(compiled, inputs, leaves, workload.upstream(inputs))

    def natively() -> dict[str, Any]:
        # Waking autograd's thread can cost compile more than its kernels take.
        has_thread = workload.group not in _BOUND_BY_MEMORY
        with gpuloss.backend("native"), torch.autograd.set_multithreading_enabled(has_thread):
            return _measure(workload, bandwidth, contenders)

    return natively


def _measure(
    workload: Workload, bandwidth: float, contenders: dict[str, Function]
) -> dict[str, Any]:
    inputs, trained = workload.inputs(), LOSSES[workload.loss].trained
    tracked = [x.detach().requires_grad_(index in trained) for index, x in enumerate(inputs)]
    leaves = [tracked[index] for index in trained]
    upstream = workload.upstream(inputs)
    want = _expected(workload, tracked, upstream)
    arguments = dict.fromkeys(contenders, (tracked, leaves, upstream))
    if peers.OVERWRITING in contenders:
        own = tracked[0].detach().clone().requires_grad_()
        arguments[peers.OVERWRITING] = ([own, *tracked[1:]], [own, *leaves[1:]], upstream)
    errors = {}
    for name, function in list(contenders.items()):
        try:
            got = _value_and_gradients(function, *arguments[name])
        except Exception as error:
            is_peer = name in LOSSES[workload.loss].peers
            if not (is_peer or isinstance(error, torch.OutOfMemoryError)):
                raise
            print(f"  {name} failed with {type(error).__name__}: {str(error)[:200]}", flush=True)
            del contenders[name]
            continue
        errors[name] = _disagreement(workload, name, got, want)

    forwards: dict[str, Callable[[], object]] = {
        name: partial(function, *inputs) for name, function in contenders.items()
    }
    steps = {
        name: partial(step, function, *arguments[name]) for name, function in contenders.items()
    }
    peaks = {name: timing.peak_mebibytes(call) for name, call in steps.items()}
    if workload.group == "small":
        forwards["sum"] = inputs[0].sum
        steps["sum"] = partial(step, torch.sum, leaves[:1], leaves[:1])
    if workload.loss == "linear cross-entropy" and workload.group == "heads":
        steps["products"] = partial(_three_products, *inputs[:2])
        forwards["products"] = partial(torch.nn.functional.linear, *inputs[:2])
    # Products draw so much power that a short loop's clock rate depends on what ran before it.
    draws_power = workload.group in ("heads", "products") and workload.shape[0] >= 8192
    loops = (11 if workload.group == "small" else 5, 0.25 if draws_power else 0.02)
    result = {
        "name": workload.name,
        "group": workload.group,
        "forward_us": timing.microseconds(forwards, *loops),
        "step_us": timing.microseconds(steps, *loops),
        "step_peak_mib": peaks,
        "disagreement": errors,
    }
    if workload.group not in ("small", "products", "heads") and "linear" not in workload.loss:
        sizes = fewest_bytes(workload, inputs, upstream)
        result["limit_us"] = {name: 1e6 * size / bandwidth for name, size in sizes.items()}
    return result
