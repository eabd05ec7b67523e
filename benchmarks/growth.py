"""Time and memory of a step at a benchmark's size, and at ten times its rows."""

from functools import partial

import torch
from torch import Tensor

import gpuloss
from benchmarks import timing
from benchmarks.losses import LOSSES
from benchmarks.measure import step
from benchmarks.workloads import Workload

_WORKLOADS = [
    Workload("large", "Poisson", (16384, 16384)),
    Workload("large", "negative binomial", (16384, 8192)),
    Workload("large", "triplet", (16384, 8192)),
    Workload("large", "cross-entropy", (16, 19, 512, 1024)),
    Workload("tokens", "token cross-entropy", (8192, 131072), torch.bfloat16),
    Workload("tokens", "Jensen-Shannon", (4096, 131072), torch.bfloat16),
    Workload("products", "FastAP", (16384, 512)),
    Workload("products", "CLIP", (32768, 768), torch.bfloat16),
    Workload("heads", "linear cross-entropy", (8192, 4096, 128256), torch.bfloat16),
]


def _grown(workload: Workload, tensor: Tensor, factor: int) -> Tensor:
    if tensor.dim() == 0 or len(tensor) != workload.shape[0]:
        return tensor
    if workload.group == "products" and tensor.dim() == 1:  # more classes, of the same size
        return torch.cat([tensor + copy * len(tensor) for copy in range(factor)])
    return torch.cat([tensor] * factor)


def _cost(workload: Workload, factor: int) -> tuple[float, float]:
    """Milliseconds and peak MiB."""
    loss = LOSSES[workload.loss]
    inputs = [_grown(workload, tensor, factor) for tensor in workload.inputs()]
    torch.cuda.empty_cache()
    call = partial(step, loss.fused, inputs, [inputs[i].requires_grad_() for i in loss.trained])
    return timing.microseconds({"step": call}, loops=1)["step"] / 1e3, timing.peak_mebibytes(call)


def main() -> None:
    timing.require_gpu()
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}\n")
    print("| Workload | Time | Peak memory |")
    print("| --- | --: | --: |")
    for workload in _WORKLOADS:
        with gpuloss.backend("native"):
            (time, peak), (longer, higher) = (_cost(workload, factor) for factor in (1, 10))
        print(f"| {workload.name} | {longer / time:.1f}x | {higher / peak:.1f}x |", flush=True)


if __name__ == "__main__":
    main()
