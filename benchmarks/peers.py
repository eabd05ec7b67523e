"""Other libraries' versions of a loss, as far as they are installed."""

import importlib.util
from collections.abc import Callable
from functools import cache, partial

import torch
from torch import Tensor

Peers = dict[str, Callable[..., Tensor]]

# It leaves the gradient in place of the logits.
OVERWRITING = "Liger"
# Its cross-entropy waits for the GPU.
WAITING = "Liger"
# It drops small terms of the gradient.
APPROXIMATE = "cut-cross-entropy"


def _has(module: str) -> bool:
    return importlib.util.find_spec(module) is not None


def fast_ap() -> Peers:
    if not _has("pytorch_metric_learning"):
        return {}
    from pytorch_metric_learning.losses import FastAPLoss

    return {"pytorch-metric-learning": FastAPLoss(10)}


def dice_cross_entropy() -> Peers:
    if not _has("monai"):
        return {}

    @cache
    def loss() -> Callable[[Tensor, Tensor], Tensor]:
        """Imported late, so that a torch which MONAI does not support spares the other rows."""
        from monai.losses.dice import DiceCELoss

        return DiceCELoss(to_onehot_y=True, softmax=True)

    def under_autocast(logits: Tensor, target: Tensor) -> Tensor:
        """As half logits come, and without it the sums are rounded."""
        with torch.autocast("cuda", torch.bfloat16):
            return loss()(logits, target.unsqueeze(1))

    return {"MONAI": under_autocast}


def _liger_cross_entropy(**options: float) -> Peers:
    if not _has("liger_kernel"):
        return {}
    from liger_kernel.transformers.functional import liger_cross_entropy

    return {"Liger": partial(liger_cross_entropy, **options)}


def cross_entropy() -> Peers:
    if not _has("quack"):
        return _liger_cross_entropy()
    from quack import cross_entropy as quack_cross_entropy

    def mean(logits: Tensor, target: Tensor) -> Tensor:
        """In version 0.2.4, backward fails after its own mean."""
        terms: Tensor = quack_cross_entropy(logits, target, reduction="none")
        return terms.mean()

    return {**_liger_cross_entropy(), "QuACK": mean}


def capped_cross_entropy(softcap: float, z_loss: float) -> Peers:
    return _liger_cross_entropy(softcap=softcap, lse_square_scale=z_loss)


def jensen_shannon() -> Peers:
    if not _has("liger_kernel"):
        return {}
    from liger_kernel.transformers.functional import liger_jsd

    def from_logits(first: Tensor, second: Tensor) -> Tensor:
        loss: Tensor = liger_jsd(first.float().log_softmax(-1), second.float().log_softmax(-1))
        return loss

    return {"Liger": from_logits}


def linear_cross_entropy() -> Peers:
    found: Peers = {}
    if _has("liger_kernel"):
        from liger_kernel.transformers.functional import liger_fused_linear_cross_entropy

        found["Liger"] = partial(liger_fused_linear_cross_entropy, chunk_mem_const=16)
        found["Liger's default"] = liger_fused_linear_cross_entropy  # slower, in less memory
    if _has("cut_cross_entropy"):
        import cut_cross_entropy

        found[APPROXIMATE] = cut_cross_entropy.linear_cross_entropy
    options = getattr(torch.nn, "LinearCrossEntropyOptions", None)
    if options:
        found["torch, chunked"] = partial(
            vars(torch.nn.functional)["linear_cross_entropy"], options=options()
        )
    return found


def log_probs() -> Peers:
    if not _has("trl"):
        return {}
    from trl.kernels import ChunkedLogProbFunction
    from trl.trainer.utils import _CHUNKED_LOGPROB_CHUNK_SIZE

    def weighted(input: Tensor, weight: Tensor, target: Tensor, factors: Tensor) -> Tensor:
        options = (1.0, _CHUNKED_LOGPROB_CHUNK_SIZE, None, 1.0, ())
        terms: Tensor = ChunkedLogProbFunction.apply(input, weight, None, target, *options)[0]
        return (terms * factors).mean()

    return {"TRL": weighted}


def linear_distillation() -> Peers:
    if not _has("trl"):
        return {}
    from trl.kernels.chunked_divergence import ChunkedDivergenceFunction

    def mean(*tensors: Tensor) -> Tensor:
        heads = (*tensors[:2], None, *tensors[2:], None)
        terms: Tensor = ChunkedDivergenceFunction.apply(*heads, 0.0)[0]
        return terms.mean()

    return {"TRL": mean}
