"""Timing of synchronised loops."""

import statistics
import sys
import time
from collections.abc import Callable, Mapping

import torch

_WAITING_CYCLES = 3_000_000  # more than the host takes to queue a compiled step


def require_gpu() -> None:
    if not torch.cuda.is_available():
        sys.exit("The benchmarks need a CUDA GPU.")


def _loop(call: Callable[[], object], count: int) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(count):
        call()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / count


def microseconds(
    calls: Mapping[str, Callable[[], object]], loops: int, loop_seconds: float = 0.02
) -> dict[str, float]:
    """The median time of each call. They take turns, so a drifting host affects all alike."""
    counts = {}
    for name, call in calls.items():
        call()
        counts[name] = max(2, round(loop_seconds / _loop(call, 3)))
    samples = [
        {name: _loop(call, counts[name]) for name, call in calls.items()} for _ in range(loops)
    ]
    return {name: 1e6 * statistics.median(sample[name] for sample in samples) for name in calls}


def gpu_microseconds(call: Callable[[], object], count: int = 3) -> float:
    """The GPU's own time, with the calls queued behind a wait, as behind a model's other work."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    call()
    torch.cuda._sleep(_WAITING_CYCLES * (count + 1))
    call()
    start.record()
    for _ in range(count):
        call()
    end.record()
    end.synchronize()
    return 1e3 * float(start.elapsed_time(end)) / count


def kernel_microseconds(call: Callable[[], object], count: int = 3) -> float:
    """The same without the gaps between kernels, for a call that waits for the GPU."""
    call()
    activities = [torch.profiler.ProfilerActivity.CUDA]
    with torch.profiler.profile(activities=activities, acc_events=True) as profile:
        _loop(call, count)
    return float(sum(event.device_time for event in profile.events() or ())) / count


def copy_bandwidth() -> float:
    """Bytes read and written per second by a 1 GiB device copy."""
    source = torch.randn(1 << 28, device="cuda")
    target = torch.empty_like(source)
    return 2e6 * source.nbytes / microseconds({"copy": lambda: target.copy_(source)}, 9)["copy"]


def peak_mebibytes(call: Callable[[], object]) -> float:
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    call()
    return (torch.cuda.max_memory_allocated() - before) / 2**20
