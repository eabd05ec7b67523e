"""Memory and accuracy of linear_cross_entropy in bfloat16, as the tokens grow tenfold."""

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks import timing
from gpuloss import functional as G

FEATURES, CLASSES = 4096, 128256


def _weight_gradient(input: Tensor, weight: Tensor, target: Tensor, dtype: torch.dtype) -> Tensor:
    """As eager torch finds it in `dtype`, but a part at a time, since its logits do not fit."""
    weight = weight.detach().to(dtype)
    total = torch.zeros_like(weight, dtype=torch.float64)
    for rows, classes in zip(input.detach().split(4096), target.split(4096), strict=True):
        logits = F.linear(rows.to(dtype), weight).requires_grad_()
        loss = F.cross_entropy(
            logits.to(torch.promote_types(dtype, torch.float32)), classes, reduction="sum"
        )
        total.addmm_(torch.autograd.grad(loss / len(input), logits)[0].double().T, rows.double())
    return total.to(dtype)


def _row(tokens: int) -> str:
    torch.manual_seed(0)
    with torch.device("cuda"):
        input = torch.randn(tokens, FEATURES, dtype=torch.bfloat16, requires_grad=True)
        weight = (torch.randn(CLASSES, FEATURES) / FEATURES**0.5).bfloat16().requires_grad_()
        target = (CLASSES ** torch.rand(tokens)).long() - 1  # by Zipf's law, as in text

    def step() -> tuple[Tensor, ...]:
        return torch.autograd.grad(G.linear_cross_entropy(input, weight, target), (input, weight))

    time = timing.microseconds({"step": step}, loops=3)["step"]
    beyond = timing.peak_mebibytes(step) - (input.nbytes + weight.nbytes) / 2**20
    exact = _weight_gradient(input, weight, target, torch.float64)
    ours, eager = (
        (gradient - exact).norm() / exact.norm()
        for gradient in (step()[1], _weight_gradient(input, weight, target, torch.bfloat16))
    )
    return f"| {tokens} | {time / 1e3:.1f} | {beyond:.0f} | {ours:.1e} | {eager:.1e} |"


def main() -> None:
    timing.require_gpu()
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}\n")
    print("| Tokens | Step, ms | MiB beyond the gradients | Error | Eager's error |")
    print("| --: | --: | --: | --: | --: |")
    for tokens in (8192, 32768, 81920):
        print(_row(tokens), flush=True)


if __name__ == "__main__":
    main()
