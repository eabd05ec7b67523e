"""`python -m gpuloss`: prints the build, and checks and times each loss through the C core."""

import inspect
import sys
import time
import warnings
from collections.abc import Callable

import torch
from torch import Tensor

import gpuloss
from gpuloss import functional
from gpuloss._runtime import rebuild
from gpuloss._runtime.extension import build, core

_Function = Callable[..., Tensor]


def f_divergence(p_logits: Tensor, q_logits: Tensor) -> Tensor:
    return functional.f_divergence(p_logits, q_logits, "hellinger")


def token_stats(logits: Tensor, target: Tensor) -> Tensor:
    return torch.stack(functional.token_stats(logits, target)[:3]).square().mean()


def linear_token_stats(input: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    return torch.stack(functional.linear_token_stats(input, weight, target)[:3]).square().mean()


def linear_log_probs(input: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    return functional.linear_log_probs(input, weight, target).square().mean()


def overlap_sums(logits: Tensor, target: Tensor) -> Tensor:
    return functional.overlap_sums(logits, target).intersection.square().mean()


def _examples(device: str) -> list[tuple[_Function, tuple[Tensor, ...], float]]:
    """Each loss with its inputs and the largest relative error that passes."""
    torch.manual_seed(0)
    x, y, z = torch.randn(3, 4096 if device == "cuda" else 256, 512, device=device)
    lists = torch.randint(512, x.shape, device=device)
    lists[:, 3:] = -1
    classes, head = lists[:, 0], torch.randn(512, 64, device=device) / 8
    queries, keys = x[:256, :128] / 11, y[:256, :128] / 11
    boxes = tuple(torch.cat([t[:, :2], t[:, :2] + t[:, 2:4].exp()], 1) for t in (x, y))
    images = (x.view(4, 8, -1, 512), y.view(4, 8, -1, 512).argmax(1))
    speech, counts = x.view(8, -1, 512), torch.ones(8, dtype=torch.int64, device=device)
    spelt = (classes[:24].view(8, 3) % 510 + 1, counts * (speech.shape[1] // 4), counts * 3)
    calls: dict[str, tuple[Tensor, ...]] = {
        "ctc_loss": (speech.transpose(0, 1).log_softmax(2), *spelt),
        "rnnt_loss": (x.view(8, -1, 4, 512), *spelt),
        "linear_rnnt_loss": (speech[:, ::4, :64], y[:32, :64].view(8, 4, 64), head, *spelt),
        "gaussian_nll_loss": (x, y, z.exp()),
        "poisson_nll_loss": (x, y.abs().round()),
        "negative_binomial_nll_loss": (x, y.abs().round(), z[0]),
        "ppo_policy_loss": (x / 8, y / 8, z),
        "binary_cross_entropy": (x.sigmoid(), y.sigmoid()),
        "binary_cross_entropy_with_logits multilabel_soft_margin_loss": (x, y.sigmoid()),
        "sigmoid_focal_loss focal_loss": (x, classes),
        "box_iou_loss generalized_box_iou_loss": boxes,
        "distance_box_iou_loss complete_box_iou_loss": boxes,
        "overlap_sums dice_loss jaccard_loss tversky_loss dice_cross_entropy": images,
        "kl_div": (x.log_softmax(1), y.softmax(1)),
        "soft_margin_loss hinge_embedding_loss": (x.abs(), y.sign()),
        "margin_ranking_loss": (x, y, z.sign()),
        "nll_loss cross_entropy token_stats multi_margin_loss": (x.log_softmax(1), classes),
        "multilabel_margin_loss": (x, lists),
        "cosine_embedding_loss": (x, y, z[:, 0].sign()),
        "triplet_margin_loss triplet_margin_with_distance_loss": (x, y, z),
        "linear_cross_entropy linear_token_stats linear_log_probs": (x[:, :64], head, classes),
        "linear_distillation_loss": (x[:, :64], head, y[:, :64], head),
        "fast_ap_loss supcon_loss nt_xent_loss": (queries, classes[:256] % 32),
        "multi_similarity_loss batch_hard_triplet_loss": (queries, classes[:256] % 32),
        "arcface_loss cosface_loss": (queries, keys, classes[:256] % 256),
        "info_nce_loss": (queries, keys),
        "siglip_loss": (queries, keys, x.new_tensor(10.0), x.new_tensor(-10.0)),
    }
    # These gradients jump wherever rounding moves a pair across a bin, a margin or a clip.
    jumping = ("fast_ap_loss", "multi_margin_loss", "multilabel_margin_loss", "ppo_policy_loss")
    bounds = dict.fromkeys(jumping, 1e-2) | {"chi_square_divergence": 2e-6}
    pairwise = (
        "supcon_loss",
        "nt_xent_loss",
        "info_nce_loss",
        "siglip_loss",
        "multi_similarity_loss",
        "batch_hard_triplet_loss",
        "arcface_loss",
        "cosface_loss",
    )
    bounds |= dict.fromkeys(pairwise, 1e-4)
    adapted = {
        function.__name__: function
        for function in (
            f_divergence,
            token_stats,
            linear_token_stats,
            linear_log_probs,
            overlap_sums,
        )
    }
    inputs = {name: tensors for names, tensors in calls.items() for name in names.split()}
    return [
        (
            adapted.get(name) or getattr(functional, name),
            inputs.get(name, (x, y)),
            bounds.get(name, 1e-6),
        )
        for name, _ in inspect.getmembers(functional, inspect.isfunction)
    ]


def _step(mode: str, function: _Function, x: Tensor, *rest: Tensor) -> tuple[Tensor, Tensor]:
    x = x.detach().requires_grad_()
    with gpuloss.backend(mode):
        value = function(x, *rest)
    return value.detach(), torch.autograd.grad(value, x, torch.ones_like(value))[0]


def _seconds(mode: str, function: _Function, backward: bool, x: Tensor, *rest: Tensor) -> float:
    x = x.detach().requires_grad_(backward)
    loops = []
    with gpuloss.backend(mode):
        for _ in range(5):
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(20):
                value = function(x, *rest)
                if backward:
                    torch.autograd.grad(value, x, torch.ones_like(value))
            torch.cuda.synchronize()
            loops.append(time.perf_counter() - start)
    return sorted(loops)[2]


def _describe_build() -> str:
    """Prints the build and returns the device to run on."""
    print(f"gpuloss {gpuloss.__version__}, built against torch {build.TORCH_VERSION}")
    if core.HAS_CUDA:
        print(f"kernels: CUDA {build.CUDA_VERSION} for {', '.join(build.ARCHITECTURES)}")
    else:
        print(f"kernels: host code only. {rebuild.for_missing_kernels()}")
    on_gpu = core.HAS_CUDA and torch.cuda.is_available()
    print(f"device:  {torch.cuda.get_device_name() if on_gpu else 'CPU'}\n")
    return "cuda" if on_gpu else "cpu"


def main() -> int:
    device = _describe_build()
    print(f"{'':34}{'error against float64':>22}" + "   speed-up over torch" * (device == "cuda"))
    print(
        f"{'loss':34}{'value':>11}{'gradient':>11}" + "    forward       step" * (device == "cuda")
    )
    warnings.filterwarnings("ignore", "reduction: 'mean' divides")  # kl_div's advice
    wrong = []
    for function, inputs, bound in _examples(device):
        got = _step("native", function, *inputs)
        # On the CPU, since torch's CUDA gradient of the multilabel margin is wrong in some rows.
        exact = (x.cpu().double() if x.is_floating_point() else x.cpu() for x in inputs)
        want = _step("torch", function, *exact)
        errors = [((a.cpu() - b).norm() / b.norm()).item() for a, b in zip(got, want, strict=True)]
        line = f"{function.__name__:34}" + "".join(f"{error:11.1e}" for error in errors)
        for backward in (False, True) if device == "cuda" else ():
            theirs, ours = (
                _seconds(mode, function, backward, *inputs) for mode in ("torch", "native")
            )
            line += f"{theirs / ours:10.1f}x"
        print(line)
        if not all(error <= bound for error in errors):
            wrong.append(function.__name__)
    print(f"\nWRONG: {', '.join(wrong)}" if wrong else "\nAll results are right.")
    return 1 if wrong else 0


if __name__ == "__main__":
    sys.exit(main())
