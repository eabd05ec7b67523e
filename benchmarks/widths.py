"""Times the rowwise engine against the width of its rows, and plots the bandwidth."""

from pathlib import Path
from typing import Any

import torch

from benchmarks import plots, timing
from benchmarks.measure import fewest_bytes, step
from benchmarks.workloads import Workload

_ELEMENTS, _MOST_ROWS = 2**27, 2**24
_LOSSES = ("cross-entropy", "distillation")
_DTYPES = (torch.float32, torch.bfloat16)
# Each power of two, and an odd width halfway to the next.
_WIDTHS = sorted(
    {2**power for power in range(1, 28)} | {3 * 2**power | 1 for power in range(1, 26)} | {3, 50257}
)


def _bandwidths(workload: Workload) -> dict[str, float]:
    """The fewest bytes over the time, in TB/s."""
    inputs = workload.inputs()
    tracked = [inputs[0].detach().requires_grad_(), *inputs[1:]]
    fused = workload.functions()[0]
    calls = {
        "forward": lambda: fused(*inputs),
        "step": lambda: step(fused, tracked, tracked[:1]),
    }
    sizes = fewest_bytes(workload, inputs)
    times = timing.microseconds(calls, 3, loop_seconds=0.005)
    return {name: round(sizes[name] / times[name] / 1e6, 3) for name in calls}


def measure() -> dict[str, Any]:
    curves: dict[str, dict[str, list[float]]] = {}
    for loss in _LOSSES:
        for dtype in _DTYPES:
            shapes = [
                (min(_MOST_ROWS, max(1, round(_ELEMENTS / width))), width) for width in _WIDTHS
            ]
            points = [_bandwidths(Workload("large", loss, shape, dtype)) for shape in shapes]
            title = f"{loss}, {str(dtype).removeprefix('torch.')}"
            curves[title] = {name: [point[name] for point in points] for name in points[0]}
    return {
        "gpu": torch.cuda.get_device_name(),
        "copy": round(timing.copy_bandwidth() / 1e12, 3),
        "widths": _WIDTHS,
        "curves": curves,
    }


def draw(run: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 6), layout="constrained")
    grid = figure.subplots(len(_LOSSES), len(_DTYPES), sharex=True, sharey=True)
    for axes, (title, curves) in zip(grid.flat, run["curves"].items(), strict=True):
        for name, bandwidths in curves.items():
            axes.plot(run["widths"], bandwidths, marker=".", markersize=3, linewidth=1, label=name)
        axes.axhline(run["copy"], color="black", linewidth=0.8, label="a device copy")
        axes.set_xscale("log", base=2)
        axes.set_ylim(0, 1.1 * run["copy"])
        axes.set_title(title, fontsize=10)
    grid[0, 0].legend(fontsize=8)
    figure.supxlabel("Classes per row", fontsize=10)
    figure.supylabel(f"TB/s, {run['gpu']}", fontsize=10)
    figure.savefig(path, dpi=100)


if __name__ == "__main__":
    plots.main("widths", __doc__, measure, draw)
