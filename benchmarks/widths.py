"""Times a step of each rowwise loss against its rows' width, and plots it beside its rivals'."""

import itertools
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from benchmarks import peers, plots, timing, workers
from benchmarks.losses import LOSSES
from benchmarks.measure import fewest_bytes, step
from benchmarks.workloads import Workload

_ELEMENTS, _MOST_ROWS = 2**26, 2**23
_LOSSES = (
    *("cross-entropy", "chi-square", "distillation", "triplet", "soft cross-entropy"),
    *("cosine", "Jensen-Shannon", "NLL", "multi-margin", "multilabel soft margin"),
)
_DTYPES = (torch.float32, torch.bfloat16)
_WIDTHS = (
    *(2, 3, 5, 8, 16, 19, 33, 64, 100, 129, 256, 513, 1025),
    *(3001, 8192, 12001, 32001, 50257, 131072, 262144),
)
_FEW_ROWS = list(itertools.product((1, 16, 256), (1000, 131072)))
_NOISE = 1.05


def _prepare(workload: Workload) -> Callable[[], dict[str, float]]:
    fused, plain = workload.functions()
    functions = {"gpuloss": fused, "compile": workers.compiled(plain)}
    if workload.loss == "cross-entropy":
        functions |= peers.cross_entropy()

    def steps() -> tuple[dict[str, Callable[[], object]], int]:
        inputs = workload.inputs()
        leaves = [inputs[index].requires_grad_() for index in LOSSES[workload.loss].trained]
        calls: dict[str, Callable[[], object]] = {
            name: partial(step, function, inputs, leaves) for name, function in functions.items()
        }
        return calls, fewest_bytes(workload, inputs)["step"]

    def measure() -> dict[str, float]:
        calls, size = steps()
        timers = {peers.WAITING: timing.kernel_microseconds}
        times = {
            name: round(timers.get(name, timing.gpu_microseconds)(call), 1)
            for name, call in calls.items()
        }
        if workload.shape in _FEW_ROWS:  # whose steps wait for the host
            clock = timing.microseconds(calls, loops=3, loop_seconds=0.002)
            times |= {f"{name} by the clock": round(time, 1) for name, time in clock.items()}
        return {"bytes": size, **times}

    for call in steps()[0].values():
        call()
    return measure


def measure(jobs: int) -> dict[str, Any]:
    shapes = [(min(_MOST_ROWS, _ELEMENTS // width), width) for width in _WIDTHS] + _FEW_ROWS
    workloads = [
        Workload("large", loss, shape, dtype)
        for loss, dtype, shape in itertools.product(_LOSSES, _DTYPES, shapes)
    ]
    run: dict[str, Any] = {"gpu": torch.cuda.get_device_name(), "copy": timing.copy_bandwidth()}
    found = {}
    for workload, times in workers.in_turns(_prepare, workloads, jobs):
        found[workload] = times
        is_behind = times["gpuloss"] > _NOISE * times["compile"]
        print(workload.name, times, "behind" * is_behind, file=sys.stderr, flush=True)
    return run | {"points": {workload.name: found[workload] for workload in workloads}}


def draw(run: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(13, 11), layout="constrained")
    grid = figure.subplots(len(_LOSSES) // 2, 2 * len(_DTYPES), sharex=True, sharey=True)
    for axes, (loss, dtype) in zip(grid.flat, itertools.product(_LOSSES, _DTYPES), strict=True):
        shapes = [(min(_MOST_ROWS, _ELEMENTS // width), width) for width in _WIDTHS]
        points = [run["points"][Workload("large", loss, shape, dtype).name] for shape in shapes]
        for name in [name for name in points[0] if name != "bytes"]:
            shares = [1e8 * point["bytes"] / run["copy"] / point[name] for point in points]
            axes.plot(_WIDTHS, shares, marker=".", markersize=3, linewidth=1, label=name)
        axes.set_xscale("log", base=2)
        axes.set_ylim(0, 100)
        axes.set_title(f"{loss}, {str(dtype).removeprefix('torch.')}", fontsize=10)
    figure.legend(*grid[0, 0].get_legend_handles_labels(), loc="outside upper center", ncols=3)
    figure.supxlabel("Classes per row", fontsize=10)
    figure.supylabel(f"Percent of the one-pass limit, {run['gpu']}", fontsize=10)
    figure.savefig(path, dpi=90)


if __name__ == "__main__":
    plots.main("widths", __doc__, measure, draw)
