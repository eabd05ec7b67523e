"""Sweeps sizes between the benchmark's own, and prints those where gpuloss is behind."""

import argparse
import itertools
import re
from collections.abc import Iterator
from functools import partial

import torch

import gpuloss
from benchmarks import timing
from benchmarks.losses import LOSSES, ON_PAIRS, WITH_HEADS, Function, Shape
from benchmarks.measure import step
from benchmarks.workloads import Workload

_SWEPT = (
    *("MSE", "BCE", "BCE with logits", "PPO", "negative binomial"),
    *("NLL", "cross-entropy", "soft cross-entropy", "multi-margin", "cosine", "triplet"),
    *("distillation", "FastAP", "SupCon", "CLIP", "linear cross-entropy"),
)
_NOISE = 1.05


def _shapes(loss: str) -> list[Shape]:
    """A large one is first, since compile tunes its kernels for the first that it sees."""
    if loss in WITH_HEADS:
        return list(itertools.product((4096, 512), (768,), (32000, 8000, 1000)))
    if loss in ON_PAIRS:
        return list(itertools.product((8000, 4096, 1500, 512), (768, 64)))
    grid = itertools.product((2**25, 2**23, 2**21, 2**17), (5000, 32001, 300, 10))
    return [(elements // width, width) for elements, width in grid]


def _lags(workload: Workload, rivals: dict[str, Function]) -> Iterator[str]:
    inputs, trained = workload.inputs(), LOSSES[workload.loss].trained
    tracked = [x.detach().requires_grad_(index in trained) for index, x in enumerate(inputs)]
    leaves = [tracked[index] for index in trained]
    functions = {"gpuloss": workload.functions()[0], **rivals}
    passes = {
        "forward": {name: partial(call, *inputs) for name, call in functions.items()},
        "step": {name: partial(step, call, tracked, leaves) for name, call in functions.items()},
    }
    for title, calls in passes.items():
        times = timing.microseconds(calls, loops=3, loop_seconds=0.003)
        if times["gpuloss"] > _NOISE * min(times.values()):  # measure again, at more length
            times = timing.microseconds(calls, loops=7)
        for name in rivals:
            if times["gpuloss"] > _NOISE * times[name]:
                yield f"{title}: {times['gpuloss']:.0f} us to {name}'s {times[name]:.0f}"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sizes", description=__doc__)
    parser.add_argument("--only", default="", help="a regular expression on the losses' names")
    parser.add_argument("--skip-compile", action="store_true", help="compare with eager alone")
    options = parser.parse_args()
    timing.require_gpu()
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    chosen, count = [loss for loss in _SWEPT if re.search(options.only, loss)], 0
    for loss, dtype in itertools.product(chosen, (torch.float32, torch.bfloat16)):
        rivals = {"eager": LOSSES[loss].plain}
        if not options.skip_compile:
            torch.compiler.reset()
            rivals["compile"] = torch.compile(rivals["eager"], dynamic=True)
        for shape in _shapes(loss):
            workload, count = Workload("sizes", loss, shape, dtype), count + 1
            with gpuloss.backend("native"):
                for lag in _lags(workload, rivals):
                    print(f"{workload.name}, {lag}", flush=True)
    print(f"Swept {count} sizes.")


if __name__ == "__main__":
    main()
