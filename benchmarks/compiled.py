"""Times a compiled step of torch's loss and of gpuloss's, on a leaf and behind a producer."""

import argparse
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any
from unittest import mock

import torch
import torch._functorch.config
from torch import Tensor

from benchmarks import timing, workers
from benchmarks.losses import CHAINS, LOSSES, WITH_OWN_SHAPES, Function
from benchmarks.workloads import Workload
from gpuloss._runtime.compiled import routes
from gpuloss._runtime.compiled.routes import Route

# What makes a loss's first input. Around an "unreduced" loss of a leaf there is a weighted mean.
PLACES: dict[str, Callable[[Tensor], Tensor]] = {
    "leaf": lambda x: x,
    "sigmoid": torch.sigmoid,
    "log-softmax": lambda x: x.log_softmax(1),
    "scale": lambda x: x / 0.7,
    "cast": lambda x: x.unsqueeze(0).float().flatten(0, 1),  # as language models do
    "unreduced": lambda x: x,
}
_LARGE, _IMAGES, _TOKENS = (16384, 8192), (16, 19, 512, 1024), (8192, 50257)
_OWN = ("value", "chi-square", *CHAINS, *WITH_OWN_SHAPES)
_TOO_LARGE_FOR_TORCH = "multilabel margin"  # compiled, it asks for terabytes


@dataclass(frozen=True)
class Row:
    workload: Workload
    place: str

    @property
    def name(self) -> str:
        return f"{self.workload.name}, {self.place}"

    def inputs(self) -> list[Tensor]:
        trained = LOSSES[self.workload.loss].trained
        return [x.requires_grad_(i in trained) for i, x in enumerate(self.workload.inputs())]

    def program(self, loss: Function, *, compiles: bool = True) -> Function:
        produce, is_unreduced = PLACES[self.place], self.place == "unreduced"

        def program(first: Tensor, *rest: Tensor) -> Any:
            if is_unreduced:
                return (loss(first, *rest, reduction="none") * rest[0]).mean()
            return loss(produce(first), *rest)

        return workers.compiled(program) if compiles else program


def _producer_for(loss: str) -> str:
    if loss in ("NLL", "KL"):
        return "log-softmax"
    return "scale" if loss.endswith("cross-entropy") else "sigmoid"


def all_rows() -> list[Row]:
    workloads = [Workload("large", loss, _LARGE) for loss in LOSSES if loss not in _OWN]
    workloads += [Workload("large", loss, _IMAGES) for loss in ("cross-entropy", "NLL")]
    rows = [
        Row(replace(workload, dtype=dtype), place)
        for workload in workloads
        for dtype in (torch.float32, torch.bfloat16)
        for place in ("leaf", _producer_for(workload.loss))
    ]
    tokens = Workload("tokens", "cross-entropy", _TOKENS, torch.bfloat16)
    rows += [Row(tokens, place) for place in ("leaf", "scale", "cast")]
    return [*rows, Row(Workload("large", "MSE", _LARGE), "unreduced")]


def _step(function: Function, inputs: list[Tensor]) -> list[Tensor]:
    value = function(*inputs)
    return [value, *torch.autograd.grad(value, [x for x in inputs if x.requires_grad])]


def _compile(row: Row, inputs: list[Tensor], forced: Route | None) -> tuple[Function, Route]:
    """gpuloss's program, and the route that it took."""
    taken, choose = [Route.STEP], routes.choose

    def note(*arguments: Any) -> Route:
        *_, has_formula = arguments
        is_forced = forced is not None and (has_formula or forced is not Route.FORMULA)
        taken.append(forced if forced and is_forced else choose(*arguments))
        return taken[-1]

    compiled = row.program(LOSSES[row.workload.loss].fused)
    with mock.patch.object(routes, "choose", note):
        _step(compiled, inputs)
    return compiled, taken[-1]


def _contenders(row: Row, forced: list[Route]) -> tuple[dict[str, Function], Route]:
    inputs, loss = row.inputs(), LOSSES[row.workload.loss]
    ours, chosen = _compile(row, inputs, None)
    contenders = {chosen.value: ours}
    for route in forced:
        if route is not chosen:
            compiled, taken = _compile(row, inputs, route)
            contenders.setdefault(taken.value, compiled)
    if row.workload.loss != _TOO_LARGE_FOR_TORCH:
        contenders["torch"] = row.program(loss.plain)
        _step(contenders["torch"], inputs)
    return contenders, chosen


def _line(row: Row, contenders: dict[str, Function], chosen: Route, forced: list[Route]) -> str:
    inputs = row.inputs()
    got, want = (
        _step(function, inputs)
        for function in (
            contenders[chosen.value],
            row.program(LOSSES[row.workload.loss].fused, compiles=False),
        )
    )
    pairs = zip(got, want, strict=True)
    error = max(((a - b).norm() / b.norm()).item() for a, b in pairs)
    del got, want, pairs
    times = {
        name: timing.gpu_microseconds(partial(_step, function, inputs), 5)
        for name, function in contenders.items()
    }
    shown = {name: f"{time:.0f}" for name, time in times.items()}
    ratio = f"{times[chosen.value] / times['torch']:.2f}" if "torch" in times else ""
    cells = [row.name, shown.get("torch", ""), shown[chosen.value], ratio, chosen.value]
    cells += [f"{error:.0e}", *(shown.get(route.value, "") for route in forced)]
    return f"| {' | '.join(cells)} |"


def _prepare(forced: list[Route], row: Row) -> Callable[[], str]:
    torch._functorch.config.enable_autograd_cache = False  # its key does not know a forced route
    return partial(_line, row, *_contenders(row, forced), forced)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", default=[""], help="rows whose name has any of these")
    parser.add_argument("--skip", nargs="+", default=[], help="and none of these")
    parser.add_argument("--jobs", type=int, default=4, help="processes, of about 4 GiB on the GPU")
    parser.add_argument(
        "--force", nargs="+", type=Route, default=[], help='also: step, "two passes" or formula'
    )
    options = parser.parse_args()
    timing.require_gpu()
    rows = [
        row
        for row in all_rows()
        if any(x in row.name for x in options.only) and not any(x in row.name for x in options.skip)
    ]
    if not rows:
        parser.error("no row has such a name")
    columns = ["Step in µs", "torch", "gpuloss", "Ratio", "Route", "From eager gpuloss"]
    columns += [route.value for route in options.force]
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}.\n")
    print(f"| {' | '.join(columns)} |\n| --- |{' --: |' * (len(columns) - 1)}")
    for _, line in workers.in_turns(partial(_prepare, options.force), rows, options.jobs):
        print(line, flush=True)


if __name__ == "__main__":
    main()
