"""Times a FastAP step against the batch size, beside pytorch-metric-learning, and plots it."""

from functools import partial
from pathlib import Path
from typing import Any

import torch

from benchmarks import plots, timing
from benchmarks.losses import LOSSES, Function
from benchmarks.measure import step
from benchmarks.workloads import Workload

_FEATURES = 512
_BATCHES = [2**power for power in range(7, 19)]
_AXES = {"step_ms": "Step, ms", "peak_mib": "Peak memory, MiB"}


def _curves(function: Function) -> dict[str, list[float]]:
    """They end where the GPU's memory does."""
    curves: dict[str, list[float]] = {name: [] for name in _AXES}
    for batch in _BATCHES:
        inputs = Workload("products", "FastAP", (batch, _FEATURES)).inputs()
        call = partial(step, function, inputs, [inputs[0].requires_grad_()])
        try:
            time = timing.microseconds({"step": call}, loops=3)["step"]
        except torch.OutOfMemoryError:
            break
        curves["step_ms"].append(round(time / 1e3, 3))
        curves["peak_mib"].append(round(timing.peak_mebibytes(call), 1))
        torch.cuda.empty_cache()
    return curves


def measure(_jobs: int) -> dict[str, Any]:
    contenders = {"gpuloss": LOSSES["FastAP"].fused, **LOSSES["FastAP"].peers}
    return {
        "gpu": torch.cuda.get_device_name(),
        "batches": _BATCHES,
        "contenders": {name: _curves(function) for name, function in contenders.items()},
    }


def draw(run: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 3.8), layout="constrained")
    for axes, (key, label) in zip(figure.subplots(1, 2), _AXES.items(), strict=True):
        for name, curves in run["contenders"].items():
            axes.plot(run["batches"][: len(curves[key])], curves[key], marker=".", label=name)
        axes.set_xscale("log", base=2)
        axes.set(yscale="log", xlabel="Embeddings in the batch", ylabel=label)
        axes.grid(alpha=0.3)
        axes.legend(fontsize=8)
    figure.suptitle(f"FastAP on {_FEATURES} float32 features, {run['gpu']}", fontsize=10)
    figure.savefig(path, dpi=100)


if __name__ == "__main__":
    plots.main("batch_sizes", __doc__, measure, draw)
