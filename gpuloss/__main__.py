"""`python -m gpuloss`: prints the build, and checks and times each loss through the C core."""

import sys
import time
from collections.abc import Callable

import torch
from torch import Tensor

import gpuloss
from gpuloss import _rebuild, functional
from gpuloss._extension import build, core

_Function = Callable[[Tensor, Tensor], Tensor]


def _examples(device: str) -> list[tuple[_Function, Tensor, Tensor, float]]:
    """Each loss with its inputs and the largest relative error that passes."""
    torch.manual_seed(0)
    x, y = torch.randn(2, 4096 if device == "cuda" else 256, 512, device=device)
    labels = torch.randint(32, (256,), device=device)
    return [
        (functional.value_loss, x, y, 1e-6),
        (functional.poisson_nll_loss, x, y.abs().round(), 1e-6),
        (functional.hinge_embedding_loss, x.abs(), y.sign(), 1e-6),
        (functional.chi_square_divergence, x, y, 2e-6),
        # Its gradient jumps wherever rounding moves a pair across a bin.
        (functional.fast_ap_loss, x[:256, :128].contiguous(), labels, 1e-2),
    ]


def _step(mode: str, function: _Function, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    x = x.detach().requires_grad_()
    with gpuloss.backend(mode):
        value = function(x, y)
    return value.detach(), torch.autograd.grad(value, x)[0]


def _seconds(mode: str, function: _Function, x: Tensor, y: Tensor, backward: bool) -> float:
    x = x.detach().requires_grad_(backward)
    loops = []
    with gpuloss.backend(mode):
        for _ in range(5):
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(50):
                value = function(x, y)
                if backward:
                    torch.autograd.grad(value, x)
            torch.cuda.synchronize()
            loops.append(time.perf_counter() - start)
    return sorted(loops)[2]


def _describe_build() -> str:
    """Prints the build and returns the device to run on."""
    print(f"gpuloss {gpuloss.__version__}, built against torch {build.TORCH_VERSION}")
    if core.HAS_CUDA:
        print(f"kernels: CUDA {build.CUDA_VERSION} for {', '.join(build.ARCHITECTURES)}")
    else:
        print(f"kernels: host code only. {_rebuild.for_missing_kernels()}")
    on_gpu = core.HAS_CUDA and torch.cuda.is_available()
    print(f"device:  {torch.cuda.get_device_name() if on_gpu else 'CPU'}\n")
    return "cuda" if on_gpu else "cpu"


def main() -> int:
    device = _describe_build()
    print(f"{'':24}{'error against float64':>22}" + "   speed-up over torch" * (device == "cuda"))
    print(
        f"{'loss':24}{'value':>11}{'gradient':>11}" + "    forward       step" * (device == "cuda")
    )
    wrong = []
    for function, x, y, bound in _examples(device):
        got = _step("native", function, x, y)
        want = _step("torch", function, x.double(), y.double())
        errors = [((a - b).norm() / b.norm()).item() for a, b in zip(got, want, strict=True)]
        line = f"{function.__name__:24}" + "".join(f"{error:11.1e}" for error in errors)
        for backward in (False, True) if device == "cuda" else ():
            theirs, ours = (
                _seconds(mode, function, x, y, backward) for mode in ("torch", "native")
            )
            line += f"{theirs / ours:10.1f}x"
        print(line)
        if not all(error <= bound for error in errors):
            wrong.append(function.__name__)
    print(f"\nWRONG: {', '.join(wrong)}" if wrong else "\nAll results are right.")
    return 1 if wrong else 0


if __name__ == "__main__":
    sys.exit(main())
